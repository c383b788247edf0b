//! The report on the standard output.

use std::io::Write;

use anyhow::{Result, anyhow};

/// Writes one line. A report that cannot be written stops the run, since it is part of the result.
pub fn say(line: impl AsRef<str>) -> Result<()> {
    let line = line.as_ref().replace(char::is_control, " ");
    let written = writeln!(std::io::stdout(), "{line}");
    written.map_err(|error| anyhow!("cannot write the report: {error}"))
}
