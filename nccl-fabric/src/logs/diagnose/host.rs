//! Faults of one host: its memory, its kernel and its library.

use super::Job;
use crate::FindingId::{
    ArmHang, KernelCma, MemlockLow, MemoryLow, MemoryRegistration, NoGpuCode, VersionMismatch,
};
use crate::Severity::{Error, Note, Warning};
use crate::logs::fault::Kind;
use crate::logs::version::Version;
use crate::results::ranks_alone;

const RAISE_MEMLOCK: &str = "\
# `ulimit -l` must print \"unlimited\". In Docker add --cap-add IPC_LOCK --ulimit memlock=-1; on a
# host, do this and log in again:
echo '* - memlock unlimited' | sudo tee /etc/security/limits.d/memlock.conf";

const SAME_LIBRARY: &str = "\
# Load one release everywhere. A pip wheel or LD_LIBRARY_PATH often hides the system's:
nccl-bench doctor";

pub(super) fn faults(job: &mut Job) {
    let registration = job.of(Kind::Registration);
    for fault in job.of(Kind::Memlock) {
        let severity = if registration.is_empty() {
            Warning
        } else {
            Error
        };
        job.add(
            MemlockLow,
            severity,
            &fault.host,
            format!("\"{}\"", fault.text),
            RAISE_MEMLOCK,
        );
    }
    for fault in registration {
        let evidence = format!(
            "\"{}\". The locked-memory limit is too low, or the kernel is 7.0.0-1019-nvidia, which \
             breaks registration.",
            fault.text
        );
        let fix = format!(
            "{RAISE_MEMLOCK}\n# If CmaFree is above CmaTotal, add kho=off to the kernel's command line:\n\
             grep Cma /proc/meminfo"
        );
        job.add(MemoryRegistration, Error, &fault.host, evidence, &fix);
        if job.facts.bad_kernel {
            let evidence = "Registration failed, and the text names kernel 7.0.0-1019-nvidia.";
            let fix = "# Add kho=off to GRUB_CMDLINE_LINUX in /etc/default/grub, then:\nsudo update-grub && sudo reboot";
            job.add(KernelCma, Error, "", evidence.to_owned(), fix);
        }
    }
    for fault in job.of(Kind::NoGpuCode) {
        let evidence = format!(
            "\"{}\". NCCL, or the program, was built without this GPU's architecture.",
            fault.text
        );
        let fix = "# Use NVIDIA's CUDA 13 build, or for a GB10 build NCCL and the program with:\n\
                   make NVCC_GENCODE='-gencode=arch=compute_121,code=sm_121'";
        job.add(NoGpuCode, Error, &fault.host, evidence, fix);
    }
    for fault in job.of(Kind::OutOfMemory) {
        let evidence = format!(
            "\"{}\". A checked benchmark needs three times its largest size.",
            fault.text
        );
        let fix = "# Stop other users of the GPU, or use smaller buffers. A GB10 shares the host's memory:\n\
                   grep MemAvailable /proc/meminfo";
        job.add(MemoryLow, Error, &fault.host, evidence, fix);
    }
    versions(job);
    alone(job);
}

fn versions(job: &mut Job) {
    let known: Vec<_> = job
        .named_hosts()
        .filter_map(|(name, host)| Some((name, host.version?)))
        .collect();
    let other = known.iter().find(|(_, version)| *version != known[0].1);
    let evidence = match (other, job.of(Kind::VersionMismatch).first()) {
        (Some((name, version)), _) => format!(
            "{} loads NCCL {} and {name} loads {version}.",
            known[0].0, known[0].1
        ),
        (None, Some(fault)) if fault.text.contains("truncated") => format!(
            "\"{}\". The ranks' start-up messages differ in length, as those of different releases do.",
            fault.text
        ),
        (None, Some(fault)) => format!("\"{}\".", fault.text),
        (None, None) => return,
    };
    job.add(VersionMismatch, Error, "", evidence, SAME_LIBRARY);
}

/// Several hosts, none of which made a communicator of more than itself.
fn alone(job: &mut Job) {
    let names: Vec<_> = job
        .named_hosts()
        .filter(|(_, host)| host.ranks == Some(1))
        .map(|(name, _)| name)
        .collect();
    if job.ranks == Some(1) && names.len() > 1 && job.runs.is_empty() {
        let hosts = names[..names.len().min(8)].join(", ");
        job.findings.push(ranks_alone(format!(
            "{hosts} each made a communicator of one rank."
        )));
    }
}

pub(super) fn arm_hang(job: &mut Job) {
    let names = job.hosts().map(|(name, _)| name).chain([""]);
    let oldest = names.filter_map(|name| job.version(name)).min();
    let Some(version) = oldest.filter(|&version| version < Version::ARM_FIX) else {
        return;
    };
    if job.is_spark() || job.facts.aarch64 {
        // NVIDIA's playbooks install such a release, so it is suspect only once a job has hung.
        let hung = !job.of(Kind::Timeout).is_empty() && !job.has_fatal_cause();
        let evidence = format!(
            "NCCL {version} can hang on ARM under sustained load; 2.29.3 has the fix.{}",
            if hung {
                " This job timed out with no other error."
            } else {
                ""
            }
        );
        let fix = "pip install --upgrade 'nvidia-nccl-cu13>=2.29.3'";
        job.add(
            ArmHang,
            if hung { Warning } else { Note },
            "",
            evidence,
            fix,
        );
    }
}
