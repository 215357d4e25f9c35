//! NVIDIA's own libraries, and builds of this crate against them.

use std::ffi::CStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use nccl_sys::*;

use crate::fake::{self, Fake, SASS};

const NEWEST: Version = Version::from_code(NCCL_VERSION_CODE);
const PLAYBOOK: Version = Version::new(2, 28, 9);

fn wheel(version: Version) -> PathBuf {
    let done = Command::new(env!("CARGO"))
        .args(["xtask", "nccl", &version.to_string()])
        .output()
        .unwrap();
    assert!(
        done.status.success(),
        "{}",
        String::from_utf8_lossy(&done.stderr)
    );
    String::from_utf8(done.stdout).unwrap().trim_end().into()
}

#[derive(Debug)]
struct Outcome {
    built: bool,
    loaded: bool,
    text: String,
}

/// Builds the `which-nccl` example with some variables, and runs it with others.
fn which_nccl(features: &str, build: &[(&str, &Path)], run: &[(&str, &Path)]) -> Outcome {
    static ONE_BUILD_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_BUILD_AT_A_TIME
        .lock()
        .unwrap_or_else(PoisonError::into_inner);
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("features");
    let mut text = String::new();
    let mut succeeds = |command: &mut Command, variables: &[(&str, &Path)]| {
        for name in ["NCCL_HOME", "NCCL_RS_LIBRARY", "CUDA_COMPUTE_CAP"] {
            command.env_remove(name);
        }
        let done = command.envs(variables.iter().copied()).output().unwrap();
        text += &String::from_utf8_lossy(&[done.stdout, done.stderr].concat());
        done.status.success()
    };
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args([
            "build",
            "--example=which-nccl",
            "--features",
            features,
            "--target-dir",
        ])
        .arg(&target);
    let built = succeeds(&mut cargo, build);
    let loaded = built
        && succeeds(
            &mut Command::new(target.join("debug/examples/which-nccl")),
            run,
        );
    Outcome {
        built,
        loaded,
        text,
    }
}

#[test]
#[ignore = "needs NVIDIA's wheels"]
fn each_release_loads_and_shows_what_it_has() {
    for version in [
        Version::new(2, 28, 3),
        PLAYBOOK,
        Version::new(2, 29, 7),
        NEWEST,
    ] {
        let home = wheel(version);
        let library = Library::load_from(&home).unwrap();
        assert_eq!(library.version(), version);
        assert_eq!(
            library.path(),
            home.join("lib/libnccl.so.2").canonicalize().unwrap()
        );
        let functions = library.functions();
        assert_eq!(functions.ncclCommRevoke.is_some(), version >= PLAYBOOK);
        assert_eq!(functions.ncclCommGrow.is_some(), version.minor() >= 29);
        assert_eq!(format!("{functions:?}").contains("None"), version != NEWEST);
        // SAFETY: it takes any status.
        let text = unsafe { (functions.ncclGetErrorString)(ncclResult_t::ncclSuccess) };
        // SAFETY: it returned a static C string.
        assert_eq!(unsafe { CStr::from_ptr(text) }, c"no error");

        let found = inspect(library.path()).unwrap();
        assert_eq!(found.version(), Some(version));
        assert_eq!(found.has_subnet_routing(), version == NEWEST);
        assert!(!found.has_switchless_patch() && !library.is_stand_in());
        assert_eq!(
            [70, 90, 121].map(|sm| found.runs_on(sm)),
            [false, true, true].map(Some)
        );
    }
}

#[test]
#[ignore = "needs NVIDIA's wheels"]
fn initializers_match_the_c_macros() {
    let scratch = tempfile::tempdir().unwrap();
    let header = fs::read_to_string(wheel(NEWEST).join("include/nccl.h")).unwrap();
    let header = header.replace("#include <cuda", "// ");
    let compare = |c_type: &str, c_macro: &str, check: &dyn Fn(&[u8])| {
        let source = format!(
            "#include <stdio.h>\ntypedef void *cudaStream_t, *cudaEvent_t;\n{header}
             int main(void) {{ static {c_type} v = {c_macro}; return !fwrite(&v, sizeof v, 1, stdout); }}"
        );
        fs::write(scratch.path().join("a.c"), source).unwrap();
        let done = Command::new("sh")
            .args(["-c", "cc a.c && ./a.out"])
            .current_dir(&scratch)
            .output()
            .unwrap();
        assert!(done.status.success(), "{done:?}");
        check(&done.stdout);
    };
    macro_rules! same {
        ($($type:ident = $macro:ident),*) => {$(
            compare(stringify!($type), stringify!($macro), &|bytes| {
                assert_eq!(bytes.len(), size_of::<$type>());
                // SAFETY: the size is right, and any bits are a valid value of these C structs.
                let from_c = unsafe { bytes.as_ptr().cast::<$type>().read_unaligned() };
                assert_eq!(format!("{from_c:?}"), format!("{:?}", $type::initializer()));
            });
        )*};
    }
    same!(
        ncclConfig_t = NCCL_CONFIG_INITIALIZER,
        ncclCollConfig_t = NCCL_COLLCONFIG_INITIALIZER,
        ncclSimInfo_t = NCCL_SIM_INFO_INITIALIZER,
        ncclEncryptionConfig_t = NCCL_ENCRYPTION_CONFIG_INITIALIZER
    );
}

#[test]
#[ignore = "needs NVIDIA's wheels"]
fn nccl_home_at_run_time_beats_the_one_at_build_time() {
    let build = [("NCCL_HOME", &*wheel(PLAYBOOK))];
    let kept = which_nccl("", &build, &[]);
    assert!(
        kept.text.contains("NCCL 2.28.9 at") && !kept.text.contains("warning"),
        "{kept:?}"
    );
    let changed = which_nccl("", &build, &[("NCCL_HOME", &wheel(NEWEST))]);
    assert!(
        changed.text.contains(&format!("NCCL {NEWEST} at")),
        "{changed:?}"
    );
}

#[test]
#[ignore = "needs NVIDIA's wheels"]
fn ring_fails_the_build_or_else_the_load() {
    let (stock, ring) = (
        [("NCCL_HOME", &*wheel(PLAYBOOK))],
        [("NCCL_HOME", &*wheel(NEWEST))],
    );
    for (build, run, expected, says) in [
        (
            &stock[..],
            &[][..],
            (false, false),
            "demands subnet-aware routing",
        ),
        (
            &[("NCCL_HOME", Path::new("/absent"))],
            &[],
            (false, false),
            "has no lib/libnccl.so.2",
        ),
        (&[], &stock, (true, false), "has no subnet-aware routing"),
        (&[], &ring, (true, true), "routing: true"),
        (&ring, &[], (true, true), "routing: true"),
        (&ring, &stock, (true, false), "has no subnet-aware routing"),
    ] {
        let outcome = which_nccl("ring", build, run);
        assert!(
            (outcome.built, outcome.loaded) == expected && outcome.text.contains(says),
            "{outcome:?}"
        );
    }
    // The fork is older than the release that took its change.
    let fork = Fake::default().build();
    assert!(which_nccl("ring", &[("NCCL_HOME", fork.path())], &[]).loaded);
}

#[test]
#[ignore = "needs NVIDIA's wheels and libclang"]
fn bindgen_binds_the_chosen_header_and_refuses_another_abi() {
    let home = wheel(PLAYBOOK);
    let own = which_nccl("bindgen", &[("NCCL_HOME", &home)], &[]);
    assert!(own.text.contains("bound header: true"), "{own:?}");
    let other = which_nccl(
        "bindgen",
        &[("NCCL_HOME", &home)],
        &[("NCCL_HOME", &wheel(NEWEST))],
    );
    assert!(other.text.contains("bound header: false"), "{other:?}");
    let none = which_nccl("bindgen", &[], &[]);
    assert!(
        !none.built && none.text.contains("needs NCCL_HOME"),
        "{none:?}"
    );

    let header = fs::read_to_string(home.join("include/nccl.h")).unwrap();
    for (old, new, item) in [
        (
            "ncclMemFree(void *ptr)",
            "ncclMemFree(void *ptr, int how)",
            "about ncclMemFree",
        ),
        (
            "int blocking;",
            "int blocking; int extra;",
            "about field 4 of ncclConfig_t",
        ),
    ] {
        let fork = Fake::default().build();
        fs::create_dir(fork.path().join("include")).unwrap();
        fs::write(fork.path().join("include/nccl.h"), header.replace(old, new)).unwrap();
        let outcome = which_nccl("bindgen", &[("NCCL_HOME", fork.path())], &[]);
        assert!(!outcome.built && outcome.text.contains(item), "{outcome:?}");
    }
}

#[test]
#[ignore = "builds this crate several times"]
fn the_build_warns_of_missing_gpu_code() {
    let hopper = Fake {
        fatbin: fake::fatbin(&[(SASS, 90, 0)]),
        ..Fake::default()
    }
    .build();
    for (gpu, warns) in [
        ("12.1", true),
        ("sm_90", false),
        ("", cfg!(target_arch = "aarch64")),
    ] {
        let outcome = which_nccl(
            "",
            &[
                ("NCCL_HOME", hopper.path()),
                ("CUDA_COMPUTE_CAP", Path::new(gpu)),
            ],
            &[],
        );
        let warned = outcome
            .text
            .contains("no GPU code that runs on sm_121, only sm_90");
        assert!(outcome.loaded && warned == warns, "{outcome:?}");
    }
}
