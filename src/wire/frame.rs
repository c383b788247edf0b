//! The envelope of every message after the startup packet: a tag, a length and a body.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use postgres_protocol::message::backend::Message;
use tokio_postgres::fallible_iterator::FallibleIterator;

/// One message, in either direction.
#[derive(Clone)]
pub struct Frame {
    pub tag: u8,
    pub body: Bytes,
}

impl Frame {
    /// Takes the first message off `buffer`, if all of it is there.
    pub fn split(buffer: &mut BytesMut, limit: usize) -> Result<Option<Self>, ProtocolError> {
        let Some(&[tag, length @ ..]) = buffer.first_chunk::<5>() else {
            return Ok(None);
        };
        let size = (u32::from_be_bytes(length) as usize)
            .checked_sub(4)
            .ok_or(ProtocolError::Malformed("message length"))?;
        if size > limit {
            return Err(ProtocolError::TooLong { size, limit });
        }
        if buffer.len() - 5 < size {
            return Ok(None);
        }
        buffer.advance(5);
        let body = buffer.split_to(size).freeze();
        Ok(Some(Self { tag, body }))
    }

    /// Appends the message as it was received.
    pub fn write(&self, out: &mut BytesMut) {
        write(out, self.tag, |out| out.put_slice(&self.body));
    }

    /// Returns one field of an ErrorResponse or a NoticeResponse.
    pub fn field(&self, kind: u8) -> Option<&[u8]> {
        let mut fields = self.body.split(|&byte| byte == 0);
        fields.find_map(|field| field.strip_prefix(&[kind]))
    }

    /// Parses a server's message. This copies it, so streams do not use it.
    pub fn parse(&self) -> io::Result<Message> {
        let mut bytes = BytesMut::new();
        self.write(&mut bytes);
        Ok(Message::parse(&mut bytes)?.ok_or(ProtocolError::Malformed("message length"))?)
    }

    /// Returns the columns of a DataRow, and none of another message.
    pub fn columns(&self) -> io::Result<Vec<Option<Bytes>>> {
        let Message::DataRow(row) = self.parse()? else {
            return Ok(Vec::new());
        };
        let value = |range: Option<_>| Ok(range.map(|it| row.buffer_bytes().slice(it)));
        row.ranges().map(value).collect()
    }

    /// Returns the body of a message that is one string, such as a Query.
    pub fn text(&self) -> Result<&[u8], ProtocolError> {
        match split_string(&self.body) {
            Some((text, [])) => Ok(text),
            _ => Err(ProtocolError::Malformed("string in a message")),
        }
    }
}

/// The peer sent bytes that the protocol does not allow. The connection cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    #[error("a message of {size} bytes is over the limit of {limit} bytes")]
    TooLong { size: usize, limit: usize },
    #[error("protocol violation: invalid {0}")]
    Malformed(&'static str),
    #[error("protocol violation: unexpected message type \"{}\"", .0.escape_ascii())]
    Unexpected(u8),
}

impl From<bytes::TryGetError> for ProtocolError {
    fn from(_: bytes::TryGetError) -> Self {
        Self::Malformed("message length")
    }
}

impl From<ProtocolError> for io::Error {
    fn from(error: ProtocolError) -> Self {
        Self::new(io::ErrorKind::InvalidData, error)
    }
}

/// Appends a message whose body `body` writes.
pub fn write(out: &mut BytesMut, tag: u8, body: impl FnOnce(&mut BytesMut)) {
    out.put_u8(tag);
    let start = out.len();
    out.put_u32(0);
    body(out);
    let length = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
}

/// Appends a string and its terminator. A NUL inside it would end it early, and is left out.
pub(super) fn put_string(out: &mut BytesMut, text: impl AsRef<[u8]>) {
    out.extend(text.as_ref().iter().filter(|&&byte| byte != 0));
    out.put_u8(0);
}

/// Returns the string at the start of `bytes`, and what follows its terminator.
pub(super) fn split_string(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = memchr::memchr(0, bytes)?;
    Some((&bytes[..end], &bytes[end + 1..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_length_is_judged_before_the_body_comes() {
        let split = |bytes: &[u8]| Frame::split(&mut bytes.into(), 10).map(|f| f.map(|f| f.body));
        assert_eq!(split(b"Q\0\0\0\x0e12345"), Ok(None));
        assert_eq!(split(b"Q\0\0\0\x05ab"), Ok(Some("a".into())));
        let (size, limit) = (11, 10);
        assert_eq!(
            split(b"Q\0\0\0\x0f"),
            Err(ProtocolError::TooLong { size, limit })
        );
        assert!(split(b"Q\0\0\0\x03").is_err());
    }
}
