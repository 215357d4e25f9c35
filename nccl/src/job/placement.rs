//! Reading a rank's place from its launcher's variables.

use std::fmt;

use super::{JobError, MAX_WORLD_SIZE};

/// What gave a process its rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Launcher {
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// A launcher that speaks PMI, such as the `mpiexec` of MPICH or Intel MPI.
    Pmi,
    /// Slurm's `srun`.
    Slurm,
    /// `torchrun`, or `accelerate launch`, which runs it.
    Torchrun,
    /// `RANK` and `WORLD_SIZE`, set by hand or by a script.
    Plain,
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Launcher::OpenMpi => "mpirun",
            Launcher::Pmi => "mpiexec",
            Launcher::Slurm => "srun",
            Launcher::Torchrun => "torchrun",
            Launcher::Plain => "RANK and WORLD_SIZE",
        })
    }
}

/// A process's place in its job, as its launcher tells it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// This process's rank, from 0.
    pub rank: usize,
    /// How many ranks there are.
    pub world_size: usize,
    /// Its position among the ranks on its host.
    pub local_rank: Option<usize>,
    /// How many ranks are on its host.
    pub local_size: Option<usize>,
    /// What started it.
    pub launcher: Launcher,
    /// The launcher's name for the job.
    pub job_id: Option<String>,
}

/// Environment variables. Blank ones count as unset.
#[derive(Clone, Copy)]
pub(super) struct Env<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Env<'_> {
    pub const PROCESS: Env<'static> =
        Env(&|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()));

    /// Docker's `--env-file` keeps quotes and carriage returns, so both are dropped here.
    pub fn get(self, name: &str) -> Option<String> {
        let value = self.0(name)?;
        let value = value.trim_matches(|c: char| c.is_whitespace() || c == '"' || c == '\'');
        (!value.is_empty()).then(|| value.to_owned())
    }

    pub fn first(self, names: &[&str]) -> Option<String> {
        names.iter().find_map(|name| self.get(name))
    }

    fn number(self, name: &str) -> Result<Option<usize>, JobError> {
        let parse = |value: String| {
            let wrong = |_| JobError::settings(format!("{name}={value:?} is not a whole number"));
            value.parse().map_err(wrong)
        };
        self.get(name).map(parse).transpose()
    }

    /// A number that nothing depends on.
    fn hint(self, names: &[&str]) -> Option<usize> {
        self.first(names)?.parse().ok()
    }

    fn place(self, launcher: Launcher, rank: &str, size: &str) -> Found {
        let lacks = |set, unset| JobError::settings(format!("{set} is set, so set {unset} too"));
        match (self.number(rank)?, self.number(size)?) {
            (Some(r), Some(n)) => check_world(r, n)
                .map(|()| Some(Placement::new(launcher, r, n)))
                .map_err(|error| JobError::settings(format!("{rank}={r}, {size}={n}: {error}"))),
            (None, None | Some(1)) => Ok(None),
            (Some(_), None) => Err(lacks(rank, size)),
            (None, Some(_)) => Err(lacks(size, rank)),
        }
    }
}

type Found = Result<Option<Placement>, JobError>;

impl Placement {
    /// Reads the launcher's variables; `None` if no launcher started this process. It contacts
    /// nobody. It fails if the variables are malformed or incomplete.
    ///
    /// Of nested launchers the innermost counts: torchrun, then mpirun, then srun. `RANK` and
    /// `WORLD_SIZE` outrank mpirun and srun only when they describe a larger job. A process that
    /// merely runs inside a Slurm allocation has no launcher.
    pub fn from_env() -> Result<Option<Placement>, JobError> {
        Self::read(Env::PROCESS)
    }

    pub(super) fn new(launcher: Launcher, rank: usize, world_size: usize) -> Self {
        Placement {
            rank,
            world_size,
            local_rank: None,
            local_size: None,
            launcher,
            job_id: None,
        }
    }

    pub(super) fn read(env: Env<'_>) -> Found {
        let plain = plain(env);
        if matches!(&plain, Ok(Some(p)) if p.launcher == Launcher::Torchrun) {
            return plain;
        }
        let outer = match (open_mpi(env)?, pmi(env), slurm(env)) {
            (Some(mpirun), ..) => Some(mpirun),
            // srun sets PMI's variables too, and mpiexec starts its daemons through srun.
            (_, Ok(Some(pmi)), Ok(Some(srun)))
                if (pmi.rank, pmi.world_size) == (srun.rank, srun.world_size) =>
            {
                Some(srun)
            }
            (_, Ok(Some(pmi)), _) => Some(pmi),
            (_, pmi, srun) => srun?.map_or(pmi, |srun| Ok(Some(srun)))?,
        };
        match (outer, plain) {
            (Some(outer), Ok(Some(plain))) if plain.world_size > outer.world_size => {
                Ok(Some(plain))
            }
            (Some(outer), _) => Ok(Some(outer)),
            (None, plain) => plain,
        }
    }

    pub(super) fn is_on_one_host(&self) -> bool {
        self.local_size == Some(self.world_size)
    }
}

fn plain(env: Env<'_>) -> Found {
    let job_id = env.get("TORCHELASTIC_RUN_ID");
    let launcher = match job_id {
        Some(_) => Launcher::Torchrun,
        None => Launcher::Plain,
    };
    let place = env.place(launcher, "RANK", "WORLD_SIZE")?;
    Ok(place.map(|place| Placement {
        local_rank: env.hint(&["LOCAL_RANK"]),
        local_size: env.hint(&["LOCAL_WORLD_SIZE"]),
        job_id,
        ..place
    }))
}

fn open_mpi(env: Env<'_>) -> Found {
    let (rank, size) = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
    let place = env.place(Launcher::OpenMpi, rank, size)?;
    Ok(place.map(|place| Placement {
        local_rank: env.hint(&["OMPI_COMM_WORLD_LOCAL_RANK"]),
        local_size: env.hint(&["OMPI_COMM_WORLD_LOCAL_SIZE"]),
        job_id: env.first(&["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]),
        ..place
    }))
}

fn pmi(env: Env<'_>) -> Found {
    let place = env.place(Launcher::Pmi, "PMI_RANK", "PMI_SIZE")?;
    Ok(place.map(|place| Placement {
        local_rank: env.hint(&["MPI_LOCALRANKID"]),
        local_size: env.hint(&["MPI_LOCALNRANKS"]),
        job_id: env.get("PMI_JOBID"),
        ..place
    }))
}

fn slurm(env: Env<'_>) -> Found {
    /// Step ids from here up stand for the batch script, salloc's shell and the like.
    const SPECIAL_STEPS: usize = 0xFFFF_FFF0;
    let step = env.first(&["SLURM_STEP_ID", "SLURM_STEPID"]);
    let is_task = match &step {
        Some(step) => step.parse().is_ok_and(|step: usize| step < SPECIAL_STEPS),
        // A batch script has a rank and a task count too. A container may have only those.
        None => env.get("SLURM_JOB_NODELIST").is_none(),
    };
    // Under `srun --pty` a person types commands into task 0 alone.
    if !is_task || env.get("SLURM_PROCID").is_none() || env.get("SLURM_PTY_PORT").is_some() {
        return Ok(None);
    }
    let size = match env.get("SLURM_STEP_NUM_TASKS") {
        Some(_) => "SLURM_STEP_NUM_TASKS",
        None => "SLURM_NTASKS",
    };
    let job = env.first(&["SLURM_JOB_ID", "SLURM_JOBID"]);
    let place = env.place(Launcher::Slurm, "SLURM_PROCID", size)?;
    Ok(place.map(|place| Placement {
        local_rank: env.hint(&["SLURM_LOCALID"]),
        local_size: env
            .get("SLURM_STEP_TASKS_PER_NODE")
            .zip(env.hint(&["SLURM_NODEID"]))
            .and_then(|(counts, node)| tasks_on_node(&counts, node)),
        job_id: job.map(|job| format!("{job}.{}", step.unwrap_or_default())),
        ..place
    }))
}

/// Entry `node` of a list such as `2(x3),1`.
fn tasks_on_node(counts: &str, mut node: usize) -> Option<usize> {
    for entry in counts.split(',') {
        let entry = entry.trim_end_matches(')');
        let (tasks, nodes) = entry.split_once("(x").unwrap_or((entry, "1"));
        match node.checked_sub(nodes.parse().ok()?) {
            Some(further) => node = further,
            None => return tasks.parse().ok(),
        }
    }
    None
}

pub(super) fn check_world(rank: usize, world_size: usize) -> Result<(), JobError> {
    if !(1..=MAX_WORLD_SIZE).contains(&world_size) {
        return Err(JobError::settings(format!(
            "the world size must be from 1 to {MAX_WORLD_SIZE}, not {world_size}"
        )));
    }
    check_rank(rank, world_size)
}

pub(super) fn check_rank(rank: usize, world_size: usize) -> Result<(), JobError> {
    if rank >= world_size {
        return Err(JobError::settings(format!(
            "there is no rank {rank} in a job of {world_size}; ranks count from 0"
        )));
    }
    Ok(())
}
