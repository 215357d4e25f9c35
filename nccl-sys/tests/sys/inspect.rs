use std::fs;

use nccl_sys::{GpuCode, Version, inspect};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::fake::{Fake, PTX, SASS, fatbin};

#[test]
fn finds_the_version_and_the_patches() {
    for (strings, routing, switchless) in [
        ("", false, false),
        ("NCCL_IB_SUBNET_AWARE_ROUTING", true, false),
        ("NCCL_SWITCHLESS_RING_ONLY", false, true),
    ] {
        let found = inspect(
            &Fake {
                strings,
                ..Fake::default()
            }
            .build()
            .library(),
        )
        .unwrap();
        assert_eq!(found.version(), Some(Version::new(2, 28, 3)));
        assert_eq!(
            (found.has_subnet_routing(), found.has_switchless_patch()),
            (routing, switchless)
        );
        assert_eq!(found.runs_on(121), None);
    }
}

#[test]
fn knows_which_code_runs_on_a_gb10() {
    for (entry, name, runs) in [
        ((SASS, 121, 0), "sm_121", true),
        ((SASS, 120, 0), "sm_120", true),
        ((SASS, 90, 0), "sm_90", false),
        ((PTX, 90, 0), "compute_90", true),
        ((PTX, 130, 0), "compute_130", false),
        ((SASS, 120, 1 << 20), "sm_120a", false),
        ((PTX, 120, 1 << 21), "sm_120f", true),
        ((PTX, 100, 1 << 21), "sm_100f", false),
    ] {
        let padded = [
            fatbin(&[(SASS, 75, 0)]),
            vec![0; 8],
            fatbin(&[(SASS, 75, 0), entry]),
        ]
        .concat();
        let found = inspect(
            &Fake {
                fatbin: padded,
                ..Fake::default()
            }
            .build()
            .library(),
        )
        .unwrap();
        let [GpuCode::Sass(75), code] = found.gpu_code() else {
            panic!("{found:?}")
        };
        assert_eq!(
            (code.to_string().as_str(), found.runs_on(121)),
            (name, Some(runs))
        );
    }
}

#[test]
fn damage_gives_an_error_or_an_answer_and_never_a_panic() {
    let code = fatbin(&[(SASS, 90, 0), (PTX, 90, 0)]);
    let home = Fake {
        fatbin: code.clone(),
        ..Fake::default()
    }
    .build();
    assert!(inspect(home.path()).is_err());
    let whole = fs::read(home.library()).unwrap();
    let at = whole
        .windows(code.len())
        .position(|bytes| bytes == code)
        .unwrap();
    // The file's header, the GPU code, and the table of sections at the end.
    let place = prop_oneof![
        0..64usize,
        at..at + code.len(),
        whole.len() - 1500..whole.len()
    ];
    let damage =
        proptest::collection::vec((place, prop_oneof![Just(0), Just(255), any::<u8>()]), 1..12);
    let config = Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&(damage, 0..whole.len()), |(damage, cut)| {
        let mut bytes = whole.clone();
        damage.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        fs::write(home.library(), &bytes)?;
        if let Ok(found) = inspect(&home.library()) {
            prop_assert!(found.gpu_code().is_sorted());
        }
        fs::write(home.library(), &whole[..cut])?;
        prop_assert!(inspect(&home.library()).is_err());
        Ok(())
    });
    outcome.unwrap();
}
