//! Learning rank 0's address through mpirun, which gives its ranks no variable for it.
//!
//! Rank 0 publishes the address in mpirun's name service and the others look it up. Unlike a
//! collective, that works while a rank is missing, so the rendezvous can still name it.

mod libmpi;
mod pmix;

use std::ffi::{CStr, CString};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

use super::dial::Dialler;
use super::door::listen;
use super::interfaces::own_addresses;
use super::{Joined, Request, Venue, guest, host};
use crate::job::placement::Env;
use crate::job::{JobError, Launcher, Placement};
use crate::sync::lock;

const LOOKUP_INTERVAL: Duration = Duration::from_millis(20);
/// How long to wait for the library to say goodbye to mpirun.
const FAREWELL: Duration = Duration::from_secs(5);

/// These libraries can be initialised only once, so later joins meet at the same place, and rank 0
/// keeps its port for as long as the process lives.
static LISTENER: Mutex<Option<TcpListener>> = Mutex::new(None);
static ADDRESS: Mutex<Option<String>> = Mutex::new(None);

/// A session with mpirun's name service, which ends when it is dropped. Any call may block.
trait Names {
    fn publish(&self, name: &CStr, value: &CStr) -> Result<(), String>;
    /// `None` until the name is published.
    fn look_up(&self, name: &CStr) -> Option<String>;
}

pub(super) fn is_needed(place: &Placement, env: Env<'_>) -> bool {
    place.launcher == Launcher::OpenMpi
        && !place.is_on_one_host()
        && env.get("PMIX_NAMESPACE").is_some()
}

pub(super) fn join(request: &Request, env: Env<'_>) -> Result<Joined, JobError> {
    let job = request.place.job_id.clone().unwrap_or_default();
    let known = lock(&ADDRESS).clone();
    let (listener, own) = match request.place.rank {
        0 => listener(env).map(Some)?.unzip(),
        _ => (None, None),
    };
    // The session outlives the rendezvous: mpirun may drop the name when its publisher leaves.
    let mut session = None;
    let address = match known {
        Some(address) => address,
        None => match session
            .insert(Session::start(&job, own, env)?)
            .address(request)
        {
            Ok(address) => lock(&ADDRESS).insert(address).clone(),
            Err(JobError::System { .. }) if env.get("MASTER_ADDR").is_some() => {
                return super::meet(request, &Venue::choose(&request.place, None, env)?, env);
            }
            Err(error) => return Err(error),
        },
    };
    if let Some(listener) = listener {
        return host::serve(request, &job, listener, Dialler::default());
    }
    let mut words = address.split_whitespace();
    let venue = Venue {
        ports: words
            .next()
            .and_then(|port| port.parse().ok())
            .into_iter()
            .collect(),
        hosts: words.map(str::to_owned).collect(),
        loopback: None,
        job,
        persistence: Duration::ZERO,
    };
    guest::join(request, &venue, env)
}

/// Rank 0's listener, and its port and addresses as text.
fn listener(env: Env<'_>) -> Result<(TcpListener, String), JobError> {
    let open = || {
        let mut kept = lock(&LISTENER);
        let listener = kept
            .take()
            .map_or_else(|| listen(None, 0).map(|(l, _)| l), Ok)?;
        let listener = kept.insert(listener).try_clone()?;
        let mut words = vec![listener.local_addr()?.port().to_string()];
        words.extend(own_addresses(env).iter().map(ToString::to_string));
        std::io::Result::Ok((listener, words.join(" ")))
    };
    open().map_err(|error| JobError::io("listen as rank 0", error))
}

/// The library's calls cannot be interrupted, so they run on a thread that can be abandoned.
struct Session {
    address: Receiver<Result<String, String>>,
    end: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Session {
    /// Publishes `own` if there is one, and else looks rank 0's address up.
    fn start(job: &str, own: Option<String>, env: Env<'_>) -> Result<Session, JobError> {
        let name = CString::new(format!("nccl-rs.{job}")).unwrap_or_default();
        let prefix = env.first(&["OPAL_PREFIX", "MPI_HOME"]).map(PathBuf::from);
        let has_master = env.get("MASTER_ADDR").is_some();
        let (found, address) = mpsc::channel();
        let (end, ended) = mpsc::channel();
        let run = move || {
            let names = match connect(prefix, has_master) {
                Ok(names) => names,
                Err(error) => return drop(found.send(Err(error))),
            };
            let address = match own {
                Some(own) => {
                    let value = CString::new(own.as_str()).unwrap_or_default();
                    names.publish(&name, &value).map(|()| own)
                }
                None => loop {
                    if let Some(address) = names.look_up(&name) {
                        break Ok(address);
                    }
                    if ended.recv_timeout(LOOKUP_INTERVAL) != Err(RecvTimeoutError::Timeout) {
                        return;
                    }
                },
            };
            let _ = found.send(address);
            let _ = ended.recv();
            // The end of `found` tells that the goodbye is over.
            drop(names);
        };
        let thread = std::thread::Builder::new().name("nccl-mpirun".to_owned());
        let thread = thread
            .spawn(run)
            .map_err(|error| JobError::io("start a thread", error))?;
        let thread = Some(thread);
        Ok(Session {
            address,
            end,
            thread,
        })
    }

    fn address(&self, request: &Request) -> Result<String, JobError> {
        let failed = |why: &str| {
            let advice = "put Open MPI's libraries on LD_LIBRARY_PATH, or pass `-x MASTER_ADDR=<rank 0's host>`";
            JobError::system(
                "exchange rank 0's address through mpirun",
                format!("{why}; {advice}"),
            )
        };
        match self
            .address
            .recv_timeout(request.timeout.saturating_sub(request.began.elapsed()))
        {
            Ok(address) => address.map_err(|why| failed(&why)),
            Err(RecvTimeoutError::Disconnected) => Err(failed("its thread panicked")),
            Err(RecvTimeoutError::Timeout) => Err(match request.place.rank {
                0 => request.missing(
                    (1..request.place.world_size).collect(),
                    "mpirun did not take rank 0's address, so one of them, or mpirun, is stuck",
                ),
                _ => request.missing(
                    vec![0],
                    "it has not given mpirun its address; see its output",
                ),
            }),
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.end.send(());
        loop {
            match self.address.recv_timeout(FAREWELL) {
                Ok(_) => {}
                Err(RecvTimeoutError::Timeout) => return,
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// An Open MPI with PMIx built in has no libpmix, but it has libmpi.
fn connect(prefix: Option<PathBuf>, has_master: bool) -> Result<Box<dyn Names>, String> {
    let first = match load("libpmix.so.2", &prefix).map(pmix::Pmix::connect) {
        Ok(Ok(pmix)) => return Ok(Box::new(pmix)),
        // mpirun may be out of reach, as from a container, and then MPI_Init ends the process.
        Ok(Err(error)) if has_master => return Err(error),
        Ok(Err(error)) | Err(error) => error,
    };
    match load("libmpi.so.40", &prefix).and_then(libmpi::Mpi::connect) {
        Ok(mpi) => Ok(Box::new(mpi)),
        Err(second) => Err(format!("{first}; {second}")),
    }
}

/// Loads a library for good: it leaves plug-ins and exit handlers behind.
fn load(name: &str, prefix: &Option<PathBuf>) -> Result<&'static Library, String> {
    let installed = prefix.as_ref().map(|prefix| prefix.join("lib").join(name));
    let path = installed
        .filter(|path| path.exists())
        .unwrap_or(name.into());
    // SAFETY: this is the launcher's own client library, whose initialisers any MPI program runs.
    // Its plug-ins need its symbols to be global.
    let library = unsafe { Library::open(Some(&path), RTLD_LAZY | RTLD_GLOBAL) };
    let library = library.map_err(|error| describe(&error))?;
    Ok(Box::leak(Box::new(library)))
}

/// # Safety
///
/// `T` must be the type of a pointer to the symbol.
unsafe fn symbol<T: Copy>(library: &'static Library, name: &str) -> Result<T, String> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    let symbol = unsafe { library.get::<T>(name) };
    symbol
        .map(|symbol| *symbol)
        .map_err(|error| describe(&error))
}

fn describe(error: &libloading::Error) -> String {
    std::error::Error::source(error)
        .unwrap_or(error)
        .to_string()
}
