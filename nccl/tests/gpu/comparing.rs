//! Calls that differ across ranks.

use nccl::ReduceOp::{Max, Sum};
use nccl::{Buffer, Communicator, Error, Group, Op};

use crate::rig::{Rig, assert_says, read, sum};

on_both! {
    fn the_odd_rank_is_named_before_anything_runs(rig) {
        rig.each_with(3, Communicator::builder().compare_calls(true), |parent, stream| {
            let expected = [
                "rank 1 called all_reduce f32[8]; ranks 0 and 2 called all_reduce f32[16]",
                "rank 1 called all_reduce i32[16]; ranks 0 and 2 called all_reduce f32[16]",
                "rank 1 called all_reduce f32[16] max; ranks 0 and 2 called all_reduce f32[16]",
                "rank 1 called broadcast f32[16] root 0; ranks 0 and 2 called all_reduce f32[16]",
                "rank 1 called broadcast f32[16] root 1; ranks 0 and 2 called broadcast f32[16] root 0",
            ];
            for (case, expected) in expected.into_iter().enumerate() {
                let comm = parent.split(Some(0), 0).unwrap().unwrap();
                let mut data = Buffer::from_slice(&stream, &[1f32; 16]).unwrap();
                let view = data.slice_mut(..).unwrap();
                let op = match (case, comm.rank() == 1) {
                    (0, true) => Op::all_reduce_in_place(view.slice(..8).unwrap(), Sum),
                    (1, true) => Op::all_reduce_in_place(view.cast::<i32>().unwrap(), Sum),
                    (2, true) => Op::all_reduce_in_place(view, Max),
                    (3, true) | (4, false) => Op::broadcast_in_place(view, 0),
                    (4, true) => Op::broadcast_in_place(view, 1),
                    _ => Op::all_reduce_in_place(view, Sum),
                };
                let error = comm.run(&stream, op).unwrap_err();
                assert_eq!(error.to_string(), format!("rank {}: calls differ: {expected}", comm.rank()));
                assert_eq!(error.ranks(), [1]);
                assert_eq!(read(&parent, &stream, &data), [1.0; 16]);
                assert!(matches!(comm.check(), Err(Error::Mismatch { .. })));
            }
            assert_eq!(sum(&parent, &stream, 1).unwrap(), 3);
        });
    }

    fn a_receive_is_compared_with_its_send(rig) {
        // One rank's asking is enough.
        rig.ranks(2).env_for(0, "NCCL_RS_COMPARE_CALLS", "1").test(|me| {
            let (comm, stream) = crate::rig::join(Communicator::builder());
            let mut data = stream.alloc_zeros::<u8>(100 - me.rank).unwrap();
            let queued = if me.rank == 0 { comm.send(&stream, &data, 1) } else { comm.recv(&stream, &mut data, 0) };
            assert_says(
                queued.and_then(|()| comm.barrier(&stream)),
                "rank 0 called send u8[100] to rank 1; rank 1 called recv u8[99] from rank 0",
            );
        });
    }
}

#[test]
fn ranks_that_share_a_process_always_compare() {
    Rig::StandIn.one_process(2, |ranks| {
        let mut buffers: Vec<_> = ranks
            .iter()
            .map(|(comm, stream)| stream.alloc_zeros::<f32>(4 + comm.rank()).unwrap())
            .collect();
        let mut group = Group::new();
        for ((comm, stream), buffer) in ranks.iter().zip(&mut buffers) {
            group.push(comm, stream, Op::all_reduce_in_place(buffer, Sum));
        }
        assert_eq!(group.launch().unwrap_err().ranks(), [0, 1]);
    });
}

#[test]
fn a_mismatch_fails_every_communicator_of_its_group() {
    Rig::StandIn.each_with(
        2,
        Communicator::builder().compare_calls(true),
        |first, stream| {
            let second = first.split(Some(0), 0).unwrap().unwrap();
            let [mut same, mut odd] =
                [4, 4 + first.rank()].map(|len| stream.alloc_zeros::<u8>(len).unwrap());
            let mut group = Group::new();
            group.push(&first, &stream, Op::all_reduce_in_place(&mut same, Sum));
            group.push(&second, &stream, Op::all_reduce_in_place(&mut odd, Sum));
            assert_says(group.launch(), "calls differ");
            assert_says(first.check(), "calls differ");
        },
    );
}
