//! Changes as SQL statements.
