//! The report on the standard output.

use std::io::Write;

use anyhow::{Result, anyhow};

use crate::text::one_line;

/// Writes one line. A report that cannot be written stops the run, since it is part of the result.
pub fn say(line: impl AsRef<str>) -> Result<()> {
    let line = one_line(line.as_ref());
    let written = writeln!(std::io::stdout(), "{line}");
    written.map_err(|error| anyhow!("cannot write the report: {error}"))
}
