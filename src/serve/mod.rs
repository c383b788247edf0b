//! The port on which waltee speaks as PostgreSQL.
