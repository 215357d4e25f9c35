use std::sync::Arc;

use cudarc::driver::CudaStream;
use nccl::Communicator;

#[test]
fn two_ranks_gather_on_the_applications_own_cudarc() {
    nccl_testkit::Ranks::new(2).test(|_| {
        let comm = Communicator::from_env().unwrap();
        let stream: Arc<CudaStream> = comm.context().default_stream();
        let mine = stream.clone_htod(&[comm.rank() as f32 + 1.0; 2]).unwrap();
        let mut all = stream.alloc_zeros::<f32>(4).unwrap();
        comm.all_gather(&stream, &mine, &mut all).unwrap();
        comm.synchronize(&stream).unwrap();
        assert_eq!(stream.clone_dtoh(&all).unwrap(), [1.0, 1.0, 2.0, 2.0]);
    });
}
