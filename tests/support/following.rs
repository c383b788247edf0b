//! A consumer that goes on through the faults of its servers.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use super::{Endpoint, Error, Login, Lsn, Twins, Unit, difference};

/// The database `busy` of the server on a port. A random workload has it to itself.
pub struct Busy(pub u16);

impl Endpoint for Busy {
    fn port(&self) -> u16 {
        self.0
    }

    fn login(&self) -> Login {
        Login::new(self.0).database("busy")
    }
}

/// The position at which a test's threads are to end, once it is known.
pub struct End(AtomicU64);

/// Lets those threads go if the test fails.
pub struct EndOnPanic<'a>(pub &'a End);

impl End {
    pub fn unknown() -> Self {
        Self(u64::MAX.into())
    }

    pub fn get(&self) -> Lsn {
        Lsn(self.0.load(SeqCst))
    }

    pub fn set(&self, end: Lsn) {
        self.0.store(end.0, SeqCst);
    }

    pub fn set_now(&self) {
        self.set(Lsn(0));
    }

    pub fn is_now(&self) -> bool {
        self.get() == Lsn(0)
    }
}

impl Drop for EndOnPanic<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.set_now();
        }
    }
}

impl Error {
    /// Whether it says only that the server is down, or not yet up.
    pub fn is_temporary(&self) -> bool {
        self.is_disconnect() || self.code.starts_with("57P")
    }
}

impl Twins {
    /// Reads waltee's slot from whichever port answers, and resumes from the last transaction that
    /// it has. It tells `on_progress` of each position that it reaches.
    pub fn follow(&self, ports: &[u16], end: &End, on_progress: impl Fn(Lsn)) -> Vec<Unit> {
        let mut received: Vec<Unit> = Vec::new();
        let mut read = |port| {
            let start = received.last().map_or(self.position, |unit| unit.end);
            let mut units = self.format.try_read(&Busy(port), &self.slot, start)?;
            while units.reached() < end.get() {
                if let Some(unit) = units.try_step()? {
                    let position = unit.end;
                    received.push(unit);
                    units.stream.try_confirm(position)?;
                }
                on_progress(units.reached());
            }
            Ok::<_, Error>(())
        };
        for &port in ports.iter().cycle().take_while(|_| !end.is_now()) {
            match read(port) {
                Ok(()) => break,
                Err(error) if error.is_temporary() => thread::sleep(Duration::from_millis(10)),
                Err(error) => panic!("the consumer failed with {error}"),
            }
        }
        received
    }
}

#[track_caller]
pub fn assert_same_units(native: &[Unit], received: &[Unit]) {
    for index in 0..native.len().max(received.len()) {
        if let Some(difference) = difference(native.get(index), received.get(index)) {
            panic!("{difference}");
        }
    }
}
