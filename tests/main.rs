//! Scenarios that drive the `waltee` program against real PostgreSQL servers.
//!
//! They form one binary, so that the harness is built once. `docs/testing.md` is the guide.

mod support;

mod audit;
mod back_pressure;
mod bad_input;
mod catalog;
mod check;
mod demo;
mod differential;
mod directory;
mod disk_space;
mod edge;
mod encodings;
mod failover;
mod faults;
mod feeds;
mod file_target;
mod harness;
mod history;
mod json_lines;
mod layers;
mod lifecycle;
mod limits;
mod link;
mod logins;
mod monitoring;
mod nats_target;
mod old_rows;
mod pgoutput;
mod queries;
mod relay;
mod release;
mod reload;
mod replay;
mod retention;
mod row_filters;
mod schedules;
mod slots;
mod snapshots;
mod spilling;
mod spool;
mod subscriptions;
mod targets;
mod test_decoding;
mod topoff;
mod tutorial;
mod types;
mod undo;
mod unknown_types;
mod upstream;
mod values;
mod wal2json;
mod withholding;
