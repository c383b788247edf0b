//! A primary of a major that waltee does not know is relayed, and not decoded.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::thread;

use crate::support::*;

/// The way to a primary, on which its `server_version_num` reads as one of PostgreSQL 99.
struct Disguise(u16);

impl Endpoint for Disguise {
    fn port(&self) -> u16 {
        self.0
    }
}

impl Disguise {
    fn of(primary: &Cluster) -> Self {
        const ROW_OF_SIX_BYTES: &[u8] = b"D\0\0\0\x10\0\x01\0\0\0\x06";
        let row = [
            ROW_OF_SIX_BYTES,
            primary.value("SHOW server_version_num").as_bytes(),
        ]
        .concat();
        let (listener, port) = (
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap(),
            primary.port(),
        );
        let own = Self(listener.local_addr().unwrap().port());
        let copy = move |mut from: TcpStream, mut to: TcpStream| {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(length @ 1..) = from.read(&mut buffer) {
                // A short answer comes in one piece.
                if let Some(at) = memchr::memmem::find(&buffer[..length], &row) {
                    buffer[at + ROW_OF_SIX_BYTES.len()..][..2].copy_from_slice(b"99");
                }
                to.write_all(&buffer[..length])?;
            }
            to.shutdown(Shutdown::Both)
        };
        thread::spawn(move || -> io::Result<()> {
            loop {
                let (near, far) = (
                    listener.accept()?.0,
                    TcpStream::connect((Ipv4Addr::LOCALHOST, port))?,
                );
                for (from, to) in [(near.try_clone()?, far.try_clone()?), (far, near)] {
                    let copy = copy.clone();
                    thread::spawn(move || copy(from, to));
                }
            }
        });
        own
    }
}

#[test]
fn its_standby_gets_the_wal_and_a_consumer_is_told_why_it_cannot() {
    let primary = Cluster::start();
    let waltee = Waltee::start(&Disguise::of(&primary));
    let standby = primary.standby(&waltee);
    primary.sql("CREATE TABLE docket AS SELECT 7");
    standby.catch_up_with(&primary);
    assert_eq!(standby.value("TABLE docket"), "7");

    let refusal = waltee.login().logical().try_connect().unwrap_err();
    for words in ["99", &format!("{OLDEST} to {NEWEST_SERVER}")] {
        assert!(refusal.message.contains(words), "{refusal}");
    }
}
