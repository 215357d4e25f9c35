//! This test program as a rank. `ACT` says what it does, and it reports in lines that start `rank:`.

use std::process::Command;
use std::time::Duration;

use nccl::job::{Job, JobBuilder};

use crate::{LONG, eventually};

/// The arguments that make this program a rank.
pub const ARGS: [&str; 3] = [
    "--exact",
    "rank::a_process_with_no_launcher_is_a_job_of_one",
    "--nocapture",
];

/// A rank with only `variables`, given as `NAME=value` with spaces between.
pub fn command(act: &str, variables: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let emulator =
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"QEMU_"));
    command
        .args(ARGS)
        .env_clear()
        .envs(emulator)
        .env("ACT", act);
    command.envs(
        variables
            .split_whitespace()
            .filter_map(|pair| pair.split_once('=')),
    );
    command
}

/// The reports in a rank's output, sorted.
pub fn reports(output: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(output);
    let reports = text
        .lines()
        .filter_map(|line| Some(line.split_once("rank: ")?.1.to_owned()));
    let mut reports: Vec<_> = reports.collect();
    reports.sort();
    reports
}

#[test]
fn a_process_with_no_launcher_is_a_job_of_one() {
    let Ok(act) = std::env::var("ACT") else {
        let output = command("gather", "").output().unwrap();
        return assert_eq!(reports(&output.stdout), ["0 of 1, local 0 of 1"]);
    };
    let builder = Job::builder().timeout(LONG);
    match act.as_str() {
        "gather" => println!("rank: {}", gather(builder)),
        "hurry" => println!("rank: {}", gather(builder.timeout(Duration::from_secs(5)))),
        "absent" => std::thread::sleep(Duration::from_secs(8)),
        "mpi" => with_mpi(|| println!("rank: {}", gather(builder))),
        "cycle" => cycle(&builder),
        "hold" => hold(builder),
        _ => panic!("unknown act {act}"),
    }
}

fn gather(builder: JobBuilder) -> String {
    let job = match builder.join() {
        Ok(job) => job,
        Err(error) => return error.to_string(),
    };
    let pids = job.all_gather(&std::process::id().to_le_bytes(), Some(LONG));
    let members = job.members().iter().map(|member| member.pid.to_le_bytes());
    assert_eq!(pids.unwrap(), Vec::from_iter(members));
    let (rank, local_rank) = (job.rank(), job.local_rank());
    format!(
        "{rank} of {}, local {local_rank} of {}",
        job.world_size(),
        job.local_size()
    )
}

fn with_mpi(work: impl FnOnce()) {
    use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
    // SAFETY: this is Open MPI's library, the types are those in mpi.h, and it stays loaded.
    unsafe {
        let mpi = Library::open(Some("libmpi.so.40"), RTLD_LAZY | RTLD_GLOBAL).unwrap();
        let init = mpi.get::<unsafe extern "C" fn(usize, usize) -> i32>("MPI_Init");
        let finalize = mpi.get::<unsafe extern "C" fn() -> i32>("MPI_Finalize");
        assert_eq!(init.unwrap()(0, 0), 0);
        work();
        assert_eq!(finalize.unwrap()(), 0);
        std::mem::forget(mpi);
    }
}

fn cycle(builder: &JobBuilder) {
    let held = || {
        ["fd", "task"].map(|kind| {
            std::fs::read_dir(format!("/proc/self/{kind}"))
                .unwrap()
                .count()
        })
    };
    let first = gather(builder.clone());
    let before = held();
    for _ in 0..100 {
        assert_eq!(gather(builder.clone()), first);
    }
    eventually(|| {
        held()
            .iter()
            .zip(before)
            .all(|(now, before)| *now <= before)
    });
    println!("rank: {first}");
}

/// Joins at `PORT` and stays until its input ends.
fn hold(builder: JobBuilder) {
    let port = std::env::var("PORT").unwrap().parse().unwrap();
    let _job = builder.address("127.0.0.1", port).join().unwrap();
    std::io::stdin().read_line(&mut String::new()).unwrap();
}
