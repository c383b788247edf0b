//! The link between a centre and an edge, which are upgraded at different times.
//!
//! A recording cannot stand in for a released peer, since each handshake has fresh keys. So this
//! file has one of its own, which shares nothing with `src`. It is version 1 of the link, and
//! changes only if that is given up.

use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread;

use base64::prelude::{BASE64_STANDARD, Engine};
use snow::StatelessTransportState;

use super::{keep, releases};
use crate::support::*;

const GREETING: &[u8; 12] = b"waltee-edge\x01";
const PROTOCOL: &str = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";
/// The greeting, a public key and a tag.
const OPENING: usize = 12 + 32 + 16;
const LONGEST_PAYLOAD: usize = 16 << 10;
const DATA: u8 = 0;
const END: u8 = 1;
const OPEN: u8 = 2;
const REFUSAL: u8 = 3;
/// The windows of the two zstd streams, as powers of two. Neither reader takes a larger one.
const WINDOW_FROM_EDGE: u32 = 22;
const WINDOW_TO_EDGE: u32 = 15;

#[test]
fn released_peers_are_understood() {
    for release in releases() {
        let key_file = fs::read_to_string(release.join("edge.key")).unwrap();
        serve_a_centre(&key_file);
        call_an_edge(&key_file, &fs::read(release.join("opening.bin")).unwrap());
    }
}

#[test]
fn a_new_key_and_opening_are_those_of_the_released_link() {
    let home = scratch();
    keygen(&home.path().join("edge.key"));
    let key_file = fs::read_to_string(home.path().join("edge.key")).unwrap();
    let opening = serve_a_centre(&key_file);
    call_an_edge(&key_file, &opening);
    keep("edge.key", || key_file);
    keep("opening.bin", || opening);
}

/// Plays the edge for the program under test, and returns the first bytes that it sent.
fn serve_a_centre(key_file: &str) -> Vec<u8> {
    let (primary, home, key) = (Cluster::start(), scratch(), parse_key(key_file));
    let (report, openings) = mpsc::channel();
    let port = primary.port();
    let edge = listen(move |socket| {
        let (mut link, opening) = Link::respond(socket, &key)?;
        report.send(opening).ok();
        link.sender.send(OPEN, &[1])?;
        link.carry(connect(port), WINDOW_FROM_EDGE, WINDOW_TO_EDGE)
    });
    let (path, nowhere) = (home.path().join("edge.key"), Port::reserve().unwrap());
    write_key(&path, key_file);
    // `sslmode=require` is refused unless the edge is understood to be beside its primary.
    let waltee = (Waltee::builder(&nowhere))
        .set("primary", nowhere.conninfo() + " sslmode=require")
        .set("edge", format!("127.0.0.1:{}", edge.port()))
        .set("edge_key_file", path.display().to_string())
        .start();
    let mut twins = Twins::new(&primary, &waltee, Format::test_decoding());
    primary.write_filings(1);
    twins.assert_same();
    openings.recv().unwrap()
}

/// Plays the centre for the program under test.
fn call_an_edge(key_file: &str, recorded_opening: &[u8]) {
    let (mut primary, key) = (Cluster::start(), parse_key(key_file));
    let mut edge = Edge::start(&primary);
    write_key(&edge.key_file, key_file);
    edge.kill_and_restart();
    let port = edge.port();

    // An edge that cannot read an opening answers with its greeting alone.
    let mut raw = Raw::connect(&edge);
    raw.write(recorded_opening);
    assert!(raw.read(OPENING).starts_with(GREETING));

    let (report, endings) = mpsc::channel();
    let centre = listen(move |client| {
        let mut link = Link::initiate(connect(port), &key)?;
        assert_eq!(link.receiver.next()?, (OPEN, vec![1]));
        let ending = link.carry(client, WINDOW_TO_EDGE, WINDOW_FROM_EDGE);
        report.send(ending).map_err(io::Error::other)
    });
    let mut rng = rng();
    let long: String = (0..200_000).map(|_| rng.alphanumeric()).collect();
    let mut client = centre.connect();
    assert!(client.value(&format!("SELECT repeat('{long}', 3)")) == long.repeat(3));
    primary.stop();
    endings.recv_timeout(TIMEOUT).unwrap().unwrap();

    let mut link = Link::initiate(connect(port), &key).unwrap();
    let (kind, why) = link.receiver.next().unwrap();
    assert_eq!(kind, REFUSAL);
    let port = primary.port().to_string();
    assert!(String::from_utf8(why).unwrap().contains(&port));
}

fn parse_key(file: &str) -> [u8; 32] {
    let encoded = file.strip_prefix("waltee-edge-key 1 ").unwrap().trim_end();
    BASE64_STANDARD.decode(encoded).unwrap().try_into().unwrap()
}

fn write_key(path: &Path, contents: &str) {
    fs::write(path, contents).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
}

fn connect(port: u16) -> TcpStream {
    TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap()
}

/// Gives each connection to a new port a thread of its own.
fn listen(serve: impl Fn(TcpStream) -> io::Result<()> + Clone + Send + 'static) -> Port {
    let port = Port::reserve().unwrap();
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.number)).unwrap();
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let serve = serve.clone();
            thread::spawn(move || serve(socket).inspect_err(|it| println!("a link ended: {it}")));
        }
    });
    port
}

struct Link {
    sender: Half,
    receiver: Half,
}

impl Link {
    fn initiate(mut socket: TcpStream, key: &[u8; 32]) -> io::Result<Self> {
        let mut noise = Self::noise(key).build_initiator().unwrap();
        Self::speak(&mut socket, &mut noise)?;
        Self::hear(&mut socket, &mut noise)?;
        let mut link = Self::new(socket, noise)?;
        link.sender.send(OPEN, &[])?;
        Ok(link)
    }

    /// Also returns the centre's opening.
    fn respond(mut socket: TcpStream, key: &[u8; 32]) -> io::Result<(Self, Vec<u8>)> {
        let mut noise = Self::noise(key).build_responder().unwrap();
        let opening = Self::hear(&mut socket, &mut noise)?;
        Self::speak(&mut socket, &mut noise)?;
        let mut link = Self::new(socket, noise)?;
        assert_eq!(link.receiver.next()?, (OPEN, vec![]));
        Ok((link, opening))
    }

    fn noise(key: &[u8; 32]) -> snow::Builder<'_> {
        let builder = snow::Builder::new(PROTOCOL.parse().unwrap());
        builder.prologue(GREETING).unwrap().psk(0, key).unwrap()
    }

    fn speak(socket: &mut TcpStream, noise: &mut snow::HandshakeState) -> io::Result<()> {
        let mut message = [0; OPENING - GREETING.len()];
        noise.write_message(&[], &mut message).unwrap();
        socket.write_all(&[&GREETING[..], &message].concat())
    }

    fn hear(socket: &mut TcpStream, noise: &mut snow::HandshakeState) -> io::Result<Vec<u8>> {
        let mut opening = vec![0; OPENING];
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.read_exact(&mut opening)?;
        let message = opening.strip_prefix(GREETING).expect("another greeting");
        noise.read_message(message, &mut []).unwrap();
        Ok(opening)
    }

    fn new(socket: TcpStream, noise: snow::HandshakeState) -> io::Result<Self> {
        let keys = Arc::new(noise.into_stateless_transport_mode().unwrap());
        let half = |socket| Half {
            socket,
            keys: keys.clone(),
            nonce: 0,
        };
        Ok(Self {
            sender: half(socket.try_clone()?),
            receiver: half(socket),
        })
    }

    /// Carries a connection both ways. It succeeds if the other end closes in good order.
    fn carry(mut self, local: TcpStream, outward: u32, inward: u32) -> io::Result<()> {
        local.set_nodelay(true)?;
        let reading = local.try_clone()?;
        thread::spawn(move || self.sender.send_all(reading, outward));
        let outcome = self.receiver.receive_all(&local, inward);
        local.shutdown(Shutdown::Both).ok();
        outcome
    }
}

/// One direction of a link. A frame is a length, then a kind and a payload that are sealed.
struct Half {
    socket: TcpStream,
    keys: Arc<StatelessTransportState>,
    nonce: u64,
}

impl Half {
    fn send(&mut self, kind: u8, payload: &[u8]) -> io::Result<()> {
        let (plain, mut sealed) = ([&[kind], payload].concat(), vec![0; payload.len() + 17]);
        let written = self.keys.write_message(self.nonce, &plain, &mut sealed);
        self.nonce += 1;
        let length = (written.unwrap() as u16).to_be_bytes();
        self.socket.write_all(&[&length[..], &sealed].concat())
    }

    fn next(&mut self) -> io::Result<(u8, Vec<u8>)> {
        let mut length = [0; 2];
        self.socket.read_exact(&mut length)?;
        let mut sealed = vec![0; u16::from_be_bytes(length).into()];
        self.socket.read_exact(&mut sealed)?;
        let mut plain = vec![0; sealed.len()];
        let length = self.keys.read_message(self.nonce, &sealed, &mut plain);
        self.nonce += 1;
        let payload = plain[1..length.unwrap()].to_vec();
        assert!(payload.len() <= LONGEST_PAYLOAD, "a frame is too long");
        Ok((plain[0], payload))
    }

    /// A heartbeat follows each batch, and so does a zstd frame's end, as when the level changes.
    fn send_all(&mut self, mut local: TcpStream, window: u32) -> io::Result<()> {
        let mut batch = vec![0; 128 << 10];
        while let Ok(length @ 1..) = local.read(&mut batch) {
            let mut encoder = zstd::Encoder::new(Vec::new(), 1)?;
            encoder.window_log(window)?;
            encoder.write_all(&batch[..length])?;
            for payload in encoder.finish()?.chunks(LONGEST_PAYLOAD) {
                self.send(DATA, payload)?;
            }
            self.send(DATA, &[])?;
        }
        self.send(END, &[])
    }

    fn receive_all(&mut self, local: &TcpStream, window: u32) -> io::Result<()> {
        let mut decoder = zstd::stream::write::Decoder::new(local)?;
        decoder.window_log_max(window)?;
        loop {
            match self.next()? {
                (DATA, payload) if payload.is_empty() => {}
                (DATA, payload) => decoder.write_all(&payload).and_then(|()| decoder.flush())?,
                (END, _) => return Ok(()),
                (kind, _) => panic!("a frame of kind {kind} is out of place"),
            }
        }
    }
}
