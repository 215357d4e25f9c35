//! The life of one process: joining the job, and ending it together when anything fails.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::Result;
use nccl::job::{Job, JobError, PeerState};
use nccl_fabric::render_findings;
use nccl_fabric::results::ranks_alone;
use nccl_sys::Library;

use super::diagnosis::Observer;
use super::session::Session;
use super::{alone, connect, deadline};
use crate::exit::{self, Exit};
use crate::launch;
use crate::plan::Options;
use crate::render::Output;

/// Lets several ranks of one process share a GPU (NCCL 2.30.3 and later). All their kernels must
/// be able to run at once.
const SHARING: [(&str, &str); 3] = [
    ("NCCL_MULTI_RANK_GPU_ENABLE", "1"),
    ("NCCL_MAX_CTAS", "8"),
    ("CUDA_DEVICE_MAX_CONNECTIONS", "32"),
];

/// News from a running process takes less than this.
const LATE: Duration = Duration::from_millis(1500);

/// Runs this process's part of a job of `processes`.
///
/// # Safety
/// It sets environment variables, so no other thread may exist yet.
pub unsafe fn run(options: &Options, processes: usize) -> Result<Exit> {
    let stdout = Output::reserve_stdout(options)?;
    let launch_args = &options.flags.launch;
    let is_unasked = processes == 1 && launch_args.ranks().is_none();
    if let Some(evidence) = alone::evidence(|name| std::env::var(name).ok()).filter(|_| is_unasked)
    {
        return Output::refuse(options, &stdout, ranks_alone(evidence));
    }

    // SAFETY: the caller's promise.
    unsafe { launch::prepare_rank(launch_args) }?;
    if launch_args.share_gpu && options.ranks_per_process() > 1 {
        for (name, value) in SHARING
            .into_iter()
            .filter(|(name, _)| std::env::var_os(name).is_none())
        {
            // SAFETY: the caller's promise.
            unsafe { std::env::set_var(name, value) };
        }
    }
    // SAFETY: the caller's promise. This starts the first thread.
    let mut observer =
        (processes * options.ranks_per_process() > 1).then(|| unsafe { Observer::start() });

    let library = load(options)?;
    let job = join(options, library)?;
    let _watch = launch::watch(&job)?;
    let fail = |error: &anyhow::Error| fail(&job, error);
    let session = Session {
        options,
        job: &job,
        library,
        observer: observer.as_mut(),
        fail: &fail,
    };
    let error = match deadline::minding_silence(&job, &options.flags, || session.run(stdout)) {
        Ok(exit) => return Ok(exit),
        Err(error) => error,
    };

    // What another rank did first is the cause; this rank's own error is its echo.
    fail(&error);
    let cause = job
        .fault()
        .filter(|fault| !fault.ranks().contains(&job.rank()) || is_echo(&error));
    let error = cause.map_or(error, Into::into);
    let exit = exit::report(&error);
    if options.alias.is_some() && options.prints_text() {
        announce_failure(&job, exit, &error);
    }
    // A rank that has stopped, or a rehearsal, says nothing about the fabric.
    let all_answer = (0..processes)
        .all(|rank| !matches!(job.peer(rank), PeerState::Alive { silent } if silent > LATE));
    let is_about_fabric = matches!(exit, Exit::Nccl | Exit::Deadline)
        && all_answer
        && !launch_args.share_gpu
        && !library.is_stand_in();
    let is_witness = job.rank() == 0 || (exit == Exit::Nccl && !is_echo(&error));
    if let Some(observer) = &observer {
        // This also lets the user's own log lines out before the process ends.
        let findings = observer.suspects(job.rank() == 0);
        if is_about_fabric && is_witness && !findings.is_empty() {
            let _ =
                std::io::stderr().write_all(format!("\n{}", render_findings(&findings)).as_bytes());
        }
    }
    Ok(exit)
}

/// Tells the other processes of `error`. A lost peer's own report, with its status, goes first.
fn fail(job: &Job, error: &anyhow::Error) {
    let start = Instant::now();
    while matches!(error.downcast_ref(), Some(nccl::Error::PeerLost { .. }))
        && job.fault().is_none()
        && start.elapsed() < LATE
    {
        std::thread::sleep(Duration::from_millis(10));
    }
    job.fail(exit::status(error) as u8, &format!("{error:#}"));
}

fn is_echo(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(nccl::Error::PeerLost { .. } | nccl::Error::Aborted { .. })
    ) || matches!(error.downcast_ref(), Some(JobError::Failed { .. }))
}

/// Loads NCCL and starts the driver, side by side: each takes a noticeable time.
fn load(options: &Options) -> Result<&'static Library> {
    std::thread::scope(|scope| {
        let driver = scope.spawn(nccl::device_count);
        let library = options
            .flags
            .nccl_lib
            .as_ref()
            .map_or_else(nccl::library, nccl::load_library)?;
        connect::joined(driver)?;
        Ok(library)
    })
}

/// Ranks that would run different rows would hang, so they must agree before they start.
fn join(options: &Options, library: &Library) -> Result<Job> {
    let flags = &options.flags;
    let mut traffic = DefaultHasher::new();
    format!("{:?}", options.traffic).hash(&mut traffic);
    let mut builder = Job::builder()
        .agree_on("NCCL version", library.version())
        .agree_on("nccl-bench version", env!("CARGO_PKG_VERSION"))
        .agree_on(
            "command",
            options
                .alias
                .as_ref()
                .map_or(options.collective.name().into(), |_| {
                    format!("{}_perf", options.collective.tests_name())
                }),
        )
        .agree_on("--datatype", format!("{:?}", flags.datatype))
        .agree_on("--op", format!("{:?}", flags.op))
        .agree_on("--root", format!("{:?}", flags.root))
        .agree_on("--no-memory-limit", flags.no_memory_limit)
        .agree_on("NCCL_TESTS_SPLIT", format!("{:?}", options.variables.split))
        .agree_on(
            "NCCL_TESTS_ALLTOALLV traffic",
            format!("digest {:x}", traffic.finish()),
        );
    for (name, value) in options.settings() {
        builder = builder.agree_on(format!("--{name}"), value);
    }
    // In nccl-tests, -T does not cover the start.
    if let Some(limit) = deadline::for_join(flags).filter(|_| options.alias.is_none()) {
        builder = builder.timeout(limit);
    }
    Ok(builder.join()?)
}

/// The lines by which programs that read nccl-tests' output recognise a failure.
fn announce_failure(job: &Job, exit: Exit, error: &anyhow::Error) {
    let kind = match exit {
        Exit::Cuda => "CUDA failure",
        Exit::Nccl => "NCCL failure",
        Exit::Deadline => "timeout",
        _ => return,
    };
    let member = &job.members()[job.rank()];
    let (host, pid, error) = (
        &member.host,
        member.pid,
        format!("{error:#}").replace('\n', " "),
    );
    let text = format!(
        "{host}: Test {kind} nccl-bench '{error}'\n .. {host} pid {pid}: Test failure nccl-bench\n"
    );
    let _ = std::io::stdout().write_all(text.as_bytes());
}
