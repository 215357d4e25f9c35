use std::path::Path;
use std::process::Command;
use std::{env, fs};

use nccl_sys::{BUILD_HOME, Library, LoadError, RING, Version};

use crate::fake::Fake;

#[test]
fn reports_the_real_file_and_fills_the_table() {
    let mut fake = Fake::default();
    fake.functions.push("ncclCommRevoke");
    let home = fake.build();
    let link = home.path().join("a link");
    std::os::unix::fs::symlink(home.library(), &link).unwrap();

    let library = Library::load_from(&link).unwrap();
    assert_eq!(library.path(), home.library());
    assert_eq!(library.version(), Version::new(2, 28, 3));
    assert!(!library.is_stand_in());
    let functions = library.functions().clone();
    assert!(functions.ncclCommRevoke.is_some() && functions.ncclCommGrow.is_none());

    drop(library);
    // SAFETY: the fake's function takes nothing, and returns the length of its name.
    let status = unsafe { (functions.ncclGroupStart)() };
    assert_eq!(status.0 as usize, "ncclGroupStart".len());
}

#[test]
fn an_old_release_is_refused_for_its_age() {
    let version = Version::new(2, 27, 7);
    let home = Fake {
        version,
        functions: vec!["ncclGetVersion"],
        ..Fake::default()
    }
    .build();
    let error = Library::load_from(home.path()).unwrap_err();
    assert!(matches!(error, LoadError::TooOld { .. }), "{error}");
    assert!(error.to_string().contains("2.27.7") && error.to_string().contains("2.28"));
}

#[test]
fn a_missing_function_is_named() {
    for absent in ["ncclAllGather", "ncclGetVersion"] {
        let mut fake = Fake::default();
        fake.functions.retain(|name| *name != absent);
        let error = Library::load_from(fake.build().path()).unwrap_err();
        assert!(error.to_string().contains(absent), "{error}");
    }
}

#[test]
fn a_damaged_or_foreign_file_is_an_error_with_its_cause() {
    let home = Fake::default().build();
    let whole = fs::read(home.library()).unwrap();
    let mut foreign = whole.clone();
    foreign[18] = if cfg!(target_arch = "aarch64") {
        62
    } else {
        183
    };
    let mut unsectioned = whole[..1024].to_vec();
    unsectioned[40..48].fill(0);
    unsectioned[60..64].fill(0);
    for (bytes, cause) in [
        (&[][..], "cut short"),
        (b"<html>404</html>", "not a shared library"),
        (&whole[..whole.len() / 2], "cut short"),
        (&unsectioned, "ends after 1024 bytes"),
        (&foreign, "another processor"),
    ] {
        fs::write(home.library(), bytes).unwrap();
        let error = Library::load_from(&home.library()).unwrap_err().to_string();
        assert!(
            error.contains(cause) && error.contains("lib/libnccl.so.2:"),
            "{error}"
        );
    }
}

#[test]
fn only_the_ring_feature_demands_subnet_routing() {
    let home = Fake {
        strings: "",
        ..Fake::default()
    }
    .build();
    let loaded = Library::load_from(home.path());
    let refused = matches!(loaded, Err(LoadError::NoSubnetRouting { .. }));
    assert_eq!((refused, loaded.is_ok()), (RING, !RING), "{loaded:?}");
}

#[test]
fn the_environment_picks_the_library() {
    if let Some(expected) = env::var_os("EXPECTED_NCCL") {
        return assert_eq!(
            Library::locate(None).unwrap().canonicalize().unwrap(),
            expected
        );
    }
    let home = Fake::default().build();
    let built_with = BUILD_HOME.and_then(|home| Library::locate(Some(Path::new(home))).ok());
    let after_build_home = built_with.map_or(home.library(), |file| file.canonicalize().unwrap());
    for (variable, value, expected) in [
        ("NCCL_RS_LIBRARY", home.library(), home.library()),
        ("NCCL_HOME", home.path().into(), home.library()),
        ("LD_LIBRARY_PATH", home.path().join("lib"), after_build_home),
    ] {
        let done = Command::new(env::current_exe().unwrap())
            .args(["--exact", "load::the_environment_picks_the_library"])
            .env("NCCL_RS_LIBRARY", "")
            .env("NCCL_HOME", "")
            .env(variable, value)
            .env("EXPECTED_NCCL", expected)
            .output()
            .unwrap();
        assert!(
            String::from_utf8_lossy(&done.stdout).contains("ok. 1 passed"),
            "{variable}: {done:?}"
        );
    }
}

#[test]
fn version_codes_follow_nccls_formula() {
    for (code, text) in [
        (2804, "2.8.4"),
        (20906, "2.9.6"),
        (22809, "2.28.9"),
        (30000, "3.0.0"),
    ] {
        let version = Version::from_code(code);
        assert_eq!((version.code(), version.to_string().as_str()), (code, text));
    }
    assert!(Version::new(2, 9, 6) < Version::MINIMUM && Version::from_code(-1) < Version::MINIMUM);
}
