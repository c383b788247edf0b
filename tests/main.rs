//! Scenarios that drive the `waltee` program against real PostgreSQL servers.
//!
//! They form one binary, so that the harness is built once. `docs/testing.md` is the guide.

#[allow(dead_code, unused_imports)]
mod support;

mod demo;
mod differential;
mod directory;
mod encodings;
mod faults;
mod harness;
mod json_lines;
mod pgoutput;
mod replay;
mod row_filters;
mod test_decoding;
mod unknown_types;
mod wal2json;
