//! The messages that a server sends. Each function appends one to a buffer.

use bytes::{BufMut, BytesMut};

use super::frame::{put_string, write};
use super::{CancelKey, SqlError, SqlState};

/// The type of a result's column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ColumnType {
    Int4,
    Int8,
    Text,
}

/// The effect of an error on the session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// The command goes on.
    Warning,
    /// It ends the command.
    Error,
    /// It ends the session.
    Fatal,
}

/// The state of a session's transaction, as ReadyForQuery tells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum TransactionStatus {
    Idle = b'I',
    Open = b'T',
    Failed = b'E',
}

impl TransactionStatus {
    pub fn parse(body: &[u8]) -> Option<Self> {
        let all = [Self::Idle, Self::Open, Self::Failed];
        all.into_iter().find(|&it| body == [it as u8])
    }
}

/// The requests in an Authentication message, from `libpq/protocol.h`.
pub const AUTH_REQ_OK: u32 = 0;
pub const AUTH_REQ_SASL: u32 = 10;
pub const AUTH_REQ_SASL_CONT: u32 = 11;
pub const AUTH_REQ_SASL_FIN: u32 = 12;

pub fn authentication(out: &mut BytesMut, request: u32, data: &str) {
    write(out, b'R', |out| {
        out.put_u32(request);
        out.put_slice(data.as_bytes());
    });
}

/// Tells the client to speak protocol 3.0, without the named extensions.
pub fn negotiate_protocol_version(out: &mut BytesMut, unknown: &[String]) {
    write(out, b'v', |out| {
        out.put_u32(3 << 16);
        out.put_u32(unknown.len() as u32);
        unknown.iter().for_each(|name| put_string(out, name));
    });
}

pub fn parameter_status(out: &mut BytesMut, name: &str, value: &str) {
    write(out, b'S', |out| {
        put_string(out, name);
        put_string(out, value);
    });
}

pub fn backend_key_data(out: &mut BytesMut, key: CancelKey) {
    write(out, b'K', |out| {
        out.put_u32(key.process);
        out.put_u32(key.secret);
    });
}

pub fn ready_for_query(out: &mut BytesMut, transaction: TransactionStatus) {
    write(out, b'Z', |out| out.put_u8(transaction as u8));
}

/// Describes columns in text format that belong to no table.
pub fn row_description(out: &mut BytesMut, columns: &[(&str, ColumnType)]) {
    write(out, b'T', |out| {
        out.put_u16(columns.len() as u16);
        for (name, kind) in columns {
            let (oid, size) = match kind {
                ColumnType::Int4 => (23, 4),
                ColumnType::Int8 => (20, 8),
                ColumnType::Text => (25, -1),
            };
            put_string(out, name);
            out.put_u32(0); // table
            out.put_u16(0); // column number
            out.put_u32(oid);
            out.put_i16(size);
            out.put_i32(-1); // type modifier
            out.put_u16(0); // format
        }
    });
}

pub fn data_row<T: AsRef<[u8]>>(out: &mut BytesMut, values: &[Option<T>]) {
    write(out, b'D', |out| {
        out.put_u16(values.len() as u16);
        for value in values {
            let value = value.as_ref().map(T::as_ref);
            out.put_i32(value.map_or(-1, |value| value.len() as i32));
            out.put_slice(value.unwrap_or_default());
        }
    });
}

pub fn command_complete(out: &mut BytesMut, tag: &str) {
    write(out, b'C', |out| put_string(out, tag));
}

pub fn empty_query_response(out: &mut BytesMut) {
    write(out, b'I', |_| {});
}

/// Appends an ErrorResponse, or for a warning a NoticeResponse.
pub fn error(out: &mut BytesMut, severity: Severity, error: &SqlError) {
    let (tag, severity) = match severity {
        Severity::Warning => (b'N', "WARNING"),
        Severity::Error => (b'E', "ERROR"),
        Severity::Fatal => (b'E', "FATAL"),
    };
    let fields = [
        (b'S', severity.as_bytes()),
        (b'V', severity.as_bytes()),
        (b'C', error.state.code()),
        (b'M', error.message.as_bytes()),
    ];
    write(out, tag, |out| {
        for (field, value) in fields {
            out.put_u8(field);
            put_string(out, value);
        }
        out.put_u8(0);
    });
}

pub fn warning(out: &mut BytesMut, message: impl Into<String>) {
    let warning = SqlError::new(SqlState::WARNING, message);
    error(out, Severity::Warning, &warning);
}

/// Starts a replication stream.
pub fn copy_both_response(out: &mut BytesMut) {
    write(out, b'W', |out| out.put_slice(&[0; 3]));
}

/// Ends the sender's half of a stream. Clients send the same bytes.
pub fn copy_done(out: &mut BytesMut) {
    write(out, b'c', |_| {});
}
