//! The first thing to run on a new cluster: two lines say that the ranks can meet and can add.
//!
//! `mpirun -np 2 -H a:1,b:1 smoke`, or under srun, torchrun or plain variables.

use nccl::{Communicator, ReduceOp};

fn main() -> anyhow::Result<()> {
    let comm = Communicator::from_env()?;
    let (rank, size) = (comm.rank(), comm.size());
    println!("rank {rank} of {size}: init OK");

    let stream = comm.context().default_stream();
    let mut data = stream.clone_htod(&[1u32; 1024])?;
    comm.all_reduce_in_place(&stream, &mut data, ReduceOp::Sum)?;
    comm.synchronize(&stream)?;
    anyhow::ensure!(
        stream.clone_dtoh(&data)? == [size as u32; 1024],
        "the sums are wrong"
    );
    println!("rank {rank} of {size}: all_reduce OK");
    Ok(comm.close()?)
}
