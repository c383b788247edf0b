//! Text for people to read.

use std::fmt;

/// Returns `text` with a space for each control character, so that a user's name or value cannot
/// forge a line of a log or a report. An error comes with its causes.
pub fn one_line(text: impl fmt::Display) -> String {
    format!("{text:#}").replace(char::is_control, " ")
}
