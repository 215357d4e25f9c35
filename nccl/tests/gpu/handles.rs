//! Operations on the side stream.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake};
use std::time::Duration;

use nccl::ReduceOp::Sum;
use nccl::{Buffer, Communicator, Error, Graph, Op, Pending, Registration, Window};

use crate::rig::{Rig, long_kernel, read, sum};

/// The smallest executor: it sleeps until it is woken, so a lost wake-up hangs the test.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(std::thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (
        Arc::new(Unpark(std::thread::current())).into(),
        pin!(future),
    );
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => std::thread::park(),
        }
    }
}

const _: () = {
    const fn shareable<T: Send + Sync>() {}
    shareable::<(
        Communicator,
        Error,
        Graph,
        Buffer<u8>,
        Pending<Buffer<u8>>,
        Registration,
        Window,
    )>();
};

on_both! {
    fn a_stream_a_thread_and_a_task_can_wait(rig) {
        rig.each(2, |comm, stream| {
            let compute = long_kernel(&stream);
            let start = |value| {
                // The input is written only after a while, which the side stream must wait for.
                let (mut input, source) = (Buffer::zeros(&stream, 9).unwrap(), stream.clone_htod(&[value; 9]).unwrap());
                let output = stream.alloc_zeros::<i32>(9).unwrap();
                compute(Duration::from_millis(100));
                stream.memcpy_dtod(&source, &mut input).unwrap();
                comm.spawn(&stream, (input, output), |(input, output)| Op::all_reduce(&*input, output, Sum)).unwrap()
            };
            assert_eq!(read(&comm, &stream, &start(1).join(&stream).unwrap().1), [2; 9]);
            assert_eq!(read(&comm, &stream, &start(2).wait().unwrap().1), [4; 9]);
            let (first, second) = (start(3), start(4));
            let (second, first) = block_on(async { (second.await.unwrap(), first.await.unwrap()) });
            assert_eq!((read(&comm, &stream, &first.1), read(&comm, &stream, &second.1)), (vec![6; 9], vec![8; 9]));

            drop(start(5));
            std::mem::forget(start(6));
            assert_eq!(sum(&comm, &stream, 1).unwrap(), 2);
        });
    }

    fn the_callers_stream_goes_on_and_a_failure_wakes_the_task(rig) {
        rig.each(2, |comm, stream| {
            sum(&comm, &stream, 1).unwrap();
            let job = comm.job().unwrap();
            if comm.rank() == 0 {
                let data = stream.alloc_zeros::<i32>(33).unwrap();
                let pending = comm.spawn(&stream, data, |data| Op::all_reduce_in_place(data, Sum)).unwrap();
                comm.synchronize(&stream).unwrap();
                assert!(!pending.is_finished().unwrap());
                comm.set_timeout(Some(Duration::from_secs(1)));
                assert_eq!(block_on(pending).unwrap_err().ranks(), [1]);
            }
            job.barrier(None).unwrap();
        });
    }
}

#[test]
fn threads_can_share_a_communicator() {
    Rig::StandIn.each(2, |comm, _| {
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    let stream = comm.context().new_stream().unwrap();
                    (0..25).for_each(|_| assert_eq!(sum(&comm, &stream, 3).unwrap(), 6));
                });
            }
        });
        assert_eq!(comm.flight_record().entered, 100);
    });
}
