//! A real Slurm cluster of two hosts.

use crate::eventually;
use crate::namespaces::{Hosts, address};
use crate::rank::{ARGS, reports};

fn cluster() -> Hosts {
    let mut hosts = Hosts::new(2);
    let (alpha, beta) = (address(0, 1), address(1, 0));
    let settings = format!(
        "ClusterName=test
        SlurmctldHost=alpha({alpha})
        SlurmUser=root
        AuthType=auth/none
        CredType=cred/none
        ProctrackType=proctrack/pgid
        TaskPlugin=task/none
        MailProg=/bin/true
        SlurmdParameters=config_overrides
        SlurmctldLogFile=/tmp/slurmctld.log
        SlurmdLogFile=/tmp/slurmd.log
        StateSaveLocation=/tmp/state
        SlurmdSpoolDir=/tmp/spool
        NodeName=alpha NodeAddr={alpha} CPUs=4
        NodeName=beta NodeAddr={beta} CPUs=4
        PartitionName=all Nodes=alpha,beta Default=YES State=UP"
    );
    for host in 0..2 {
        hosts.sh(
            host,
            &format!("mkdir /tmp/state /tmp/spool; echo '{settings}' >/tmp/slurm.conf"),
        );
    }
    hosts.serve(0, "slurmctld -D -f /tmp/slurm.conf");
    (0..2).for_each(|host| hosts.serve(host, "slurmd -D -f /tmp/slurm.conf"));
    eventually(|| {
        hosts.sh(0, "SLURM_CONF=/tmp/slurm.conf sinfo -h -o '%D %t' || true") == "2 idle\n"
    });
    hosts
}

#[test]
#[ignore = "needs root, mpirun and Slurm"]
fn srun_and_sbatch_need_no_variable() {
    let hosts = cluster();
    let rank = format!(
        "'{}' {}",
        std::env::current_exe().unwrap().display(),
        ARGS.join(" ")
    );
    let run = |script: &str| {
        let script =
            format!("cd /tmp; export SLURM_CONF=/tmp/slurm.conf ACT=gather; timeout 120 {script}");
        reports(hosts.sh(0, &script).as_bytes())
    };
    let one_each = ["0 of 2, local 0 of 1", "1 of 2, local 0 of 1"];
    for mpi in ["none", "pmi2"] {
        assert_eq!(
            run(&format!("srun -N 2 --mpi={mpi} {rank}")),
            one_each,
            "{mpi}"
        );
    }
    let on_one = run(&format!("srun -w beta -N 1 -n 2 {rank}"));
    assert_eq!(on_one, ["0 of 2, local 0 of 2", "1 of 2, local 1 of 2"]);

    let mpirun = "mpirun --allow-run-as-root --bind-to none --mca oob_tcp_if_include 10.9.0.0/16";
    let batch = format!("{rank}; {mpirun} -np 2 --map-by node {rank}");
    let in_batch = run(&format!(
        "sbatch --wait -N 2 -n 4 -o /tmp/out --wrap \"{batch}\"; cat /tmp/out"
    ));
    assert_eq!(in_batch, ["0 of 1, local 0 of 1", one_each[0], one_each[1]]);
}
