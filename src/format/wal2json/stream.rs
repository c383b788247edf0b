//! What both formats write with.

use super::settings::Settings;
use crate::change::Transaction;
use crate::format::sink::Sink;
use crate::format::text;

pub struct Stream<'a> {
    pub settings: &'a Settings,
    pub txn: &'a Transaction,
    pub sink: &'a mut dyn Sink,
}

impl Settings {
    #[inline]
    pub fn stream<'a>(&'a self, txn: &'a Transaction, sink: &'a mut dyn Sink) -> Stream<'a> {
        Stream {
            settings: self,
            txn,
            sink,
        }
    }
}

pub fn write_origin(txn: &Transaction, out: &mut Vec<u8>) {
    text::number(txn.origin.as_ref().map_or(0, |origin| origin.id), out);
}
