//! Unique ids. An id is the address of a root, which collects every rank's address and hands the
//! table back to all of them.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::sync::Mutex;

use super::net::{self, Address, Message};
use super::port::{Channel, Port, Waiter};
use super::{INTERNAL_ERROR, REMOTE_ERROR, invalid, warn};
use crate::ffi::{Code, lock};

const MAGIC: u64 = u64::from_le_bytes(*b"standin!");

#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId([u8; 128]);

#[derive(Default)]
struct Root {
    size: Option<u64>,
    arrived: BTreeMap<usize, Address>,
    /// NCCL's root gives up after ranks that disagree, and leaves all of them waiting.
    failed: bool,
}

static ROOTS: Mutex<BTreeMap<u64, Root>> = Mutex::new(BTreeMap::new());

pub fn hash(text: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(text.as_bytes());
    hasher.finish()
}

impl UniqueId {
    pub fn new() -> Result<Self, Code> {
        let (_, address) = net::new_address()?;
        lock(&ROOTS).insert(address.port, Root::default());
        let bytes = net::to_bytes(&[&[MAGIC], &address.words()[..]].concat());
        let mut id = [0; 128];
        id[..bytes.len()].copy_from_slice(&bytes);
        Ok(Self(id))
    }

    pub fn root(&self) -> Result<Address, Code> {
        let words = net::to_words(&self.0);
        let root = Address::from_words(&words[1..]).filter(|_| words[0] == MAGIC);
        root.ok_or_else(|| {
            invalid("the unique id did not come from the stand-in's ncclGetUniqueId")
        })
    }
}

/// The root's side of [`join`].
pub fn check_in(root: u64, message: &Message) {
    let Some(address) = Address::from_words(&net::to_words(&message.bytes)) else {
        return;
    };
    let answer = |to, bytes| {
        net::post(
            to,
            Message {
                from: 0,
                channel: Channel::TABLE,
                note: 0,
                bytes,
            },
            None,
        )
    };
    let (rank, size) = (message.from, message.note);
    let mut roots = lock(&ROOTS);
    let Some(state) = roots.get_mut(&root) else {
        return answer(address, Vec::new());
    };
    let expected = *state.size.get_or_insert(size);
    if expected != size {
        warn(
            INTERNAL_ERROR,
            &format!("Bootstrap Root : mismatch in rank count from procs {expected} : {size}"),
        );
        state.failed = true;
    } else if state.arrived.insert(rank, address).is_some() {
        warn(
            INTERNAL_ERROR,
            &format!("Bootstrap Root : rank {rank} of {size} ranks has already checked in"),
        );
        state.failed = true;
    }
    if !state.failed && state.arrived.len() as u64 == size {
        let table: Vec<u64> = state.arrived.values().flat_map(Address::words).collect();
        // This process's own ranks come last, so that it cannot finish and exit before the rest are sent.
        let (own, others): (Vec<Address>, Vec<Address>) =
            state.arrived.values().partition(|to| to.is_local());
        others
            .into_iter()
            .chain(own)
            .for_each(|to| answer(to, net::to_bytes(&table)));
        roots.remove(&root);
    }
}

/// Waits until all `size` ranks have come to the root, and returns their addresses.
pub fn join(port: &Port, root: Address, rank: usize, size: usize) -> Result<Vec<Address>, Code> {
    let bytes = net::to_bytes(&port.address.words());
    net::post(
        root,
        Message {
            from: rank,
            channel: Channel::JOIN,
            note: size as u64,
            bytes,
        },
        None,
    );
    let table = net::to_words(
        &port
            .take_at(0, root, Channel::TABLE, Waiter::Setup(0))?
            .bytes,
    );
    if table.is_empty() {
        return Err(warn(REMOTE_ERROR, "the unique id has been used already"));
    }
    Ok(table
        .chunks(Address::WORDS)
        .filter_map(Address::from_words)
        .collect())
}
