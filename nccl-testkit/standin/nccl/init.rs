//! Making communicators: from a unique id, or from a parent by split, shrink or grow.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::bootstrap::{self, UniqueId};
use super::comm::{COMMS, Comm};
use super::config::{self, Config, RawConfig};
use super::group::{self, Role};
use super::net::{self, Address};
use super::port::{Channel, Waiter};
use super::{
    GROW_AND_PUT, INVALID_USAGE, REMOTE_ERROR, fault, from_cuda, invalid, launch, log, since,
    teardown, warn,
};
use crate::cuda::{self, context::Context};
use crate::ffi::{Code, In, Out, Status, lock};
use crate::settings::{settings, var};

const NO_COLOR: i32 = -1;
const SHRINK_ABORT: i32 = 1;
/// The first release with `NCCL_MULTI_RANK_GPU_ENABLE`.
const SHARED_GPU: i32 = 23003;

fn choose_network(comm: &Comm) -> Status {
    let interface = format!(
        "{}:{}<0>",
        comm.port.interface,
        comm.port.address.socket.ip()
    );
    let network = comm.config.network();
    if network == Some("IB") {
        log::info(&format!(
            "NET/IB : Using [0]standin0:1/RoCE [RO]; OOB {interface}"
        ));
    } else if !settings().rdma {
        log::info("NET/IB : No device found.");
    }
    let network =
        network.ok_or_else(|| warn(INVALID_USAGE, "Failed to initialize any NET plugin"))?;
    if network == "Socket" {
        log::info(&format!("NET/Socket : Using [0]{interface}"));
    }
    log::info(&format!("Using network {network}"));
    Ok(())
}

/// The last step of every way to make a communicator: the ranks meet and compare notes.
fn establish(comm: &Comm, function: &str, rank: usize, peers: Vec<Address>) -> Status {
    let port = &comm.port;
    port.members.get_or_init(|| (rank, peers));
    let host = bootstrap::hash(&var("NCCL_HOSTID").unwrap_or_else(|| log::hostname().to_owned()));
    let (device, version) = (comm.context.device, settings().version);
    let own = [
        host,
        cuda::bus(device).into(),
        version as u64,
        *lock(&config::KEY),
    ];
    let all = port.exchange(&port.everyone(), Channel::HELLO, &own, Waiter::Setup(0))?;
    let may_share = version >= SHARED_GPU
        && var("NCCL_MULTI_RANK_GPU_ENABLE").is_some_and(|value| value != "0");
    for (peer, theirs) in all.iter().enumerate() {
        if theirs[2] != own[2] {
            let text = format!(
                "rank {peer} version {} rank {rank} version {version}",
                theirs[2]
            );
            return Err(warn(
                INVALID_USAGE,
                &format!("Mismatched NCCL version detected : {text}"),
            ));
        }
        if theirs[3] != own[3] {
            return Err(warn(
                REMOTE_ERROR,
                &format!("rank {peer} has a different encryption key"),
            ));
        }
        if !may_share
            && let Some(twin) = all[..peer]
                .iter()
                .position(|other| other[..2] == theirs[..2])
        {
            let text = format!(
                "rank {twin} and rank {peer} both on CUDA device {:x}000",
                theirs[1]
            );
            return Err(warn(
                INVALID_USAGE,
                &format!("Duplicate GPU detected : {text}"),
            ));
        }
    }
    let hosts: BTreeSet<_> = all.iter().map(|words| words[0]).collect();
    comm.update(|state| {
        state.initialized = true;
        state.apart = hosts.len() == all.len();
        state.devices = all.iter().map(|words| words[1] - 1).collect();
    });
    if var("NCCL_RUNTIME_CONNECT").as_deref() == Some("0") {
        launch::connect_rings(comm);
    }
    log::info(&format!(
        "{function} comm {:#x} rank {rank} nranks {} cudaDev {device} nvmlDev {device} busId {:x}000 - Init COMPLETE",
        comm.handle,
        all.len(),
        own[1]
    ));
    Ok(())
}

/// Publishes the handle at once, as NCCL does, and leaves the waiting to the group.
fn start(
    out: Out<usize>,
    context: &Arc<Context>,
    config: Config,
    function: &'static str,
    (rank, size): (i32, i32),
    root: impl FnOnce() -> Result<Address, Code> + Send + 'static,
) -> Status {
    out.reply(0)?;
    if !(0..size).contains(&rank) {
        return Err(invalid(&format!("Invalid rank requested : {rank}/{size}")));
    }
    let (rank, size) = (rank as usize, size as usize);
    log::show_version(rank);
    let comm = Comm::create(context, config)?;
    out.reply(comm.handle)?;
    group::add_job(&comm.clone(), Role::Creates, move || {
        fault::at_call(&comm, "init", rank, 0)?;
        choose_network(&comm)?;
        let peers = bootstrap::join(&comm.port, root()?, rank, size)?;
        establish(&comm, function, rank, peers)
    });
    Ok(())
}

fn init_rank(
    out: Out<usize>,
    function: &'static str,
    place: (i32, i32),
    id: UniqueId,
    config: In<RawConfig>,
) -> Status {
    group::within(|| {
        let context = Context::current_or_first().map_err(from_cuda)?;
        let root = id.root()?;
        start(
            out,
            &context,
            Config::parse(config)?,
            function,
            place,
            move || Ok(root),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(out: Out<UniqueId>) -> Status {
    out.reply(UniqueId::new()?)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(out: Out<usize>, size: i32, id: UniqueId, rank: i32) -> Status {
    init_rank(out, "ncclCommInitRank", (rank, size), id, In::NULL)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    out: Out<usize>,
    size: i32,
    id: UniqueId,
    rank: i32,
    config: In<RawConfig>,
) -> Status {
    init_rank(out, "ncclCommInitRankConfig", (rank, size), id, config)
}

/// The first id serves every rank.
#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankScalable(
    out: Out<usize>,
    size: i32,
    rank: i32,
    count: i32,
    ids: In<UniqueId>,
    config: In<RawConfig>,
) -> Status {
    if ids.is_null() || !(1..=size).contains(&count) {
        return Err(invalid(&format!(
            "improper usage of ncclCommInitRank: nId = {count}, nranks={size}"
        )));
    }
    let ids = ids.array(count as usize);
    ids.iter().try_for_each(|id| id.root().map(drop))?;
    init_rank(
        out,
        "ncclCommInitRankScalable",
        (rank, size),
        ids[0],
        config,
    )
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitAll(out: Out<usize>, size: i32, devices: In<i32>) -> Status {
    if size < 0 || out.is_null() {
        return Err(invalid(&format!("Invalid device count requested : {size}")));
    }
    let devices = if devices.is_null() {
        (0..size).collect()
    } else {
        devices.array(size as usize)
    };
    let context =
        |device| Context::primary(device).map_err(|_| invalid(&format!("Invalid device {device}")));
    let contexts: Vec<_> = devices.into_iter().map(context).collect::<Result<_, _>>()?;
    let root = UniqueId::new()?.root()?;
    group::within(|| {
        contexts.iter().enumerate().try_for_each(|(rank, context)| {
            let config = Config::parse(In::NULL)?;
            start(
                out.at(rank),
                context,
                config,
                "ncclCommInitAll",
                (rank as i32, size),
                move || Ok(root),
            )
        })
    })
}

fn child_config(parent: &Comm, config: In<RawConfig>) -> Result<Config, Code> {
    if config.is_null() {
        Ok(parent.config.clone())
    } else {
        Config::parse(config)
    }
}

/// Who takes part in making children, and where this rank wants to be.
struct Division {
    function: &'static str,
    ranks: Vec<usize>,
    channel: Channel,
    color: i32,
    key: i32,
}

impl Division {
    fn run(&self, parent: &Comm, child: &Comm, waiter: Waiter) -> Status {
        fault::at_call(parent, &self.function["ncclComm".len()..], parent.rank(), 0)?;
        let own = [
            &[self.color as u64, self.key as u64],
            &child.port.address.words()[..],
        ]
        .concat();
        let mut all = parent
            .port
            .exchange(&self.ranks, self.channel, &own, waiter)?;
        if self.color == NO_COLOR {
            return Ok(());
        }
        all.retain(|words| words[0] == own[0]);
        all.sort_by_key(|words| words[1] as i32);
        let peers: Vec<_> = all
            .iter()
            .filter_map(|words| Address::from_words(&words[2..]))
            .collect();
        let rank = peers
            .iter()
            .take_while(|&&peer| peer != child.port.address)
            .count();
        choose_network(child)?;
        establish(child, self.function, rank, peers)
    }

    /// The new handle appears only when the work is over.
    fn start(self, parent: &Arc<Comm>, out: Out<usize>, config: In<RawConfig>) -> Status {
        parent.ready()?;
        out.reply(0)?;
        let (config, parent) = (child_config(parent, config)?, parent.clone());
        let waiter = Waiter::Setup(parent.port.interruptions());
        group::add_job(&parent.clone(), Role::Uses, move || {
            let child = Comm::create(&parent.context, config)?;
            parent.update(|state| state.child = Arc::downgrade(&child.port));
            let status = self.run(&parent, &child, waiter);
            parent.update(|state| state.child = Default::default());
            if status.is_ok() && self.color != NO_COLOR {
                return out.reply(child.handle);
            }
            COMMS.remove(child.handle);
            child.port.close();
            status
        });
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommSplit(
    comm: usize,
    color: i32,
    key: i32,
    out: Out<usize>,
    config: In<RawConfig>,
) -> Status {
    let function = "ncclCommSplit";
    let parent = Comm::enter(comm, function)?;
    let division = Division {
        function,
        ranks: parent.port.everyone(),
        channel: Channel::SPLIT,
        color,
        key,
    };
    group::within(|| division.start(&parent, out, config))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommShrink(
    comm: usize,
    excluded: In<i32>,
    count: i32,
    out: Out<usize>,
    config: In<RawConfig>,
    flags: i32,
) -> Status {
    let function = "ncclCommShrink";
    let parent = Comm::enter(comm, function)?;
    group::within(|| {
        if flags & SHRINK_ABORT != 0 {
            parent.interrupt();
            teardown::settle(&parent);
        }
        let excluded = excluded.array(count.max(0) as usize);
        if excluded.is_empty() || excluded.contains(&(parent.rank() as i32)) {
            return Err(invalid(
                "ncclCommShrink : the list of ranks to exclude is empty or holds the caller",
            ));
        }
        let mut ranks = parent.port.everyone();
        ranks.retain(|&rank| !excluded.contains(&(rank as i32)));
        Division {
            function,
            channel: Channel::shrink(&ranks),
            ranks,
            color: 0,
            key: 0,
        }
        .start(&parent, out, config)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetUniqueId(comm: usize, out: Out<UniqueId>) -> Status {
    since(GROW_AND_PUT, "ncclCommGetUniqueId")?;
    let comm = Comm::enter_ready(comm, "ncclCommGetUniqueId")?;
    let id = UniqueId::new()?;
    out.reply(id)?;
    let root = net::to_bytes(&id.root()?.words());
    (0..comm.size()).for_each(|peer| comm.port.post(peer, Channel::GROW, 0, root.clone()));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGrow(
    comm: usize,
    size: i32,
    id: In<UniqueId>,
    rank: i32,
    out: Out<usize>,
    config: In<RawConfig>,
) -> Status {
    let function = "ncclCommGrow";
    since(GROW_AND_PUT, function)?;
    if comm == 0 {
        let id = id
            .get()
            .ok_or_else(|| invalid("ncclCommGrow: new ranks must pass non-NULL uniqueId"))?;
        return init_rank(out, function, (rank, size), id, config);
    }
    let parent = Comm::enter_ready(comm, function)?;
    if rank != -1 || size <= parent.size() as i32 {
        return Err(invalid(
            "ncclCommGrow: existing ranks must pass rank=-1 and a larger total",
        ));
    }
    let (port, waiter) = (
        parent.port.clone(),
        Waiter::Host(parent.port.interruptions()),
    );
    let root = move || {
        let words = net::to_words(&port.take_from_any(Channel::GROW, waiter)?.bytes);
        Address::from_words(&words).ok_or(REMOTE_ERROR)
    };
    let place = (parent.rank() as i32, size);
    group::within(|| {
        start(
            out,
            &parent.context,
            child_config(&parent, config)?,
            function,
            place,
            root,
        )
    })
}
