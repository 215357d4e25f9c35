//! Captures an all-reduce in a CUDA graph once, and replays it on new inputs.

use nccl::{Buffer, Communicator, Graph, ReduceOp};

fn main() -> anyhow::Result<()> {
    let comm = Communicator::from_env()?;
    let stream = comm.context().new_stream()?;
    let mut input = Buffer::<u32>::zeros(&stream, 1024)?;
    let mut output = Buffer::<u32>::zeros(&stream, 1024)?;

    let mut graph = Graph::capture(&stream, || {
        comm.all_reduce(&stream, &input, &mut output, ReduceOp::Sum)
    })?;
    for step in 1..=5 {
        stream.memcpy_htod(&[step; 1024], &mut input)?;
        graph.launch()?;
        comm.synchronize(&stream)?;
        let expected = step * comm.size() as u32;
        anyhow::ensure!(
            stream.clone_dtoh(&output)? == [expected; 1024],
            "replay {step} is wrong"
        );
    }
    println!("rank {}: 5 replays OK", comm.rank());
    drop(graph);
    Ok(comm.close()?)
}
