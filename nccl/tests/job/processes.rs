//! Ranks that are processes, placed by the variables that each launcher sets.

use std::io::Read;
use std::net::TcpListener;
use std::process::{Child, Stdio};
use std::time::Duration;

use nccl::job::{JobError, PeerState};
use rustix::process::{Pid, Signal, kill_process};

use crate::rank::{command, reports};
use crate::{assert_works, builder, eventually, free_port, joined, on_each, refused, start};

struct Rank(Child);

impl Rank {
    fn start(act: &str, variables: &str) -> Rank {
        let mut command = command(act, variables);
        Rank(
            command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }

    fn hold(rank: usize, world_size: usize, port: u16) -> Rank {
        Rank::start(
            "hold",
            &format!("RANK={rank} WORLD_SIZE={world_size} PORT={port}"),
        )
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    fn report(mut self) -> String {
        let mut output = Vec::new();
        self.0
            .stdout
            .take()
            .unwrap()
            .read_to_end(&mut output)
            .unwrap();
        reports(&output).concat()
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Starts two ranks, the last first, with `{r}` in `variables` standing for the rank.
fn pair(act: &str, variables: &str) -> [Rank; 2] {
    ["1", "0"].map(|rank| Rank::start(act, &variables.replace("{r}", rank)))
}

fn assert_joined(pair: [Rank; 2]) {
    assert_eq!(
        pair.map(Rank::report),
        ["1 of 2, local 1 of 2", "0 of 2, local 0 of 2"]
    );
}

fn plain(port: u16) -> String {
    format!("RANK={{r}} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port}")
}

#[test]
fn each_launchers_variables_are_enough() {
    let id = std::process::id();
    for variables in [
        plain(free_port()),
        format!(
            "OMPI_COMM_WORLD_RANK={{r}} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE={id}"
        ),
        format!(
            "SLURM_PROCID={{r}} SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID={id} SLURM_STEP_ID=0 SLURM_STEP_NODELIST=127.0.0.[1-2]"
        ),
        format!(
            "PMI_RANK={{r}} PMI_SIZE=2 MASTER_ADDR=localhost MASTER_PORT={}",
            free_port()
        ),
    ] {
        assert_joined(pair("gather", &variables));
    }
}

#[test]
fn a_store_on_master_port_is_worked_around_and_hears_nothing() {
    let store = TcpListener::bind("127.0.0.1:0").unwrap();
    let plain = plain(store.local_addr().unwrap().port());
    for launcher in [
        "",
        "TORCHELASTIC_RUN_ID=none",
        "TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT={r}",
    ] {
        assert_joined(pair("gather", &format!("{plain} {launcher}")));
    }
    store.set_nonblocking(true).unwrap();
    while let Ok((mut caller, _)) = store.accept() {
        assert_eq!(caller.read(&mut [0]).unwrap_or(0), 0);
    }
}

#[test]
fn two_jobs_on_one_port_stay_apart() {
    let plain = plain(free_port());
    let rank = |rank: &str, job: &str| {
        Rank::start("gather", &format!("{} {job}", plain.replace("{r}", rank)))
    };
    let jobs = ["SLURM_JOB_ID=1", "SLURM_JOB_ID=2"];
    let srun = |r| format!("SLURM_PROCID={r} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_ID=0");
    let hosts = jobs.map(|job| rank("0", &format!("{} {job}", srun(0))));
    for (host, job) in hosts.into_iter().zip(jobs).rev() {
        assert_joined([rank("1", &format!("{} {job}", srun(1))), host]);
    }
}

#[test]
fn the_token_comes_from_the_environment() {
    let plain = plain(free_port());
    let rank = |rank, token| {
        Rank::start(
            "gather",
            &format!("{} NCCL_RS_TOKEN={token}", plain.replace("{r}", rank)),
        )
    };
    let host = rank("0", "a");
    let report = rank("1", "b").report();
    assert!(report.contains("the token differs"), "{report}");
    assert_joined([rank("1", "a"), host]);
}

#[test]
fn a_hundred_joins_leak_no_thread_or_descriptor() {
    assert_joined(pair("cycle", &plain(free_port())));
}

#[test]
fn a_killed_rank_is_named_by_every_survivor() {
    for victim in [0, 2] {
        let port = free_port();
        let child = Rank::hold(victim, 3, port);
        let survivors = (0..3).filter(|&rank| rank != victim);
        let jobs = joined(survivors.map(|rank| start(builder(rank, 3, port))));
        child.signal(Signal::KILL);
        for error in on_each(&jobs, |job| job.barrier(None).unwrap_err()) {
            assert!(
                matches!(error, JobError::Dead { rank, .. } if rank == victim),
                "{error}"
            );
            assert!(
                error.to_string().contains(&format!("pid {}", child.0.id())),
                "{error}"
            );
        }
        assert_eq!(jobs[0].peer(victim), PeerState::Dead);
        jobs[1].fail(9, "the survivors still hear each other");
        eventually(|| {
            matches!(
                jobs[0].peer(jobs[1].rank()),
                PeerState::Failed { code: 9, .. }
            )
        });
        assert_eq!(jobs[0].fault().unwrap().ranks(), [victim]);
    }
}

/// Returns once the process has had a connection for a while, so that rank 0 has seated it.
fn await_connection(rank: &Rank) {
    let mut steady = 0;
    let mut sockets = Vec::new();
    eventually(|| {
        let fds = std::fs::read_dir(format!("/proc/{}/fd", rank.0.id())).unwrap();
        let targets = fds.filter_map(|fd| std::fs::read_link(fd.ok()?.path()).ok());
        let now: Vec<_> = targets
            .filter(|t| t.to_string_lossy().starts_with("socket:"))
            .collect();
        steady = if now.len() == 2 && now == sockets {
            steady + 1
        } else {
            0
        };
        sockets = now;
        steady == 200
    });
}

#[test]
fn a_rank_killed_while_the_job_forms_is_named_without_waiting() {
    let port = free_port();
    let ranks = [0, 1].map(|rank| start(builder(rank, 4, port)));
    let victim = Rank::hold(2, 4, port);
    await_connection(&victim);
    drop(victim);
    for error in refused(ranks) {
        assert!(matches!(error, JobError::Dead { rank: 2, .. }), "{error}");
    }
}

#[test]
fn a_rank_stopped_while_the_job_forms_is_named_alone() {
    let port = free_port();
    let host = start(builder(0, 4, port));
    let victim = Rank::hold(2, 4, port);
    await_connection(&victim);
    victim.signal(Signal::STOP);
    let patient = start(builder(3, 4, port));
    let last = start(builder(1, 4, port).timeout(Duration::from_secs(4)));
    for error in refused([host, patient, last]) {
        assert_eq!(
            (error.is_timeout(), error.ranks()),
            (true, &[2][..]),
            "{error}"
        );
    }
}

#[test]
fn a_stopped_rank_falls_silent_and_cannot_hold_up_closing() {
    let port = free_port();
    let child = Rank::hold(1, 2, port);
    let job = builder(0, 2, port).join().unwrap();
    let silence = || match job.peer(1) {
        PeerState::Alive { silent } => silent,
        state => panic!("{state:?}"),
    };
    child.signal(Signal::STOP);
    eventually(|| silence() > Duration::from_secs(1));
    child.signal(Signal::CONT);
    eventually(|| silence() < Duration::from_millis(500));

    child.signal(Signal::STOP);
    let error = job.all_gather(&vec![0; 8 << 20], Some(Duration::from_millis(50)));
    assert_eq!(error.unwrap_err().ranks(), [1]);
    job.close();
    assert_works(&joined((0..2).map(|rank| start(builder(rank, 2, port)))));
}
