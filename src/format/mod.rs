//! Committed transactions in the formats that consumers ask for.
