//! The members of a line about a large object.

use super::values::{ValueWriter, hex};
use crate::change::LargeObjectEvent;
use crate::format::json::Object;

pub fn write(event: &LargeObjectEvent, writer: ValueWriter, line: &mut Object) {
    match event.oid() {
        Ok(oid) => line.number("oid", oid.0),
        Err(cause) => return line.string("cause", cause),
    }
    match event {
        LargeObjectEvent::Create { owner, .. } => writer.text(owner, line.member("owner")),
        LargeObjectEvent::Write {
            offset, data, kept, ..
        } => {
            let (offset, data) = kept.changed(*offset, data);
            line.number("offset", offset);
            hex(data, line.member("data"));
        }
        LargeObjectEvent::Truncate { length, .. } => line.number("length", *length),
        _ => {}
    }
}
