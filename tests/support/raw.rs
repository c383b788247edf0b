//! A socket for what no client library would send.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use super::{Endpoint, Error, TIMEOUT};

pub struct Raw(TcpStream);

impl Raw {
    pub fn connect(server: &impl Endpoint) -> Self {
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, server.port())).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self(socket)
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.0.write_all(bytes).unwrap();
    }

    /// Sends a startup packet. Each name and value in `parameters` ends in a zero byte.
    pub fn startup(&mut self, version: u32, parameters: &str) {
        let length = (parameters.len() as u32 + 9).to_be_bytes();
        self.write(&[&length, &version.to_be_bytes(), parameters.as_bytes(), &[0]].concat());
    }

    pub fn send(&mut self, tag: u8, body: &[u8]) {
        self.write(&[&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat());
    }

    #[track_caller]
    pub fn read(&mut self, size: usize) -> Vec<u8> {
        let mut bytes = vec![0; size];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    #[track_caller]
    pub fn read_to_end(&mut self) -> String {
        std::io::read_to_string(&self.0).unwrap()
    }

    #[track_caller]
    pub fn receive(&mut self) -> (u8, Vec<u8>) {
        let (tag, length) = (self.read(1)[0], self.read(4).try_into().unwrap());
        (tag, self.read(u32::from_be_bytes(length) as usize - 4))
    }

    /// Skips to the error with which the server must close the connection.
    #[track_caller]
    pub fn refusal(mut self) -> Error {
        loop {
            if let (b'E', body) = self.receive() {
                assert_eq!(
                    self.0.read(&mut [0]).unwrap(),
                    0,
                    "the connection stays open"
                );
                return Error::parse(&body);
            }
        }
    }
}
