//! A stretch of network that counts what passes, and may be slow, cut or silent.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use super::Endpoint;

/// A loopback port that leads to another.
pub struct Wan {
    port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    bits_a_second: Option<u64>,
    delay: Duration,
    /// Towards the server, and from it.
    ways: [Way; 2],
    connections: Mutex<Vec<Arc<Connection>>>,
    tapped: Mutex<Option<Vec<u8>>>,
    damage: AtomicBool,
    closed: AtomicBool,
}

#[derive(Default)]
struct Way {
    bytes: AtomicU64,
    free_at: Mutex<Option<Instant>>,
}

struct Connection {
    /// The client's, and the server's.
    sockets: [TcpStream; 2],
    silent: AtomicBool,
}

impl Endpoint for Wan {
    fn port(&self) -> u16 {
        self.port
    }
}

impl Wan {
    /// As fast as the machine.
    pub fn to(server: &impl Endpoint) -> Self {
        Self::start(server.port(), Shared::default())
    }

    /// Each way has this rate, which its connections share, and this delay.
    pub fn slow(server: &impl Endpoint, bits_a_second: u64, delay: Duration) -> Self {
        let shared = Shared {
            bits_a_second: Some(bits_a_second),
            delay,
            ..Shared::default()
        };
        Self::start(server.port(), shared)
    }

    fn start(server: u16, shared: Shared) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let (port, shared) = (listener.local_addr().unwrap().port(), Arc::new(shared));
        let state = shared.clone();
        thread::spawn(move || {
            let clients = listener.incoming().flatten();
            for client in clients.take_while(|_| !state.closed.load(SeqCst)) {
                state.join(client, server).ok();
            }
        });
        Self { port, shared }
    }

    /// The bytes that have entered so far, both ways.
    pub fn bytes(&self) -> u64 {
        self.shared.ways[0].bytes.load(SeqCst) + self.bytes_from_server()
    }

    pub fn bytes_from_server(&self) -> u64 {
        self.shared.ways[1].bytes.load(SeqCst)
    }

    /// How many connections there have been.
    pub fn connections(&self) -> usize {
        self.shared.connections.lock().unwrap().len()
    }

    /// Keeps all that passes from now on, for [`Self::has_carried`].
    pub fn tap(&self) {
        *self.shared.tapped.lock().unwrap() = Some(Vec::new());
    }

    pub fn has_carried(&self, text: &str) -> bool {
        let tapped = self.shared.tapped.lock().unwrap();
        memchr::memmem::find(tapped.as_ref().expect("no tap"), text.as_bytes()).is_some()
    }

    /// Closes the present connections, and loses what is on its way.
    pub fn cut(&self) {
        for connection in self.shared.connections.lock().unwrap().iter() {
            connection.close();
        }
    }

    /// Lets nothing more through on the present connections, not even their closing.
    pub fn silence(&self) {
        for connection in self.shared.connections.lock().unwrap().iter() {
            connection.silent.store(true, SeqCst);
        }
    }

    /// Flips a bit in what the server sends next.
    pub fn damage(&self) {
        self.shared.damage.store(true, SeqCst);
    }
}

impl Drop for Wan {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).ok();
        self.cut();
    }
}

impl Shared {
    fn join(self: &Arc<Self>, client: TcpStream, port: u16) -> std::io::Result<()> {
        let server = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        if self.bits_a_second.is_some() {
            // Loopback would buffer many seconds of a slow link, and hide it from the sender.
            server.set_recv_buffer_size(32 << 10)?;
        }
        server.connect(&SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into())?;
        let sockets = [client, server.into()];
        sockets.iter().try_for_each(|it| it.set_nodelay(true))?;
        let silent = AtomicBool::new(false);
        let connection = Arc::new(Connection { sockets, silent });
        self.connections.lock().unwrap().push(connection.clone());
        for from in [0, 1] {
            let (shared, connection) = (self.clone(), connection.clone());
            thread::spawn(move || shared.forward(&connection, from));
        }
        Ok(())
    }

    fn forward(&self, connection: &Connection, from: usize) {
        let (wire, arrivals) = mpsc::sync_channel(64);
        thread::scope(|scope| {
            scope.spawn(|| connection.deliver(arrivals, 1 - from));
            let mut buffer = vec![0; self.bits_a_second.map_or(64 << 10, |_| 3000)];
            while let Ok(length @ 1..) = (&connection.sockets[from]).read(&mut buffer) {
                let mut packet = buffer[..length].to_vec();
                if from == 1 && self.damage.swap(false, SeqCst) {
                    packet[length - 1] ^= 1;
                }
                if let Some(tapped) = &mut *self.tapped.lock().unwrap() {
                    tapped.extend(&packet);
                }
                let sent = self.ways[from].take(length, self.bits_a_second);
                thread::sleep(sent.saturating_duration_since(Instant::now()));
                if wire.send((sent + self.delay, packet)).is_err() {
                    break;
                }
            }
            drop(wire);
        });
    }
}

impl Way {
    /// Counts a packet, and tells when its last bit is on the wire.
    fn take(&self, length: usize, bits_a_second: Option<u64>) -> Instant {
        self.bytes.fetch_add(length as u64, SeqCst);
        let seconds = bits_a_second.map_or(0.0, |rate| 8.0 * length as f64 / rate as f64);
        let (mut free_at, now) = (self.free_at.lock().unwrap(), Instant::now());
        let start = free_at.map_or(now, |at| at.max(now));
        *free_at.insert(start + Duration::from_secs_f64(seconds))
    }
}

impl Connection {
    fn deliver(&self, arrivals: mpsc::Receiver<(Instant, Vec<u8>)>, to: usize) {
        for (due, packet) in arrivals {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if !self.silent.load(SeqCst) && (&self.sockets[to]).write_all(&packet).is_err() {
                return self.close();
            }
        }
        if !self.silent.load(SeqCst) {
            self.sockets[to].shutdown(Shutdown::Write).ok();
        }
    }

    fn close(&self) {
        for socket in &self.sockets {
            socket.shutdown(Shutdown::Both).ok();
        }
    }
}
