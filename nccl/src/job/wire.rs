//! Length-prefixed frames over non-blocking TCP.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use rustix::event::{PollFd, Timespec};

const PREFIX: usize = size_of::<u32>();

/// The part of a frame that has arrived. It never reads past the frame's end, so whatever follows
/// stays in the socket, where `poll` sees it.
#[derive(Debug, Default)]
pub(super) struct Incoming(Vec<u8>);

impl Incoming {
    /// The next frame, or `None` until it is whole. End of stream is an error.
    pub fn read(&mut self, stream: impl Read, limit: usize) -> io::Result<Option<Vec<u8>>> {
        let mut stream = stream.take(0);
        loop {
            let length = self
                .0
                .first_chunk()
                .map(|n| u32::from_le_bytes(*n) as usize);
            if length > Some(limit) {
                return Err(io::Error::new(ErrorKind::InvalidData, "another protocol"));
            }
            let lacking = PREFIX + length.unwrap_or(0) - self.0.len();
            if lacking == 0 {
                self.0.drain(..PREFIX);
                return Ok(Some(std::mem::take(&mut self.0)));
            }
            stream.set_limit(lacking as u64);
            match stream.read_to_end(&mut self.0) {
                Ok(read) if read < lacking => {
                    return Err(io::Error::new(
                        ErrorKind::UnexpectedEof,
                        "connection closed",
                    ));
                }
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }
}

/// Bytes that the socket has not taken yet.
#[derive(Debug, Default)]
pub(super) struct Outgoing(VecDeque<u8>);

impl Outgoing {
    pub fn push(&mut self, body: &[u8]) {
        self.0.extend((body.len() as u32).to_le_bytes());
        self.0.extend(body);
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Writes what fits. A broken connection is left for the reader to find, after it has read the
    /// peer's last words.
    pub fn flush(&mut self, mut stream: &TcpStream) {
        while !self.0.is_empty() {
            match stream.write(self.0.as_slices().0) {
                Ok(written) => drop(self.0.drain(..written)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(_) => self.0.clear(),
            }
        }
        self.0.shrink_to(64 << 10);
    }
}

/// A non-blocking stream with its unfinished frames.
#[derive(Debug)]
pub(super) struct Connection {
    pub stream: TcpStream,
    pub incoming: Incoming,
    pub outgoing: Outgoing,
}

impl Connection {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        Ok(Connection {
            stream,
            incoming: Incoming::default(),
            outgoing: Outgoing::default(),
        })
    }
}

/// Sleeps until a descriptor is ready, a signal arrives or `timeout` passes.
pub(super) fn poll(fds: &mut [PollFd<'_>], timeout: Duration) {
    let limit = Timespec::try_from(timeout).ok();
    match rustix::event::poll(fds, limit.as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => {}
        Err(_) => std::thread::sleep(timeout),
    }
}

pub(super) fn json(message: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("messages hold only strings, numbers and lists")
}
