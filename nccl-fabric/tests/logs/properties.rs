//! Properties over seeded random input.

use nccl_fabric::logs::Reader;
use nccl_fabric::results::{Collective, Report};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::support::*;

fn seeded() -> ProptestConfig {
    ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// Whatever `text` is, what is made of it can be stored and opened again.
fn is_stored_whole(text: &[u8]) {
    let mut reader = Reader::new();
    let _ = reader.read(text);
    let report = reader.finish().into_report();
    assert_eq!(
        Report::from_json(&report.to_json()).unwrap().to_json(),
        report.to_json()
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn inference_is_right_or_silent(
        collective in select(Collective::ALL),
        ranks in 1..=96usize,
        bytes in 2048..1u64 << 35,
        algbw in 0.01..3000.0,
        checked: bool,
    ) {
        prop_assume!(collective != Collective::Hypercube || ranks.is_power_of_two());
        let text = row(collective, ranks, bytes, algbw);
        let (columns, halves) = text.split_at(52);
        let halves = if checked { halves.to_owned() } else { halves.replace("       0", "    N/A") };
        let run = only_run(&format!("{columns}{halves}"));
        prop_assert!(run.collective.is_none_or(|found| found == collective), "{:?}: {text}", run.collective);
        prop_assert!(run.ranks.is_none_or(|found| found == ranks), "{:?}: {text}", run.ranks);
    }

    #[test]
    fn a_row_survives_any_wrap(
        collective in select(Collective::ALL),
        bytes in 64..1u64 << 35,
        algbw in 0.01..900.0,
        width in 37..118usize,
        label in select(&["", "> ", "[1,0]<stdout>:"][..]),
    ) {
        let text = row(collective, 2, bytes, algbw);
        for wrapped in [cut_at(&text, width), folded_at(&text, width)] {
            let labelled = each_line(&wrapped, |line| format!("{label}{line}"));
            prop_assert_eq!(only_run(&labelled).rows, only_run(&text).rows, "{}", labelled);
        }
    }

    #[test]
    fn damaged_text_causes_no_panic(
        sample in select(&[HEALTHY, RING, include_str!("samples/schema-1.json"), include_str!("samples/nccl-tests.json")][..]),
        edits in prop::collection::vec((any::<Index>(), 0..40usize, "[ \n0-9é€:.\\[\\]#<>&;be-]{0,24}"), 1..12),
    ) {
        let mut text = sample.as_bytes().to_vec();
        for (at, length, new) in edits {
            let at = at.index(text.len());
            text.splice(at..text.len().min(at + length), new.bytes());
        }
        is_stored_whole(&text);
    }

    #[test]
    fn random_bytes_are_never_healthy(bytes in prop::collection::vec(any::<u8>(), 0..600)) {
        prop_assert!(Reader::new().read(&bytes[..]).is_err());
    }
}
