//! Regenerates the committed PTX, and proves that it assembles.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::nvrtc::Nvrtc;
use crate::{wheel, workspace};

/// The ptxas of CUDA 13.0, the driver that a DGX Spark ships with.
const PTXAS_VERSION: &str = "13.0.88";
/// Turing, the oldest GPU that CUDA 13 supports.
const DEFAULT_SM: u32 = 75;
/// The H100 and the GB10.
const MUST_RUN_ON: [u32; 2] = [90, 121];

pub fn regenerate(check: bool) -> Result<()> {
    let sources = kernel_files("cu");
    ensure!(!sources.is_empty(), "there is no */kernels/*.cu");
    for ptx in kernel_files("ptx") {
        ensure!(
            sources.contains(&ptx.with_extension("cu")),
            "{} has no source beside it",
            ptx.display()
        );
    }
    let nvrtc = Nvrtc::fetch()?;
    let ptxas = wheel::fetch("nvidia-cuda-nvcc", PTXAS_VERSION)?.join("nvidia/cu13/bin/ptxas");
    for file in sources {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let source = fs::read_to_string(&file)?;
        let oldest = oldest_sm(&source).with_context(|| format!("in {name}"))?;
        // Without fused multiply-adds, a kernel and its CPU reference round alike.
        let options = [
            &format!("--gpu-architecture=compute_{oldest}"),
            "--std=c++17",
            "--fmad=false",
        ];
        let ptx = nvrtc.compile(&name, &source, &options)?;
        for sm in [oldest].into_iter().chain(MUST_RUN_ON) {
            assemble(&ptxas, &ptx, sm)
                .with_context(|| format!("{name} does not assemble for sm_{sm}"))?;
        }
        workspace::write_generated(&file.with_extension("ptx"), &ptx, check, "ptx")?;
    }
    Ok(())
}

fn kernel_files(extension: &str) -> Vec<PathBuf> {
    workspace::entries(&workspace::root())
        .iter()
        .flat_map(|package| workspace::entries(&package.join("kernels")))
        .filter(|file| file.extension().is_some_and(|found| found == extension))
        .collect()
}

/// A line `// min-sm: 89` lets a file use instructions that older GPUs lack.
fn oldest_sm(source: &str) -> Result<u32> {
    match source
        .lines()
        .find_map(|line| line.strip_prefix("// min-sm:"))
    {
        Some(number) => number
            .trim()
            .parse()
            .context("min-sm takes a number such as 89"),
        None => Ok(DEFAULT_SM),
    }
}

fn assemble(ptxas: &Path, ptx: &str, sm: u32) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    fs::write(scratch.path().join("kernels.ptx"), ptx)?;
    let mut command = Command::new(ptxas);
    command
        .current_dir(&scratch)
        .args([&format!("--gpu-name=sm_{sm}"), "kernels.ptx"]);
    workspace::output(&mut command).map(drop)
}
