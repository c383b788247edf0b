//! Twin slots: native decoding and waltee read the same WAL, and must say the same.

use std::fmt::Write;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use super::{Cluster, Endpoint, Error, Format, Lsn, Message, Unit, Units};

/// A slot on the primary and one in waltee, at the same position.
///
/// It borrows neither server and connects for each comparison, so both may restart in between.
pub struct Twins {
    pub format: Format,
    /// The name of the slot on the primary.
    pub native_slot: String,
    /// The name of the slot in waltee.
    pub slot: String,
    /// Both have been compared up to here.
    pub position: Lsn,
    native: Address,
    waltee: Address,
}

struct Address(u16);

impl Endpoint for Address {
    fn port(&self) -> u16 {
        self.0
    }
}

impl Twins {
    /// Creates both slots. Like any slot creation, it waits for open transactions to end.
    #[track_caller]
    pub fn new(primary: &Cluster, waltee: &impl Endpoint, format: Format) -> Self {
        static NUMBER: AtomicUsize = AtomicUsize::new(0);
        let number = NUMBER.fetch_add(1, Ordering::Relaxed);
        let (native_slot, slot) = (format!("native_{number}"), format!("twin_{number}"));

        let ours = format.create_slot(waltee, &slot);
        // Only through SQL does PostgreSQL 14 create a two-phase slot.
        let theirs = format.login(primary).connect().value(&format!(
            "SELECT lsn FROM pg_create_logical_replication_slot('{native_slot}', '{}', false, {})",
            format.plugin, format.two_phase
        ));
        Self {
            format,
            native_slot,
            slot,
            position: ours.max(Lsn::parse(&theirs)),
            native: Address(primary.port()),
            waltee: Address(waltee.port()),
        }
    }

    /// Compares and confirms everything written since the last comparison, which must be
    /// something. Returns the messages.
    #[track_caller]
    pub fn assert_same(&mut self) -> Vec<Message> {
        let messages = self.assert_same_or_silent();
        assert!(!messages.is_empty(), "the twins had nothing to compare");
        messages
    }

    /// Like [`Self::assert_same`], where silence is a fair answer.
    #[track_caller]
    pub fn assert_same_or_silent(&mut self) -> Vec<Message> {
        let mut messages = Vec::new();
        let mut comparison = self.open();
        if let Err(difference) = comparison.catch_up(|unit| messages.extend(unit.messages)) {
            panic!("{difference}");
        }
        comparison.finish();
        messages
    }

    /// Like [`Self::assert_same_or_silent`], with another waltee that has the slot from now on.
    #[track_caller]
    pub fn assert_same_at(&mut self, waltee: &impl Endpoint) {
        self.waltee = Address(waltee.port());
        self.assert_same_or_silent();
    }

    /// Compares while `workload` runs, holding one transaction at a time. Returns how many
    /// messages there were.
    #[track_caller]
    pub fn assert_same_during(&mut self, workload: impl FnOnce() + Send) -> usize {
        let mut count = 0;
        let mut comparison = self.open();
        thread::scope(|scope| {
            let workload = scope.spawn(workload);
            loop {
                let last_round = workload.is_finished();
                if let Err(difference) = comparison.catch_up(|unit| count += unit.messages.len()) {
                    panic!("{difference}");
                }
                if last_round {
                    break;
                }
                // Paces the rounds, each of which writes to the primary.
                thread::sleep(Duration::from_millis(100));
            }
        });
        comparison.finish();
        assert!(count > 0, "the twins had nothing to compare");
        count
    }

    /// Connects to both slots.
    #[track_caller]
    pub fn open(&mut self) -> Comparison<'_> {
        Comparison {
            native: self.read_native(),
            waltee: self.read_waltee(),
            twins: self,
        }
    }

    /// Drops both slots.
    #[track_caller]
    pub fn drop_slots(self) {
        for (server, slot) in [
            (&self.native, &self.native_slot),
            (&self.waltee, &self.slot),
        ] {
            let mut client = self.format.login(server).connect();
            client.sql(&format!("DROP_REPLICATION_SLOT {slot} WAIT"));
        }
    }

    /// The native stream from the twins' position.
    #[track_caller]
    pub fn read_native(&self) -> Units {
        // The reader may be busy with the other twin for long.
        let format = self.format.clone().parameter("wal_sender_timeout", "0");
        format.read(&self.native, &self.native_slot, self.position)
    }

    /// waltee's stream from the twins' position.
    #[track_caller]
    pub fn read_waltee(&self) -> Units {
        self.format.read(&self.waltee, &self.slot, self.position)
    }

    /// waltee's stream from a position of the caller's.
    pub fn try_read_waltee_from(&self, start: Lsn) -> Result<Units, Error> {
        self.format.try_read(&self.waltee, &self.slot, start)
    }
}

/// Twins that are being read.
pub struct Comparison<'a> {
    twins: &'a mut Twins,
    native: Units,
    waltee: Units,
}

impl Comparison<'_> {
    /// Compares and confirms up to the primary's present position, and passes on each unit.
    /// After a difference, the twins' position lies beyond it, and they must be opened anew.
    pub fn catch_up(&mut self, mut each: impl FnMut(Unit)) -> Result<(), String> {
        let end = super::cluster::flush(&self.twins.native);
        self.twins.position = end;
        let native_failed = |error| format!("native decoding failed with {error}");
        let waltee_failed = |error| format!("waltee failed with {error}");
        loop {
            let native = self.native.try_next(end).map_err(native_failed)?;
            let waltee = self.waltee.try_next(end).map_err(waltee_failed)?;
            if let Some(difference) = difference(native.as_ref(), waltee.as_ref()) {
                return Err(format!("{}: {difference}", self.twins.format.plugin));
            }
            match native {
                Some(unit) => each(unit),
                None => break,
            }
        }
        self.native.stream.try_confirm(end).map_err(native_failed)?;
        self.waltee.stream.try_confirm(end).map_err(waltee_failed)
    }

    /// Ends both streams in good order.
    #[track_caller]
    pub fn finish(self) {
        self.native.finish(self.twins.position);
        self.waltee.finish(self.twins.position);
    }
}

/// Describes the first difference between two units. `None` stands for the end of a stream.
pub fn difference(native: Option<&Unit>, waltee: Option<&Unit>) -> Option<String> {
    let [native, waltee] = [native, waltee].map(|unit| unit.map_or(&[][..], |u| &u.messages));
    let index = (0..native.len().max(waltee.len())).find(|&i| native.get(i) != waltee.get(i))?;

    let mut report = format!("message {} of a transaction differs", index + 1);
    for same in &native[index.saturating_sub(2)..index] {
        write!(report, "\n    both: {same:?}").unwrap();
    }
    let (Some(theirs), Some(ours)) = (native.get(index), waltee.get(index)) else {
        write!(report, "\n  native: {:?}", native.get(index)).unwrap();
        write!(report, "\n  waltee: {:?}", waltee.get(index)).unwrap();
        return Some(report);
    };
    if theirs.data != ours.data || theirs.lsn != ours.lsn {
        let [left, right] = excerpts(&theirs.data, &ours.data);
        write!(report, "\n  native: {} {left}", theirs.lsn).unwrap();
        write!(report, "\n  waltee: {} {right}", ours.lsn).unwrap();
        for (who, messages) in [("native", native), ("waltee", waltee)] {
            for later in messages[index + 1..].iter().take(2) {
                write!(report, "\n    then {who}: {later:?}").unwrap();
            }
        }
    } else {
        let in_force = |message: &Message| message.definitions.as_deref().unwrap_or(&[]).concat();
        let [left, right] = excerpts(&in_force(theirs), &in_force(ours));
        write!(report, "\n    both: {theirs:?}, but defined by").unwrap();
        write!(report, "\n  native: {left}\n  waltee: {right}").unwrap();
    }
    Some(report)
}

/// The start of each, and the surroundings of the first byte that differs.
fn excerpts(left: &[u8], right: &[u8]) -> [String; 2] {
    const CONTEXT: usize = 120;
    let same = left.iter().zip(right).take_while(|(l, r)| l == r).count();
    [left, right].map(|bytes| {
        let end = bytes.len().min(same + CONTEXT);
        let more = if end < bytes.len() { " ..." } else { "" };
        match same > 2 * CONTEXT {
            true => format!(
                "{} ... {}{more}",
                bytes[..CONTEXT].escape_ascii(),
                bytes[same - CONTEXT..end].escape_ascii()
            ),
            false => format!("{}{more}", bytes[..end].escape_ascii()),
        }
    })
}
