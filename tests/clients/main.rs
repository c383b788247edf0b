//! Real clients, with nothing changed but the host and port. `scripts/clients` installs and runs them.

#[expect(dead_code, unused_imports, reason = "the other tests use the rest")]
#[path = "../support/mod.rs"]
mod support;

mod consumers;
mod debezium;
mod site;
mod tools;
