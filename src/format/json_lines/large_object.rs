//! The members of a line about a large object.

use super::values::{ValueWriter, hex};
use crate::change::LargeObjectEvent;
use crate::format::json::Object;
use crate::wal::Lsn;

pub fn write(event: &LargeObjectEvent, lsn: Lsn, writer: ValueWriter, line: &mut Object) {
    match event.oid() {
        Ok(oid) => line.number("oid", oid.0),
        Err(cause) => return line.string("cause", cause),
    }
    line.plain("lsn", lsn);
    match event {
        LargeObjectEvent::Create { owner, .. } => writer.text(owner, line.member("owner")),
        LargeObjectEvent::Write { offset, data, .. } => {
            line.number("offset", *offset);
            hex(data, line.member("data"));
        }
        LargeObjectEvent::Truncate { length, .. } => line.number("length", *length),
        _ => {}
    }
}
