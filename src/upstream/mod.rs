//! Connections to the primary and its standby.
