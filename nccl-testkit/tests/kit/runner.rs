//! The runner, and the files that it hands to its ranks.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use nccl_testkit::Ranks;

use crate::rig::eventually;

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}

#[test]
fn each_rank_gets_its_place_and_its_output_is_kept() {
    let script = "echo $RANK/$WORLD_SIZE $LOCAL_RANK $MASTER_ADDR:$MASTER_PORT $EXTRA; echo oops >&2; exit $RANK";
    let running = Ranks::new(2)
        .env("EXTRA", "a")
        .env_for(1, "EXTRA", "b")
        .spawn(&shell(script))
        .unwrap();
    let port = running.port();
    let outcome = running.wait().unwrap();
    assert_eq!(
        outcome.ranks[0].stdout,
        format!("0/2 0 127.0.0.1:{port} a\n")
    );
    assert_eq!(
        outcome.ranks[1].stdout,
        format!("1/2 1 127.0.0.1:{port} b\n")
    );
    assert_eq!(
        (outcome.ranks[1].status.code(), outcome.success()),
        (Some(1), false)
    );
    assert!(outcome.to_string().contains("[1] oops"));
}

#[test]
fn ranks_that_share_a_real_gpu_look_like_hosts_and_get_no_stand_in() {
    let script = shell("echo $NCCL_HOSTID $NCCL_SOCKET_IFNAME $LOCAL_RANK $NCCL_RS_LIBRARY");
    let outcome = Ranks::new(2)
        .real_gpu()
        .share_gpu()
        .spawn(&script)
        .unwrap()
        .wait()
        .unwrap();
    let inherited = std::env::var("NCCL_RS_LIBRARY").unwrap_or_default();
    assert_eq!(
        outcome.ranks[1].stdout.trim(),
        format!("rank-1 lo 0 {inherited}").trim()
    );
}

#[test]
fn the_deadline_ends_a_job_that_hangs() {
    let ranks = Ranks::new(1).deadline(Duration::from_millis(100));
    let outcome = ranks.spawn(&shell("sleep 600")).unwrap().wait().unwrap();
    assert!(outcome.timed_out && outcome.ranks[0].unfinished && !outcome.success());
}

#[test]
fn ranks_can_be_stopped_and_killed_and_their_children_end_too() {
    let running = Ranks::new(2)
        .spawn(&shell("sleep 600 & echo $! started; wait"))
        .unwrap();
    (0..2).for_each(|rank| running.wait_for_output(rank, "started").unwrap());
    let state = |id: &str| {
        let stat = std::fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
        stat.rsplit_once(") ")?.1.chars().next()
    };
    running.stop(0).unwrap();
    eventually(|| state(&running.id(0).unwrap().to_string()) == Some('T'));
    running.kill(1).unwrap();
    assert!(running.kill(2).is_err());
    let outcome = running.wait_for(&[1]).unwrap();
    assert_eq!(outcome.ranks[1].status.signal(), Some(9));
    for rank in &outcome.ranks {
        eventually(|| {
            matches!(
                state(rank.stdout.split(' ').next().unwrap()),
                None | Some('Z')
            )
        });
    }
}

#[test]
#[should_panic(expected = "rank 1 is unwell")]
fn a_failing_rank_fails_the_test_and_ends_the_others() {
    Ranks::new(2).test(|me| {
        assert!(me.rank == 0, "rank {} is unwell", me.rank);
        std::thread::sleep(Duration::MAX);
    });
}

#[test]
fn a_rank_cannot_pass_by_running_nothing() {
    if nccl_testkit::rank().is_none() {
        let panic = std::panic::catch_unwind(|| Ranks::new(1).test(|_| ())).unwrap_err();
        assert!(
            panic
                .downcast_ref::<String>()
                .unwrap()
                .contains("did not reach this call")
        );
    }
}

#[test]
fn a_damaged_library_is_replaced_and_an_open_folder_is_refused() {
    let parent = tempfile::tempdir().unwrap();
    let library = || nccl_testkit::env_in(parent.path()).map(|variables| variables[1].1.clone());
    let path = library().unwrap();
    let whole = std::fs::read(&path).unwrap();
    std::fs::write(&path, "cut short").unwrap();
    assert!(std::fs::read(library().unwrap()).unwrap() == whole);
    let folder = Path::new(&path).parent().unwrap();
    std::fs::set_permissions(folder, std::fs::Permissions::from_mode(0o777)).unwrap();
    assert!(
        library()
            .unwrap_err()
            .to_string()
            .contains("NCCL_TESTKIT_DIR")
    );
}
