//! Reaching one listener through whichever of its possible addresses works.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::BorrowedFd;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::door::socket_for;
use super::message::{LONG, Message, PROTOCOL, SHORT};
use crate::job::wire::Connection;

/// The head start that each address has over the next.
const STAGGER: Duration = Duration::from_millis(50);
/// How long an address may take to connect and greet before it is tried afresh.
const PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_RETRY: Duration = Duration::from_millis(200);
const LOOKUP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Dialler {
    targets: Vec<Target>,
    names: Vec<Name>,
    /// The one connection on which we have introduced ourselves, and its target's index.
    introduced: Option<(usize, Connection)>,
}

struct Target {
    address: SocketAddr,
    attempt: Option<Connection>,
    /// When to try next, or when to give up on the attempt.
    due: Instant,
    retry: Duration,
    outcome: String,
}

/// A host name, looked up again and again: a container's name may not exist until it starts.
struct Name {
    host: String,
    ports: Vec<u16>,
    /// The resolver cannot be interrupted, so it runs on a thread that can be abandoned.
    lookup: Option<JoinHandle<io::Result<Vec<SocketAddr>>>>,
    due: Instant,
    error: Option<String>,
}

impl Dialler {
    /// Dials each of `ports` on each of `hosts`, which are addresses or names, best first.
    pub fn new(hosts: &[String], ports: &[u16]) -> Self {
        let mut dialler = Dialler::default();
        let mut addresses = Vec::new();
        for host in hosts {
            match host.parse() {
                Ok(ip) => addresses.push(SocketAddr::new(ip, 0)),
                Err(_) => dialler.names.push(Name {
                    host: host.clone(),
                    ports: ports.to_vec(),
                    lookup: None,
                    due: Instant::now(),
                    error: Some("the lookup has not finished".to_owned()),
                }),
            }
        }
        dialler.add(&addresses, ports);
        dialler
    }

    pub fn at(ips: &[IpAddr], port: u16) -> Self {
        let addresses: Vec<_> = ips.iter().map(|&ip| SocketAddr::new(ip, 0)).collect();
        let mut dialler = Dialler::default();
        dialler.add(&addresses, &[port]);
        dialler
    }

    fn add(&mut self, addresses: &[SocketAddr], ports: &[u16]) {
        let mut due = Instant::now();
        for &port in ports {
            for mut address in addresses.iter().copied() {
                address.set_port(port);
                if self.targets.iter().all(|target| target.address != address) {
                    self.targets.push(Target {
                        address,
                        attempt: None,
                        due,
                        retry: Duration::from_millis(5),
                        outcome: "no answer".to_owned(),
                    });
                    due += STAGGER;
                }
            }
        }
    }

    /// Makes progress. Says `introduction` to one listener at a time whose nonce is `wanted`, and
    /// returns its address, the connection and the reply. Dialling goes on if it is called again.
    pub fn advance(
        &mut self,
        wanted: impl Fn(u64) -> bool,
        introduction: &Message,
    ) -> Option<(SocketAddr, Connection, Message)> {
        if let Some((index, mut connection)) = self.introduced.take() {
            let target = &mut self.targets[index];
            match connection.hear(LONG) {
                Ok(Some(reply)) => {
                    target.rest(LONGEST_RETRY, "another job answers");
                    return Some((target.address, connection, reply));
                }
                Ok(None) => {
                    self.introduced = Some((index, connection));
                    return None;
                }
                Err(error) => target.fail(error),
            }
        }
        for index in 0..self.names.len() {
            if let Some(found) = self.names[index].advance() {
                self.add(&found, &self.names[index].ports.clone());
            }
        }
        for (index, target) in self.targets.iter_mut().enumerate() {
            if let Some(mut connection) = target.advance(&wanted) {
                connection.say(introduction);
                self.introduced = Some((index, connection));
                break;
            }
        }
        None
    }

    pub fn fds(&self) -> Vec<BorrowedFd<'_>> {
        match &self.introduced {
            Some((_, connection)) => vec![connection.fd()],
            None => self
                .targets
                .iter()
                .flat_map(|t| &t.attempt)
                .map(Connection::fd)
                .collect(),
        }
    }

    /// What came of each name and address, with equal outcomes together.
    pub fn report(&self) -> String {
        let names = self.names.iter();
        let names = names.filter_map(|name| Some((name.host.clone(), name.error.as_ref()?)));
        let targets = self.targets.iter();
        let mut groups: Vec<(Vec<String>, &String)> = Vec::new();
        for (place, outcome) in names.chain(targets.map(|t| (t.address.to_string(), &t.outcome))) {
            match groups.iter_mut().find(|(_, other)| *other == outcome) {
                Some((places, _)) => places.push(place),
                None => groups.push((vec![place], outcome)),
            }
        }
        let describe =
            |(places, outcome): &(Vec<String>, _)| format!("{}: {outcome}", places.join(", "));
        groups.iter().map(describe).collect::<Vec<_>>().join("; ")
    }
}

impl Target {
    /// Returns the connection once the right listener has greeted.
    fn advance(&mut self, wanted: impl Fn(u64) -> bool) -> Option<Connection> {
        let is_due = Instant::now() >= self.due;
        let Some(attempt) = &mut self.attempt else {
            if is_due {
                self.due = Instant::now() + PATIENCE;
                match connect(self.address) {
                    Ok(attempt) => self.attempt = Some(attempt),
                    Err(error) => self.fail(error),
                }
            }
            return None;
        };
        match attempt.hear(SHORT) {
            Ok(Some(Message::Greeting { protocol, .. })) if protocol != PROTOCOL => {
                self.rest(PATIENCE, "an incompatible release of this library answers");
            }
            Ok(Some(Message::Greeting { nonce, .. })) if wanted(nonce) => {
                return self.attempt.take();
            }
            Ok(Some(_)) => self.rest(PATIENCE, "another process answers"),
            Ok(None) if is_due => self.fail("no answer"),
            // Dialling a free local port can connect a socket to itself, which then holds the port.
            Ok(None) if attempt.stream.local_addr().ok() == Some(self.address) => {
                let _ =
                    rustix::net::sockopt::set_socket_linger(&attempt.stream, Some(Duration::ZERO));
                self.fail("nothing listens");
            }
            Ok(None) => {}
            Err(error) => self.fail(error),
        }
        None
    }

    fn fail(&mut self, outcome: impl ToString) {
        self.rest(self.retry, outcome);
        self.retry = LONGEST_RETRY.min(self.retry * 2);
    }

    fn rest(&mut self, pause: Duration, outcome: impl ToString) {
        self.attempt = None;
        self.due = Instant::now() + pause;
        self.outcome = outcome.to_string();
    }
}

impl Name {
    fn advance(&mut self) -> Option<Vec<SocketAddr>> {
        if self.lookup.is_none() && Instant::now() >= self.due {
            let host = self.host.clone();
            let look_up = move || {
                (host, 0)
                    .to_socket_addrs()
                    .map(|all| all.take(16).collect())
            };
            self.lookup = std::thread::Builder::new().spawn(look_up).ok();
        }
        let found = self.lookup.take_if(|thread| thread.is_finished())?.join();
        self.due = Instant::now() + LOOKUP_INTERVAL;
        let found = found.ok()?;
        self.error = found.as_ref().err().map(io::Error::to_string);
        found.ok()
    }
}

fn connect(address: SocketAddr) -> io::Result<Connection> {
    let socket = socket_for(address.ip())?;
    // Lets a listener take the same port while this socket lingers after closing.
    rustix::net::sockopt::set_socket_reuseaddr(&socket, true)?;
    match rustix::net::connect(&socket, &address) {
        Ok(()) | Err(rustix::io::Errno::INPROGRESS) => Connection::new(TcpStream::from(socket)),
        Err(error) => Err(error.into()),
    }
}
