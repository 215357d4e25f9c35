//! Capture and replay.

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use nccl::ReduceOp::Sum;
use nccl::{Buffer, Communicator, Error, Graph, Op};

use crate::rig::{Rig, assert_says, read, sum};

on_both! {
    fn a_graph_outlives_its_input_and_its_communicator(rig) {
        rig.each(2, |comm, stream| {
            let (rank, other) = (comm.rank() as i32, 1 - comm.rank());
            let input = Buffer::from_slice(&comm.context().default_stream(), &[rank + 1; 99]).unwrap();
            let (mut total, mut swapped) = (Buffer::from_slice(&stream, &[1; 99]).unwrap(), Buffer::<i32>::zeros(&stream, 99).unwrap());
            let mut graph = Graph::capture(&stream, || {
                comm.run(&stream, Op::send(&input, other).and(Op::recv(&mut swapped, other)))?;
                comm.all_reduce_in_place(&stream, &mut total, Sum)
            })
            .unwrap();
            assert_eq!(read(&comm, &stream, &total), [1; 99]);
            drop(input);
            graph.launch().unwrap();
            assert_eq!(sum(&comm, &stream, 1).unwrap(), 2);
            comm.close().unwrap();
            graph.launch().and_then(|()| graph.launch()).unwrap();
            drop(graph);
            assert_eq!(stream.clone_dtoh(&total).unwrap(), [8; 99]);
            assert_eq!(stream.clone_dtoh(&swapped).unwrap(), [2 - rank; 99]);
        });
    }

    fn what_a_graph_could_not_keep_alive_is_refused(rig) {
        rig.each(1, |comm, stream| {
            let (mut slice, mut buffer) = (stream.alloc_zeros::<f32>(4).unwrap(), Buffer::<f32>::zeros(&stream, 4).unwrap());
            assert_says(Graph::capture(&stream, || comm.all_reduce_in_place(&stream, &mut slice, Sum)), "use a nccl::Buffer");
            assert_says(Graph::capture(&stream, || comm.synchronize(&stream)), "the stream is being captured");
            assert_says(Graph::capture(&stream, || Graph::capture(&stream, || Ok::<_, Error>(())).map(drop)), "already capturing");
            assert_says(Graph::capture(&comm.context().default_stream(), || Ok(())), "use `new_stream`");

            let side = comm.context().new_stream().unwrap();
            assert_says(Graph::capture(&stream, || comm.all_reduce_in_place(&side, &mut buffer, Sum)), "own stream is being captured");
            // SAFETY: the buffer outlives the view, and the operation is refused.
            let raw = unsafe { nccl::ViewMut::<f32>::from_raw(&stream, buffer.address(), 4) };
            assert_says(Graph::capture(&stream, || comm.all_reduce_in_place(&stream, raw, Sum)), "a raw view's memory");
            let graph = Graph::capture(&stream, || comm.all_reduce_in_place(&stream, &mut buffer, Sum)).unwrap();
            assert_says(comm.finalize(), "drop them first");
            drop(graph);

            stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
            assert_says(comm.all_reduce_in_place(&stream, &mut buffer, Sum), "not by Graph::capture");
            stream.end_capture(CUgraphInstantiate_flags(0)).unwrap();
            assert_eq!(sum(&comm, &stream, 7).unwrap(), 7);
        });
    }

    fn a_trusted_capture_of_the_programs_own_is_watched_too(rig) {
        // SAFETY: both ranks capture the same call, and the graph is dropped first.
        let builder = unsafe { Communicator::builder().trust_calls() };
        rig.each_with(2, builder, |comm, stream| {
            let mut data = Buffer::from_slice(&stream, &[1i32; 8]).unwrap();
            stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
            comm.all_reduce_in_place(&stream, &mut data, Sum).unwrap();
            let graph = stream.end_capture(CUgraphInstantiate_flags(0)).unwrap().unwrap();
            graph.launch().unwrap();
            assert_eq!(read(&comm, &stream, &data), [2; 8]);

            comm.set_timeout(Some(std::time::Duration::from_secs(1)));
            if comm.rank() == 0 {
                graph.launch().unwrap();
                stream.synchronize().unwrap();
                assert_says(comm.check(), "rank 0 waits in #1 all_reduce i32[8]");
                // Even a replay after the failure is released.
                graph.launch().unwrap();
                stream.synchronize().unwrap();
            }
            comm.job().unwrap().barrier(None).unwrap();
        });
    }
}

#[test]
fn ranks_that_replay_different_graphs_are_stopped() {
    Rig::StandIn.each(2, |comm, stream| {
        let mut graphs = [4, 400].map(|len| {
            let mut data = Buffer::<f32>::zeros(&stream, len).unwrap();
            Graph::capture(&stream, || {
                comm.all_reduce_in_place(&stream, &mut data, Sum)
            })
            .unwrap()
        });
        assert!(matches!(
            graphs[comm.rank()].launch(),
            Err(Error::Mismatch { .. })
        ));
    });
}

#[test]
fn a_panic_ends_the_capture() {
    Rig::StandIn.each(1, |comm, stream| {
        let capture = || Graph::capture::<Error>(&stream, || panic!("on purpose"));
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(capture)).is_err());
        assert_eq!(sum(&comm, &stream, 7).unwrap(), 7);
    });
}

#[test]
fn a_long_kernel_in_a_graph_of_transfers_does_not_count() {
    Rig::StandIn.each(2, |comm, stream| {
        let (compute, mut data) = (
            crate::rig::long_kernel(&stream),
            Buffer::from_slice(&stream, &[comm.rank() as u8]).unwrap(),
        );
        let capture = || {
            compute(std::time::Duration::from_secs(3));
            if comm.rank() == 1 {
                comm.send(&stream, &data, 0)
            } else {
                comm.recv(&stream, &mut data, 1)
            }
        };
        let mut graph = Graph::capture(&stream, capture).unwrap();
        comm.set_timeout(Some(std::time::Duration::from_secs(2)));
        graph.launch().unwrap();
        assert_eq!(read(&comm, &stream, &data), [1]);
    });
}
