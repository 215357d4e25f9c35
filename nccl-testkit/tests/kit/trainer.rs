use nccl::{Communicator, ReduceOp};
use nccl_testkit::Ranks;

fn average(comm: &Communicator, gradient: f32) -> nccl::Result<Vec<f32>> {
    let stream = comm.context().default_stream();
    let mut gradients = stream.clone_htod(&[gradient; 4])?;
    comm.all_reduce_in_place(&stream, &mut gradients, ReduceOp::Avg)?;
    comm.synchronize(&stream)?;
    Ok(stream.clone_dtoh(&gradients)?)
}

#[test]
fn gradients_are_averaged() {
    Ranks::new(2).test(|me| {
        let comm = Communicator::from_env().unwrap();
        assert_eq!(average(&comm, me.rank as f32).unwrap(), [0.5; 4]);
    });
}

#[test]
fn a_dead_rank_is_named() {
    if nccl_testkit::rank().is_some() {
        let comm = Communicator::from_env().unwrap();
        println!("training");
        let error = std::iter::repeat_with(|| average(&comm, 1.0)).find_map(Result::err);
        assert_eq!(error.unwrap().ranks(), [1]);
        return;
    }
    let job = Ranks::new(2).spawn_test().unwrap();
    job.wait_for_output(0, "training").unwrap();
    job.kill(1).unwrap();
    let outcome = job.wait().unwrap();
    assert!(outcome.ranks[0].status.success(), "{outcome}");
}
