//! Scenarios that drive the `waltee` program against real PostgreSQL servers.
//!
//! They form one binary, so that the harness is built once. `docs/testing.md` is the guide.

#[allow(dead_code, unused_imports)]
mod support;

mod demo;
mod differential;
mod directory;
mod faults;
mod harness;
mod replay;
