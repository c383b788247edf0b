//! What travels inside CopyData while a replication stream runs.
//!
//! `parse` takes the body of a CopyData; `write` appends a whole CopyData.

use bytes::{Buf, BufMut, Bytes, BytesMut, TryGetError};

use super::ProtocolError;
use super::frame::write;
use crate::wal::{Lsn, Timestamp, Xid};

/// A message from the server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FromSender {
    Data(XLogData, Bytes),
    Keepalive(Keepalive),
}

/// A message from the client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FromReceiver {
    Status(StatusUpdate),
    Feedback(HotStandbyFeedback),
    /// A subscriber with `retain_dead_tuples` asks which transactions are committing.
    PrimaryStatusRequest,
}

/// The header of a stretch of WAL, or of one message of an output plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct XLogData {
    pub start: Lsn,
    /// How far the server's WAL reaches. A logical stream repeats `start` here.
    pub wal_end: Lsn,
    pub time: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Keepalive {
    /// Everything before this has been sent.
    pub wal_end: Lsn,
    pub time: Timestamp,
    pub reply_requested: bool,
}

/// The receiver's positions. Zero stands for "unknown".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StatusUpdate {
    pub written: Lsn,
    pub flushed: Lsn,
    pub applied: Lsn,
    pub time: Timestamp,
    pub reply_requested: bool,
}

/// The oldest transactions whose rows a standby's queries and slots still need.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HotStandbyFeedback {
    pub time: Timestamp,
    pub xmin: Option<EpochXid>,
    pub catalog_xmin: Option<EpochXid>,
}

/// An xid with the number of wraparounds before it, which gives xids a total order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EpochXid(pub u64);

impl FromSender {
    pub fn parse(mut body: Bytes) -> Result<Self, ProtocolError> {
        match body.try_get_u8()? {
            b'w' => {
                let header = XLogData {
                    start: Lsn(body.try_get_u64()?),
                    wal_end: Lsn(body.try_get_u64()?),
                    time: Timestamp(body.try_get_i64()?),
                };
                Ok(Self::Data(header, body))
            }
            b'k' => Ok(Self::Keepalive(Keepalive {
                wal_end: Lsn(body.try_get_u64()?),
                time: Timestamp(body.try_get_i64()?),
                reply_requested: body.try_get_u8()? != 0,
            })),
            tag => Err(ProtocolError::Unexpected(tag)),
        }
    }
}

impl FromReceiver {
    pub fn parse(mut body: &[u8]) -> Result<Self, ProtocolError> {
        match body.try_get_u8()? {
            b'r' => Ok(Self::Status(StatusUpdate {
                written: Lsn(body.try_get_u64()?),
                flushed: Lsn(body.try_get_u64()?),
                applied: Lsn(body.try_get_u64()?),
                time: Timestamp(body.try_get_i64()?),
                reply_requested: body.try_get_u8()? != 0,
            })),
            b'h' => Ok(Self::Feedback(HotStandbyFeedback {
                time: Timestamp(body.try_get_i64()?),
                xmin: EpochXid::parse(&mut body)?,
                catalog_xmin: EpochXid::parse(&mut body)?,
            })),
            b'p' => Ok(Self::PrimaryStatusRequest),
            tag => Err(ProtocolError::Unexpected(tag)),
        }
    }
}

impl XLogData {
    /// The bytes from the CopyData's tag to the payload.
    pub const HEADER_SIZE: usize = 30;

    /// Fills the start of `message` with what goes before a payload of `size` bytes, which must be
    /// under 2 GiB.
    #[inline]
    pub fn write_header(self, size: usize, message: &mut [u8]) {
        let mut out = &mut message[..Self::HEADER_SIZE];
        out.put_u8(b'd');
        out.put_u32((size + Self::HEADER_SIZE - 1) as u32);
        out.put_u8(b'w');
        out.put_u64(self.start.0);
        out.put_u64(self.wal_end.0);
        out.put_i64(self.time.0);
    }
}

impl Keepalive {
    pub fn write(self, out: &mut BytesMut) {
        write(out, b'd', |out| {
            out.put_u8(b'k');
            out.put_u64(self.wal_end.0);
            out.put_i64(self.time.0);
            out.put_u8(self.reply_requested.into());
        });
    }
}

impl StatusUpdate {
    pub fn write(self, out: &mut BytesMut) {
        write(out, b'd', |out| {
            out.put_u8(b'r');
            out.put_u64(self.written.0);
            out.put_u64(self.flushed.0);
            out.put_u64(self.applied.0);
            out.put_i64(self.time.0);
            out.put_u8(self.reply_requested.into());
        });
    }
}

impl HotStandbyFeedback {
    pub fn write(self, out: &mut BytesMut) {
        write(out, b'd', |out| {
            out.put_u8(b'h');
            out.put_i64(self.time.0);
            for horizon in [self.xmin, self.catalog_xmin] {
                out.put_u64(horizon.map_or(0, |xid| xid.0.rotate_left(32)));
            }
        });
    }
}

impl EpochXid {
    pub fn xid(self) -> Xid {
        Xid(self.0 as u32)
    }

    /// On the wire the xid comes before its epoch.
    fn parse(body: &mut &[u8]) -> Result<Option<Self>, TryGetError> {
        let horizon = Self(body.try_get_u64()?.rotate_left(32));
        Ok(horizon.xid().is_normal().then_some(horizon))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn feedback_orders_xids_across_a_wraparound() {
        let body = b"h\0\0\0\0\0\0\0\x09\0\0\0\x05\0\0\0\x01\xff\xff\xff\xf0\0\0\0\0";
        let Ok(FromReceiver::Feedback(feedback)) = FromReceiver::parse(body) else {
            panic!("not feedback");
        };
        assert_eq!(feedback.xmin.map(EpochXid::xid), Some(Xid(5)));
        assert!(feedback.catalog_xmin < feedback.xmin);
        let mut out = BytesMut::new();
        feedback.write(&mut out);
        assert_eq!(&out[5..], body);
    }

    #[test]
    fn a_message_cut_short_is_an_error() {
        let mut out = BytesMut::new();
        StatusUpdate::default().write(&mut out);
        assert!(FromReceiver::parse(&out[5..]).is_ok());
        assert!((5..out.len()).all(|end| FromReceiver::parse(&out[5..end]).is_err()));
    }
}
