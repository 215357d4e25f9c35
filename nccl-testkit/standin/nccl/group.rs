//! The thread's group. Every call that involves peers joins it, and runs when the outermost one ends.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::comm::{Comm, Entered};
use super::config::Header;
use super::launch::{self, Task};
use super::{IN_PROGRESS, INVALID_USAGE, invalid, log, warn};
use crate::ffi::{Code, In, Out, Status, spawn};

/// How a job relates to its communicator's handle.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Another thread may abort the handle meanwhile.
    Creates,
    Uses,
    /// Always blocks.
    Frees,
}

/// Host-side work. The jobs of a group run side by side.
struct Job {
    comm: Arc<Comm>,
    role: Role,
    run: Box<dyn FnOnce() -> Status + Send>,
}

#[derive(Default)]
struct Group {
    depth: usize,
    error: Option<Code>,
    jobs: Vec<Job>,
    tasks: Vec<Task>,
}

thread_local! {
    // Never dropped, so that another thread-local's destructor can still free a communicator.
    static GROUP: RefCell<ManuallyDrop<Group>> = RefCell::default();
}

pub fn is_open() -> bool {
    GROUP.with_borrow(|group| group.depth > 0)
}

pub fn add_job(comm: &Arc<Comm>, role: Role, run: impl FnOnce() -> Status + Send + 'static) {
    let job = Job {
        comm: comm.clone(),
        role,
        run: Box::new(run),
    };
    GROUP.with_borrow_mut(|group| group.jobs.push(job));
}

pub fn add_task(task: Task) {
    GROUP.with_borrow_mut(|group| group.tasks.push(task));
}

/// Runs `call` inside a group. Its failure also fails the enclosing group.
pub fn within(call: impl FnOnce() -> Status) -> Status {
    ncclGroupStart()?;
    let status = call();
    GROUP.with_borrow_mut(|group| group.error = group.error.or(status.err()));
    status.and(ncclGroupEnd())
}

impl Group {
    fn run(self) -> Status {
        let Self {
            mut jobs, tasks, ..
        } = self;
        let last = jobs.pop();
        let (results, outcomes) = std::sync::mpsc::channel();
        let start = |job: Job| {
            let results = results.clone();
            spawn("job", move || {
                log::speak_for(job.comm.context.device);
                let _ = results.send((job.run)());
            })
        };
        let threads: Vec<_> = jobs.into_iter().map(start).collect();
        let status = last.map_or(Ok(()), |job| (job.run)());
        threads.into_iter().for_each(|thread| drop(thread.join()));
        outcomes.try_iter().fold(status, Result::and)?;
        launch::launch(tasks)
    }

    fn start(self) -> Status {
        let jobs = self.jobs.iter().map(|job| (&job.comm, job.role));
        let mut users: Vec<_> = jobs
            .chain(self.tasks.iter().map(|task| (&task.comm, Role::Uses)))
            .collect();
        users.retain(|(_, role)| *role != Role::Frees);
        let blocking = users
            .iter()
            .filter(|(comm, _)| comm.config.blocking)
            .count();
        let mut inside = Vec::new();
        for (comm, _) in users.iter().filter(|(_, role)| *role == Role::Uses) {
            inside.push(Entered::new(comm, "ncclGroupEnd")?);
        }
        if blocking == users.len() {
            return self.run();
        }
        if blocking > 0 {
            return Err(invalid(
                "Blocking and nonblocking communicators are not allowed in the same group.",
            ));
        }
        let comms: Vec<Arc<Comm>> = users.iter().map(|(comm, _)| Arc::clone(comm)).collect();
        comms
            .iter()
            .for_each(|comm| comm.update(|state| state.error = Some(IN_PROGRESS)));
        spawn("group", move || {
            let error = self.run().err();
            comms
                .iter()
                .for_each(|comm| comm.update(|state| state.error = error));
        });
        Err(IN_PROGRESS)
    }
}

/// Leaves one level, and returns the group if that was the outermost.
fn leave() -> Result<Option<Group>, Code> {
    let group = GROUP.with_borrow_mut(|group| {
        group.depth = group.depth.checked_sub(1)?;
        Some((group.depth == 0).then(|| std::mem::take(&mut **group)))
    });
    let group = group.ok_or_else(|| warn(INVALID_USAGE, "ncclGroupEnd: not in a group call."))?;
    group
        .as_ref()
        .and_then(|group| group.error)
        .map_or(Ok(group), Err)
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupStart() -> Status {
    GROUP.with_borrow_mut(|group| group.depth += 1);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Status {
    leave()?.map_or(Ok(()), Group::start)
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Simulation {
    header: Header,
    microseconds: f32,
}

/// Drops the group's work. The estimate is nominal: 1 µs a call and a nanosecond a byte.
#[unsafe(no_mangle)]
extern "C" fn ncclGroupSimulateEnd(out: Out<Simulation>) -> Status {
    let Some(group) = leave()? else { return Ok(()) };
    let Some(given) = In::from(out).get() else {
        return group.start();
    };
    if given.header.magic != 0x7468_5283 {
        return Err(invalid(
            "ncclSimInfo_t argument not initialized via NCCL_SIM_INFO_INITIALIZER",
        ));
    }
    let microseconds = group
        .tasks
        .iter()
        .map(|task| 1.0 + task.operation.bytes as f32 / 1e3)
        .sum();
    out.reply(Simulation {
        microseconds,
        ..given
    })
}
