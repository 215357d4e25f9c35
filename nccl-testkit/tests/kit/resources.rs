//! Memory, registration, parameters and the smaller calls.

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use cudarc::driver::result;
use nccl_sys::*;
use nccl_testkit::{counts, hold};

use crate::rig::*;

#[test]
fn nccl_memory_registers_and_is_counted() {
    threads(1, &[], |me| {
        let (mut memory, mut handle, mut window, mut start) =
            (null_mut(), null_mut(), null_mut(), null_mut());
        ok!(ncclMemAlloc(&mut memory, 100));
        assert_eq!(counts().unwrap().bytes, 100);
        assert_ne!(
            raw!(ncclCommRegister(me.comm(), memory, 101, &mut handle)),
            OK
        );
        ok!(ncclCommRegister(me.comm(), memory, 100, &mut handle));
        ok!(ncclCommDeregister(me.comm(), handle));
        assert_ne!(raw!(ncclCommDeregister(me.comm(), handle)), OK);
        ok!(ncclCommWindowRegister(
            me.comm(),
            memory,
            100,
            &mut window,
            0
        ));
        ok!(ncclWinGetUserPtr?(me.comm(), window, &mut start));
        assert_eq!(start, memory);
        ok!(ncclMemFree(memory));
        assert_ne!(raw!(ncclMemFree(memory)), OK);
        assert_eq!(counts().unwrap().allocations, 0);
    });
}

#[test]
fn pool_memory_is_freed_in_stream_order() {
    alone(&[], || {
        let stream = stream_on(0);
        // SAFETY: device 0 exists.
        let pool = unsafe { result::device::get_default_mem_pool(0) }.unwrap();
        // SAFETY: the pool and the stream are live.
        let memory =
            unsafe { result::mem_pool::alloc_async(pool, 64, stream.cu_stream()) }.unwrap();
        let busy = hold(stream.cu_stream()).unwrap();
        // SAFETY: nothing else uses the allocation.
        unsafe { result::free_async(memory, stream.cu_stream()) }.unwrap();
        assert_eq!(counts().unwrap().bytes, 64);
        drop(busy);
        stream.synchronize().unwrap();
        assert_eq!(counts().unwrap().bytes, 0);
    });
}

#[test]
fn a_device_scalar_is_read_when_the_collective_runs() {
    threads(1, &[], |me| {
        let (mut scalar, data, mut scaled) = (me.put(&[0.0]), me.put(&[2.0]), SUM);
        let residence = ncclScalarResidence_t::ncclScalarDevice;
        ok!(ncclRedOpCreatePreMulSum(
            &mut scaled,
            at(&scalar),
            F32,
            residence,
            me.comm()
        ));
        let busy = hold(me.on()).unwrap();
        me.stream.memcpy_htod(&[5.0], &mut scalar).unwrap();
        let launched = me.stream.context().new_event(None).unwrap();
        let mut config = ncclCollConfig_t::initializer();
        config.launchCompletionEvent = launched.cu_event().cast();
        ok!(ncclAllReduceConfig?(
            at(&data),
            at(&data),
            1,
            F32,
            scaled,
            me.comm(),
            me.on(),
            &config
        ));
        assert_eq!(launched.try_is_complete(), Ok(false));
        drop(busy);
        assert_eq!(me.get(&data), [10.0]);
    });
}

#[test]
fn a_simulated_group_moves_nothing() {
    threads(2, &[], |me| {
        let (buffer, mut estimate) = (me.put(&[1.0]), ncclSimInfo_t::initializer());
        ok!(ncclGroupStart());
        assert_eq!(me.start_sum(&buffer), OK);
        ok!(ncclGroupSimulateEnd(&mut estimate));
        assert!(estimate.estimatedTime > 0.0);
        assert_eq!(me.get(&buffer), [1.0]);
    });
}

#[test]
fn parameters_show_the_environment() {
    alone(&[("NCCL_RUNTIME_CONNECT", "1")], || {
        let (mut handle, mut number, mut text) = (null_mut(), 0, null());
        ok!(ncclParamBind?(
            &mut handle,
            c"NCCL_RUNTIME_CONNECT".as_ptr()
        ));
        ok!(ncclParamGetI64?(handle, &mut number));
        assert_eq!(number, 1);
        ok!(ncclParamGetParameter?(
            c"NCCL_SOCKET_IFNAME".as_ptr(),
            &mut text,
            &mut 0
        ));
        // SAFETY: the string lasts until this thread's next call of that function.
        assert_eq!(unsafe { CStr::from_ptr(text) }, c"lo");
        assert_ne!(
            raw!(ncclParamBind?(&mut handle, c"NCCL_ABSENT".as_ptr())),
            OK
        );
    });
}

#[test]
fn ranks_with_different_keys_do_not_meet() {
    let (ranks, _scratch) = job(2);
    ranks.test(|me| {
        let mut config = ncclEncryptionConfig_t::initializer();
        (config.mode, config.psk) = (1, [c"one", c"two"][me.rank].as_ptr());
        ok!(ncclSetEncryption?(&config));
        let (_stream, id) = (
            stream_on(me.rank),
            share("id", (me.rank == 0).then(unique_id)),
        );
        let status = raw!(ncclCommInitRank(&mut null_mut(), 2, id, me.rank as i32));
        assert_eq!(status, ncclResult_t::ncclRemoteError);
    });
}
