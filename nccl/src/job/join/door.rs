//! A listener that greets whoever connects and waits, within limits, for a first message.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::message::{Message, PROTOCOL, SHORT};
use crate::job::JobError;
use crate::job::wire::Connection;

/// How long a caller may stay silent.
const PATIENCE: Duration = Duration::from_secs(10);
/// How many silent callers are kept beside one for each rank. The oldest makes room.
const STRAYS: usize = 64;

pub(super) struct Door {
    listener: TcpListener,
    nonce: u64,
    capacity: usize,
    callers: VecDeque<(Instant, Connection)>,
}

impl Door {
    pub fn new(listener: TcpListener, nonce: u64, world_size: usize) -> Self {
        Door {
            listener,
            nonce,
            capacity: world_size + STRAYS,
            callers: VecDeque::new(),
        }
    }

    /// The callers that have spoken since the last time, each with what it said.
    pub fn answer(&mut self) -> Result<Vec<(Connection, Message)>, JobError> {
        let mut spoke = Vec::new();
        for (since, mut caller) in std::mem::take(&mut self.callers) {
            match caller.hear(SHORT) {
                Ok(Some(message)) => spoke.push((caller, message)),
                Ok(None) if since.elapsed() < PATIENCE => self.callers.push_back((since, caller)),
                _ => {}
            }
        }
        for _ in 0..STRAYS / 2 {
            match self.listener.accept().and_then(|(s, _)| Connection::new(s)) {
                Ok(caller) => self.greet(caller),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                    let made_room = self.callers.pop_front();
                    made_room.ok_or_else(|| JobError::io("accept a rank's connection", error))?;
                }
                // The caller hung up before it was accepted.
                Err(_) => {}
            }
        }
        Ok(spoke)
    }

    fn greet(&mut self, mut caller: Connection) {
        caller.say(&Message::Greeting {
            protocol: PROTOCOL,
            nonce: self.nonce,
        });
        if self.callers.len() >= self.capacity {
            self.callers.pop_front();
        }
        self.callers.push_back((Instant::now(), caller));
    }

    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let callers = self.callers.iter().map(|(_, caller)| caller.fd());
        callers.chain([self.listener.as_fd()])
    }
}

/// Listens on `only` if given, else on every address of both families. Returns the port too.
pub(super) fn listen(only: Option<IpAddr>, port: u16) -> io::Result<(TcpListener, u16)> {
    let bind = |ip: IpAddr| -> io::Result<TcpListener> {
        let socket = socket_for(ip)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        if ip.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        rustix::net::bind(&socket, &SocketAddr::new(ip, port))?;
        rustix::net::listen(&socket, 4096)?;
        Ok(socket.into())
    };
    let listener = match bind(only.unwrap_or(Ipv6Addr::UNSPECIFIED.into())) {
        Err(error) if only.is_none() && error.kind() != ErrorKind::AddrInUse => {
            bind(Ipv4Addr::UNSPECIFIED.into())
        }
        result => result,
    }?;
    let port = listener.local_addr()?.port();
    Ok((listener, port))
}

pub(super) fn socket_for(ip: IpAddr) -> io::Result<OwnedFd> {
    let family = match ip {
        IpAddr::V4(_) => AddressFamily::INET,
        IpAddr::V6(_) => AddressFamily::INET6,
    };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(rustix::net::socket_with(
        family,
        SocketType::STREAM,
        flags,
        None,
    )?)
}
