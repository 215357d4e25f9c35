//! Carries messages between processes: one listener, and one TCP connection for each direction to
//! each other process, all shared by every communicator and kept until a process ends.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream};
use std::sync::{Mutex, OnceLock, mpsc};

use super::port::{self, Channel, Unsent};
use super::{INVALID_USAGE, SYSTEM_ERROR, interface, log, warn};
use crate::ffi::{Code, lock, spawn};

const GREETING: u64 = u64::from_le_bytes(*b"ncclkit1");

/// Where to find a port.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    /// A random number that stands for the process.
    pub process: u64,
    pub socket: SocketAddrV4,
    pub port: u64,
}

impl Address {
    pub const WORDS: usize = 3;

    pub fn words(&self) -> [u64; Self::WORDS] {
        let socket = u64::from(self.socket.ip().to_bits()) << 16 | u64::from(self.socket.port());
        [self.process, socket, self.port]
    }

    pub fn from_words(words: &[u64]) -> Option<Self> {
        let [process, socket, port] = *words.first_chunk()?;
        let socket = SocketAddrV4::new(Ipv4Addr::from_bits((socket >> 16) as u32), socket as u16);
        Some(Self {
            process,
            socket,
            port,
        })
    }

    pub fn is_local(&self) -> bool {
        self.process == process()
    }
}

pub fn to_bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub fn to_words(bytes: &[u8]) -> Vec<u64> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|&word| u64::from_le_bytes(word))
        .collect()
}

pub struct Message {
    pub from: usize,
    pub channel: Channel,
    /// One number whose meaning depends on the channel.
    pub note: u64,
    pub bytes: Vec<u8>,
}

type Parcel = (u64, Message, Option<Unsent>);

static LINKS: Mutex<BTreeMap<u64, mpsc::Sender<Parcel>>> = Mutex::new(BTreeMap::new());
static DEAD: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

fn process() -> u64 {
    static ID: OnceLock<u64> = OnceLock::new();
    *ID.get_or_init(|| RandomState::new().hash_one(std::process::id()))
}

/// This process's interface and a fresh address on it. The first call starts the listener.
pub fn new_address() -> Result<(String, Address), Code> {
    static LISTENING: Mutex<Option<(String, SocketAddrV4)>> = Mutex::new(None);
    let mut listening = lock(&LISTENING);
    let (name, socket) = match &*listening {
        Some(known) => known.clone(),
        None => listening.insert(listen()?).clone(),
    };
    Ok((
        name,
        Address {
            process: process(),
            socket,
            port: crate::ffi::new_handle() as u64,
        },
    ))
}

fn listen() -> Result<(String, SocketAddrV4), Code> {
    let (name, ip) = interface::choose()
        .ok_or_else(|| warn(INVALID_USAGE, "Bootstrap : no socket interface found"))?;
    let failed = |error| {
        warn(
            SYSTEM_ERROR,
            &format!("Call to bind on {ip} failed: {error}"),
        )
    };
    let listener = TcpListener::bind((ip, 0)).map_err(failed)?;
    let socket = SocketAddrV4::new(ip, listener.local_addr().map_err(failed)?.port());
    log::info(&format!("Bootstrap: Using {name}:{ip}<0>"));
    spawn("listen", move || {
        for connection in listener.incoming() {
            match connection {
                Ok(connection) => drop(spawn("read", move || read_from(connection))),
                Err(_) => std::thread::sleep(std::time::Duration::from_millis(100)),
            }
        }
    });
    Ok((name, socket))
}

fn read_words<const N: usize>(source: &mut dyn Read) -> io::Result<[u64; N]> {
    let mut words = [[0; 8]; N];
    source.read_exact(words.as_flattened_mut())?;
    Ok(words.map(u64::from_le_bytes))
}

fn read_from(connection: TcpStream) {
    let mut source = BufReader::new(connection);
    let Ok([GREETING, sender, receiver]) = read_words(&mut source) else {
        return;
    };
    if receiver != process() {
        return;
    }
    while let Ok([port, from, channel, note, len]) = read_words(&mut source) {
        let mut bytes = Vec::new();
        let whole = bytes.try_reserve_exact(len as usize).is_ok()
            && (&mut source)
                .take(len)
                .read_to_end(&mut bytes)
                .is_ok_and(|read| read as u64 == len);
        if !whole {
            break;
        }
        port::deliver(
            port,
            Message {
                from: from as usize,
                channel: Channel(channel),
                note,
                bytes,
            },
        );
    }
    // Only now, so that everything the process sent before it ended has been delivered.
    bury(sender);
}

fn write_to(peer: Address, parcels: mpsc::Receiver<Parcel>) {
    let mut connection = match TcpStream::connect(peer.socket) {
        Ok(connection) => connection,
        Err(error) => {
            warn(
                SYSTEM_ERROR,
                &format!(
                    "socketPollConnect: connect to {} returned {error}",
                    peer.socket
                ),
            );
            return bury(peer.process);
        }
    };
    let _ = connection.set_nodelay(true);
    let mut open = connection
        .write_all(&to_bytes(&[GREETING, process(), peer.process]))
        .is_ok();
    for (port, message, _unsent) in parcels {
        let Message {
            from,
            channel,
            note,
            bytes,
        } = message;
        let mut head = to_bytes(&[port, from as u64, channel.0, note, bytes.len() as u64]);
        let (early, rest) = bytes.split_at(bytes.len().min(4096));
        head.extend_from_slice(early);
        open = open
            && connection
                .write_all(&head)
                .and_then(|()| connection.write_all(rest))
                .is_ok();
    }
}

fn bury(process: u64) {
    lock(&DEAD).insert(process);
    lock(&LINKS).remove(&process);
    port::wake_all();
}

pub fn is_dead(address: &Address) -> bool {
    lock(&DEAD).contains(&address.process)
}

/// Never waits. `unsent` is dropped once the message can outlive this process, or is lost.
pub fn post(to: Address, message: Message, unsent: Option<Unsent>) {
    if to.is_local() {
        return port::deliver(to.port, message);
    }
    let mut links = lock(&LINKS);
    if is_dead(&to) {
        return;
    }
    let link = links.entry(to.process).or_insert_with(|| {
        let (link, parcels) = mpsc::channel();
        spawn("write", move || write_to(to, parcels));
        link
    });
    let _ = link.send((to.port, message, unsent));
}
