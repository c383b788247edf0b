//! What a database stores, as JSON in UTF-8, with nothing lost or replaced.

use std::borrow::Cow;

use crate::datum::{Conversion, Encoding, EncodingError, TypeName, write_hex, write_json_string};
use crate::format::errors::Result;
use crate::format::json::Object;
use crate::format::text::{format_type, put};
use crate::wal::Major;
use crate::wire::SqlError;

#[derive(Clone, Copy)]
pub struct ValueWriter {
    pub encoding: Encoding,
    pub major: Major,
}

impl ValueWriter {
    /// Writes a string, or the bytes in hex if they are not text in the database's encoding.
    pub fn text(self, text: &[u8], out: &mut Vec<u8>) {
        match self.utf8(text) {
            Ok(text) => write_json_string(&text, out),
            Err(_) => hex(text, out),
        }
    }

    /// Writes what may be text or binary. It is a string only if that has the very same bytes.
    pub fn bytes(self, bytes: &[u8], out: &mut Vec<u8>) {
        match self.utf8(bytes) {
            Ok(text) if *text == *bytes && !bytes.contains(&0) => write_json_string(bytes, out),
            _ => hex(bytes, out),
        }
    }

    /// Writes a string and never hex, since a name may be an object's key.
    pub fn name(self, name: &[u8], out: &mut Vec<u8>) -> Result {
        let name = self.utf8(name).map_err(|error| {
            let (error, name) = (SqlError::from(error), name.escape_ascii());
            let message =
                format!("cannot write the name \"{name}\" in JSON: {error}; use pgoutput");
            SqlError::new(error.state, message)
        })?;
        write_json_string(&name, out);
        Ok(())
    }

    pub fn table(self, schema: &[u8], table: &[u8], object: &mut Object) -> Result {
        self.name(schema, object.member("schema"))?;
        self.name(table, object.member("table"))
    }

    /// Writes an object with only the members of [`Self::table`].
    pub fn nested_table(self, schema: &[u8], table: &[u8], out: &mut Vec<u8>) -> Result {
        self.table(schema, table, &mut Object::new(out))
    }

    pub fn type_name(self, ty: &TypeName, modifier: i32, out: &mut Vec<u8>) -> Result {
        self.name(&format_type(ty, Some(modifier), &[], self.major), out)
    }

    fn utf8(self, text: &[u8]) -> std::result::Result<Cow<'_, [u8]>, EncodingError> {
        if text.is_ascii() {
            return Ok(Cow::Borrowed(text));
        }
        let text = Conversion::new(self.encoding, Encoding::UTF8)?.convert(text)?;
        // Even a UTF8 database can hold other bytes, in a "char" for one.
        Encoding::check_utf8(&text)?;
        Ok(text)
    }
}

/// Writes bytes as an object with the member `hex`.
pub fn hex(bytes: &[u8], out: &mut Vec<u8>) {
    put!(out, "{\"hex\":\"");
    write_hex(bytes, out);
    put!(out, "\"}");
}
