//! Passes a block round the ring of ranks, on a side stream.

use nccl::{Communicator, Op};

fn main() -> anyhow::Result<()> {
    let comm = Communicator::from_env()?;
    let (rank, size) = (comm.rank(), comm.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let stream = comm.context().default_stream();
    let outgoing = stream.clone_htod(&[rank as u32; 1024])?;
    let incoming = stream.alloc_zeros::<u32>(1024)?;

    // Every rank sends, so each send is grouped with the receive that lets its neighbour's finish.
    let pending = comm.spawn(&stream, (outgoing, incoming), |(outgoing, incoming)| {
        Op::send(&*outgoing, next).and(Op::recv(incoming, previous))
    })?;
    // Kernels queued on `stream` here would run beside the transfer.
    let (_, incoming) = pending.wait()?;

    anyhow::ensure!(
        stream.clone_dtoh(&incoming)? == [previous as u32; 1024],
        "the wrong block came"
    );
    println!("rank {rank} received rank {previous}'s block");
    Ok(comm.close()?)
}
