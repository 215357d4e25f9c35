use crate::job::placement::Env;
use crate::job::{JobError, Launcher, Placement};

/// What a batch script sees. Everything that it starts inherits these.
const SBATCH: &str = "SLURM_JOB_ID=7 SLURM_JOB_NODELIST=n[1-4] SLURM_PROCID=0 SLURM_NTASKS=7";
const SRUN: &str = "SLURM_STEP_ID=2 SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4";
const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2";
const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none RANK=2 WORLD_SIZE=3";

fn read(layers: &[&str]) -> Result<Option<Placement>, JobError> {
    Placement::read(Env(&super::variables(&layers.join(" "))))
}

#[test]
fn the_innermost_launcher_wins() {
    use Launcher::*;
    let cases: &[(&[&str], _)] = &[
        (&[], None),
        (&["WORLD_SIZE=1 RANK="], None),
        (&[SBATCH], None),
        (&[SBATCH, "MASTER_ADDR=n1"], None),
        (&[SBATCH, "SLURM_STEP_ID=4294967290"], None),
        (&[SBATCH, SRUN, "SLURM_PROCID=0 SLURM_PTY_PORT=1"], None),
        (&[SBATCH, "RANK=1 WORLD_SIZE=2"], Some((Plain, 1, 2))),
        (&[SBATCH, SRUN], Some((Slurm, 3, 4))),
        (&["SLURM_PROCID=0 SLURM_NTASKS=2"], Some((Slurm, 0, 2))),
        (&[SBATCH, "WORLD_SIZE=4", SRUN], Some((Slurm, 3, 4))),
        (
            &[SBATCH, SRUN, "PMI_RANK=3 PMI_SIZE=4"],
            Some((Slurm, 3, 4)),
        ),
        (&[SBATCH, SRUN, "PMI_RANK=6 PMI_SIZE=8"], Some((Pmi, 6, 8))),
        (&[SBATCH, SRUN, TORCHRUN], Some((Torchrun, 2, 3))),
        (&[SBATCH, SRUN, "RANK=6 WORLD_SIZE=8"], Some((Plain, 6, 8))),
        (&[SBATCH, MPIRUN], Some((OpenMpi, 1, 2))),
        (&[SBATCH, SRUN, MPIRUN], Some((OpenMpi, 1, 2))),
        (&["RANK=0 WORLD_SIZE=2", MPIRUN], Some((OpenMpi, 1, 2))),
        (&[MPIRUN, TORCHRUN], Some((Torchrun, 2, 3))),
    ];
    for (layers, expected) in cases {
        let found = read(layers)
            .unwrap()
            .map(|p| (p.launcher, p.rank, p.world_size));
        assert_eq!(found, *expected, "{layers:?}");
    }
}

#[test]
fn slurms_compressed_task_counts_give_the_local_size() {
    for (node, size) in [(0, Some(2)), (2, Some(2)), (3, Some(1)), (4, None)] {
        let node = format!("SLURM_NODEID={node} SLURM_STEP_TASKS_PER_NODE=2(x3),1");
        let place = read(&[SBATCH, SRUN, &node]).unwrap().unwrap();
        assert_eq!(place.local_size, size, "{node}");
        assert_eq!(place.job_id.unwrap(), "7.2");
    }
}

#[test]
fn malformed_variables_are_named() {
    for (variables, message) in [
        ("RANK=0", "RANK is set, so set WORLD_SIZE too"),
        ("WORLD_SIZE=2", "WORLD_SIZE is set, so set RANK too"),
        ("RANK=-1 WORLD_SIZE=2", "RANK=\"-1\" is not a whole number"),
        ("RANK=2 WORLD_SIZE=2", "no rank 2 in a job of 2"),
        ("RANK=0 WORLD_SIZE=0", "from 1 to 512, not 0"),
        ("RANK=0 WORLD_SIZE=513", "from 1 to 512, not 513"),
    ] {
        let error = read(&[variables]).unwrap_err().to_string();
        assert!(error.contains(message), "{variables}: {error}");
    }
}

#[test]
fn an_env_file_with_quotes_and_carriage_returns_reads_as_a_clean_one() {
    assert_eq!(
        read(&["RANK=\"1\"\r WORLD_SIZE='2'\r"]),
        read(&["RANK=1 WORLD_SIZE=2"])
    );
}
