//! What a rank does for itself, under any launcher.

use std::net::IpAddr;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Context;
use nccl::job::{Job, Placement};

use super::signals::{Signals, exit_now};
use super::{LaunchArgs, say, was_launched};
use crate::exit::{self, Exit};

/// How long the main thread has to notice a peer's fault and report it with more detail.
const PATIENCE: Duration = Duration::from_secs(2);
const INTERVAL: Duration = Duration::from_millis(100);

/// With `--share-gpu`, makes NCCL take this rank for a node of its own, since it refuses two ranks of
/// one node on one GPU. Call it before NCCL is loaded.
///
/// # Safety
///
/// It sets environment variables, so no other thread may exist yet.
pub unsafe fn prepare_rank(args: &LaunchArgs) -> anyhow::Result<()> {
    if !args.share_gpu {
        return Ok(());
    }
    let Some(place) = Placement::from_env()? else {
        return Ok(());
    };
    let get = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let system = rustix::system::uname();
    let host = get("NCCL_HOSTID").unwrap_or(system.nodename().to_string_lossy().into_owned());
    let mut variables = vec![("NCCL_HOSTID", format!("{host}-rank{}", place.rank))];
    let is_loopback =
        |a: String| a == "localhost" || a.parse().is_ok_and(|a: IpAddr| a.is_loopback());
    let on_one_host = match place.local_size {
        Some(size) => size == place.world_size,
        None => get("MASTER_ADDR").is_some_and(is_loopback),
    };
    if on_one_host && get("NCCL_SOCKET_IFNAME").is_none() {
        variables.push(("NCCL_SOCKET_IFNAME", "lo".to_owned()));
    }
    for (name, value) in variables {
        // SAFETY: the caller promises that no other thread can be reading the environment.
        unsafe { std::env::set_var(name, value) };
    }
    Ok(())
}

/// Keeps [`watch`] going until it is dropped.
#[derive(Debug)]
#[must_use = "the watch ends when this is dropped"]
pub struct Watch(Option<(Sender<()>, JoinHandle<()>)>);

/// Ends this process with a message, whatever its main thread is stuck in: at once on Ctrl-C, SIGTERM
/// or SIGHUP, of which it tells the other ranks, and two seconds after any rank has died or failed.
pub fn watch(job: &Job) -> anyhow::Result<Watch> {
    let (job, signals) = (job.clone(), Signals::catch());
    let (stop, stopped) = mpsc::channel();
    let keep_watch = move || {
        let mut fault_seen = None;
        loop {
            let is_over = stopped.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout);
            if let Some(signal) = signals.caught() {
                let reason = format!("interrupted by {signal}");
                job.fail(Exit::Failed as u8, &reason);
                if !was_launched() {
                    say(format!("rank {}: {reason}", job.rank()));
                }
                signal.end_process();
            }
            if is_over {
                return;
            }
            if let Some(fault) = job.fault()
                && fault_seen.get_or_insert_with(Instant::now).elapsed() >= PATIENCE
            {
                let exit = exit::status(&fault.clone().into());
                job.fail(exit as u8, &fault.to_string());
                say(fault);
                exit_now(exit as i32);
            }
        }
    };
    let thread = std::thread::Builder::new().name("watch".to_owned());
    let thread = thread.spawn(keep_watch).context("cannot start a thread")?;
    Ok(Watch(Some((stop, thread))))
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
