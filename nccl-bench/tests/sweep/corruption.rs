//! Wrong data is caught, located and fatal.

use nccl_fabric::FindingId;
use nccl_fabric::results::{Collective, Outcome};

use crate::{bench, expect};

/// The out-of-place all-gather's wrong elements and the first of them. Its calls are: one checked,
/// one untimed, three timed.
fn caught(fault: &str) -> (u64, String) {
    let mut command = bench("all-gather --np 2 -b 1K -e 1K -w 0 -n 3 --json");
    let report = expect(7, command.env("NCCL_TESTKIT_FAULT", fault)).report();
    assert_eq!(
        (report.runs[0].verdict.result, &report.findings[0].id),
        (Outcome::Fail, &FindingId::WrongData)
    );
    let row = &report.runs[0].rows[0];
    assert_eq!(row.in_place.as_ref().unwrap().wrong, Some(0));
    let measurement = row.out_of_place.as_ref().unwrap();
    let first = measurement.first_bad.as_ref().unwrap().to_string();
    (
        measurement.wrong.unwrap(),
        first.split(':').next().unwrap().to_owned(),
    )
}

#[test]
fn one_wrong_element_is_named_with_its_rank() {
    assert_eq!(
        caught("corrupt,rank=1,call=1"),
        (1, "rank 1, element 128".into())
    );
}

#[test]
fn an_output_that_was_never_written_is_all_wrong() {
    assert_eq!(
        caught("unwritten,rank=0,call=1"),
        (256, "rank 0, element 0 (still holds the poison)".into())
    );
}

#[test]
fn an_overrun_hits_the_guard_band() {
    assert_eq!(
        caught("overrun,rank=1,call=1"),
        (1, "rank 1, element 0 (guard band after the buffer)".into())
    );
}

#[test]
fn the_timed_run_is_checked_too() {
    assert_eq!(
        caught("corrupt,rank=1,call=5"),
        (1, "rank 1, element 128 (after the timed run)".into())
    );
    let skipped = [3, 4, 5]
        .map(|call| format!("unwritten,rank=1,call={call}"))
        .join(";");
    assert_eq!(caught(&skipped).0, 256);
}

#[test]
fn all_eleven_notice_and_the_footer_says_so() {
    for collective in Collective::ALL {
        let mut command = bench(&format!("{collective} -g 2 -r 1 -b 1K -e 1K -n 1"));
        let printed = expect(7, command.env("NCCL_TESTKIT_FAULT", "corrupt,rank=1"));
        let row = &printed.says(" FAILED\n").says("[wrong-data]").rows()[0];
        assert_eq!(row[row.len() - 5], "1", "{collective}");
    }
}

#[test]
fn nothing_is_claimed_without_a_check() {
    let printed = expect(
        0,
        bench("all-reduce -g 2 -b 1K -e 1K -c 0").env("NCCL_TESTKIT_FAULT", "corrupt"),
    );
    assert_eq!([printed.rows()[0][8], printed.rows()[0][12]], ["N/A"; 2]);
}

mod compiler {
    #[test]
    #[ignore = "needs a C compiler for this target"]
    fn every_corruption_is_caught() {
        let variables = nccl_testkit::env().unwrap();
        let (_, library) = variables
            .iter()
            .find(|(name, _)| name == "NCCL_RS_LIBRARY")
            .unwrap();
        crate::inject::every_corruption_is_caught(crate::bench(""), library.as_ref());
    }
}
