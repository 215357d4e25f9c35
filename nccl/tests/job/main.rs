//! Joining and talking, between threads and between processes.

mod collectives;
mod joining;
mod mpirun;
mod namespaces;
mod processes;
mod rank;
mod slurm;
mod strays;

use std::net::TcpListener;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nccl::job::{Job, JobBuilder, JobError};

/// A deadline that no passing test reaches.
const LONG: Duration = Duration::from_secs(120);

type Joining = JoinHandle<Result<Job, JobError>>;

fn free_port() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap().port()
}

fn builder(rank: usize, world_size: usize, port: u16) -> JobBuilder {
    let builder = Job::builder().rank_of(rank, world_size);
    builder.address("127.0.0.1", port).timeout(LONG)
}

fn start(builder: JobBuilder) -> Joining {
    thread::spawn(|| builder.join())
}

fn joined(ranks: impl IntoIterator<Item = Joining>) -> Vec<Job> {
    let ranks = Vec::from_iter(ranks).into_iter();
    ranks.map(|rank| rank.join().unwrap().unwrap()).collect()
}

fn refused(ranks: impl IntoIterator<Item = Joining>) -> Vec<JobError> {
    let ranks = Vec::from_iter(ranks).into_iter();
    ranks
        .map(|rank| rank.join().unwrap().unwrap_err())
        .collect()
}

fn over_tcp(world_size: usize) -> Vec<Job> {
    let port = free_port();
    joined((0..world_size).map(|rank| start(builder(rank, world_size, port))))
}

/// Runs `work` on every rank at once.
fn on_each<T: Send>(jobs: &[Job], work: impl Fn(&Job) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(jobs.iter().map(|job| scope.spawn(|| work(job))));
        threads.into_iter().map(|t| t.join().unwrap()).collect()
    })
}

fn assert_works(jobs: &[Job]) {
    let expected: Vec<_> = (0..jobs.len()).map(|rank| vec![rank as u8; rank]).collect();
    for gathered in on_each(jobs, |job| {
        job.all_gather(&expected[job.rank()], Some(LONG))
    }) {
        assert_eq!(gathered.unwrap(), expected);
    }
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < LONG, "it never came true");
        thread::sleep(Duration::from_millis(10));
    }
}
