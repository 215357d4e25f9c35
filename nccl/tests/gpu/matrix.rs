//! Every operation, type and reduction against a CPU reference.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream};
use nccl::Operation::*;
use nccl::{
    Communicator, DataType, Element, F8E4M3, F8E5M2, Group, Op, Operation, ReduceOp, Reduction,
    View, ViewMut, bf16, f16,
};
use nccl_testkit::Ranks;

use crate::rig::{Rig, read};

/// Elements on each side of every buffer, which must not change. Three also misaligns it.
const GUARD: usize = 3;
/// What guards and outputs hold at first. No result equals it.
const BLANK: f64 = 96.0;

trait Number: Element {
    /// Half the gap between neighbouring values near 1; zero for integers.
    const PRECISION: f64;
    const SIGNED: bool;
    fn from(value: f64) -> Self;
    fn to(self) -> f64;
}

macro_rules! numbers {
    ($($type:ty: $precision:expr, $signed:expr, $from:expr, $to:expr;)*) => {
        $(impl Number for $type {
            const PRECISION: f64 = $precision;
            const SIGNED: bool = $signed;
            fn from(value: f64) -> Self {
                $from(value)
            }
            fn to(self) -> f64 {
                $to(self)
            }
        })*

        /// Checks every type at `lengths`. With `fused`, a type's operations are one group.
        fn check_all(ranks: &[(Communicator, Arc<CudaStream>)], lengths: &[usize], fused: bool) {
            $(check::<$type>(ranks, lengths, fused);)*
        }
    };
}

numbers! {
    i8: 0.0, true, |v| v as i8, |v| v as f64;
    u8: 0.0, false, |v| v as u8, |v| v as f64;
    i32: 0.0, true, |v| v as i32, |v| v as f64;
    u32: 0.0, false, |v| v as u32, |v| v as f64;
    i64: 0.0, true, |v| v as i64, |v| v as f64;
    u64: 0.0, false, |v| v as u64, |v| v as f64;
    f16: 1.0 / 2048.0, true, f16::from_f64, f16::to_f64;
    bf16: 1.0 / 256.0, true, bf16::from_f64, bf16::to_f64;
    f32: 6e-8, true, |v| v as f32, |v| v as f64;
    f64: 1.2e-16, true, |v| v, |v| v;
    F8E4M3: 1.0 / 16.0, true, F8E4M3::from_f64, |v: F8E4M3| v.to_f64();
    F8E5M2: 1.0 / 8.0, true, F8E5M2::from_f64, |v: F8E5M2| v.to_f64();
}

#[derive(Clone, Copy, Debug)]
struct Case {
    /// `Send` stands for a ring of sends and receives, and `Recv` for a variable all-to-all.
    operation: Operation,
    in_place: bool,
    /// `None` is the pre-multiplied sum.
    op: Option<ReduceOp>,
    len: usize,
    size: usize,
    root: usize,
}

fn factor(rank: usize) -> f64 {
    1.0 + (rank + 1) as f64 % 2.0
}

impl Case {
    fn all(len: usize, size: usize) -> Vec<Self> {
        let ops = [
            ReduceOp::Sum,
            ReduceOp::Prod,
            ReduceOp::Max,
            ReduceOp::Min,
            ReduceOp::Avg,
        ]
        .map(Some);
        let mut cases = Vec::new();
        for operation in [
            AllReduce,
            ReduceScatter,
            Reduce,
            AllGather,
            Broadcast,
            Gather,
            Scatter,
            AllToAll,
            Send,
            Recv,
        ] {
            let reduces = matches!(operation, AllReduce | ReduceScatter | Reduce);
            for op in ops
                .into_iter()
                .chain([None])
                .take(if reduces { 6 } else { 1 })
            {
                for in_place in
                    [false, true]
                        .into_iter()
                        .take(if matches!(operation, AllToAll | Send | Recv) {
                            1
                        } else {
                            2
                        })
                {
                    cases.push(Self {
                        operation,
                        in_place,
                        op,
                        len,
                        size,
                        root: (cases.len() + len) % size,
                    });
                }
            }
        }
        cases
    }

    /// Element `index` of `rank`'s input. Every partial result is exact in every type: most ranks
    /// give the identity where the type is narrow or the values multiply.
    fn value<T: Number>(&self, rank: usize, index: usize) -> f64 {
        let hash = ((index * 8 + rank + 1) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        let sign = if T::SIGNED && hash & 64 != 0 && self.op != Some(ReduceOp::Avg) {
            -1.0
        } else {
            1.0
        };
        let chosen = (rank + index) % self.size < 2;
        let adds = matches!(self.operation, AllReduce | ReduceScatter | Reduce)
            && matches!(self.op, None | Some(ReduceOp::Sum | ReduceOp::Avg));
        match self.op {
            Some(ReduceOp::Prod) => {
                if chosen {
                    sign * (1 + hash % 2) as f64
                } else {
                    1.0
                }
            }
            _ if adds && size_of::<T>() == 1 => {
                if chosen {
                    sign * (1 + hash % 2) as f64
                } else {
                    0.0
                }
            }
            _ => sign * (1 + hash % 7) as f64,
        }
    }

    fn reduced<T: Number>(&self, index: usize) -> f64 {
        let values = (0..self.size).map(|rank| self.value::<T>(rank, index));
        match self.op {
            Some(ReduceOp::Sum) => values.sum(),
            Some(ReduceOp::Prod) => values.product(),
            Some(ReduceOp::Max) => values.fold(f64::MIN, f64::max),
            Some(ReduceOp::Min) => values.fold(f64::MAX, f64::min),
            Some(_) if T::PRECISION == 0.0 => (values.sum::<f64>() / self.size as f64).trunc(),
            Some(_) => values.sum::<f64>() / self.size as f64,
            None => values
                .enumerate()
                .map(|(rank, value)| value * factor(rank))
                .sum(),
        }
    }

    /// How many elements `from` sends `to` in the variable all-to-all; some pairs send none.
    fn share(&self, from: usize, to: usize) -> usize {
        self.len * ((2 * from + to + 1) % 3)
    }

    fn shares(&self, rank: usize) -> (Vec<usize>, Vec<usize>) {
        (0..self.size)
            .map(|peer| (self.share(rank, peer), self.share(peer, rank)))
            .unzip()
    }

    fn input<T: Number>(&self, rank: usize) -> Vec<f64> {
        let len = match self.operation {
            ReduceScatter | Scatter | AllToAll => self.len * self.size,
            Recv => self.shares(rank).0.iter().sum(),
            _ => self.len,
        };
        (0..len).map(|index| self.value::<T>(rank, index)).collect()
    }

    fn output<T: Number>(&self, rank: usize) -> Vec<f64> {
        let Self {
            len, size, root, ..
        } = *self;
        let from =
            |peer, start, len| (start..start + len).map(move |index| self.value::<T>(peer, index));
        match self.operation {
            Reduce if rank != root => vec![BLANK; len],
            Gather if rank != root => vec![BLANK; len * size],
            AllReduce | Reduce => (0..len).map(|index| self.reduced::<T>(index)).collect(),
            ReduceScatter => (0..len)
                .map(|index| self.reduced::<T>(rank * len + index))
                .collect(),
            AllGather | Gather => (0..size).flat_map(|peer| from(peer, 0, len)).collect(),
            Broadcast => from(root, 0, len).collect(),
            Scatter => from(root, rank * len, len).collect(),
            AllToAll => (0..size)
                .flat_map(|peer| from(peer, rank * len, len))
                .collect(),
            Send => from((rank + size - 1) % size, 0, len).collect(),
            _ => (0..size)
                .flat_map(|peer| {
                    from(
                        peer,
                        self.shares(peer).0[..rank].iter().sum(),
                        self.share(peer, rank),
                    )
                })
                .collect(),
        }
    }

    /// What the written buffer holds before and after.
    fn written<T: Number>(&self, rank: usize) -> (Vec<f64>, Vec<f64>) {
        let (input, output) = (self.input::<T>(rank), self.output::<T>(rank));
        let mut before = vec![BLANK; output.len()];
        if !self.in_place {
            return (before, output);
        }
        let own = rank * self.len..(rank + 1) * self.len;
        match self.operation {
            AllGather | Gather => before[own.clone()].copy_from_slice(&input),
            _ => before = input,
        }
        let mut after = before.clone();
        match self.operation {
            Reduce | Gather if rank != self.root => {}
            ReduceScatter | Scatter => after[own].copy_from_slice(&output),
            _ => after = output,
        }
        (before, after)
    }

    fn op<'a, T: Number>(&self, rank: usize, input: View<'a, T>, output: ViewMut<'a, T>) -> Op<'a> {
        let Self { size, root, .. } = *self;
        let op = self.op.map_or_else(
            || Reduction::pre_mul_sum(<T as Number>::from(factor(rank))),
            Reduction::from,
        );
        match (self.operation, self.in_place) {
            (AllReduce, false) => Op::all_reduce(input, output, op),
            (AllReduce, true) => Op::all_reduce_in_place(output, op),
            (ReduceScatter, false) => Op::reduce_scatter(input, output, op),
            (ReduceScatter, true) => Op::reduce_scatter_in_place(output, op),
            (Reduce, false) => Op::reduce(input, (rank == root).then_some(output), op, root),
            (Reduce, true) => Op::reduce_in_place(output, op, root),
            (AllGather, false) => Op::all_gather(input, output),
            (AllGather, true) => Op::all_gather_in_place(output),
            (Broadcast, false) => Op::broadcast((rank == root).then_some(input), output, root),
            (Broadcast, true) => Op::broadcast_in_place(output, root),
            (Gather, false) => Op::gather(input, Some(output), root),
            (Gather, true) => Op::gather_in_place(output, root),
            (Scatter, false) => Op::scatter(Some(input), output, root),
            (Scatter, true) => Op::scatter_in_place(output, root),
            (AllToAll, _) => Op::all_to_all(input, output),
            (Send, _) => {
                Op::send(input, (rank + 1) % size).and(Op::recv(output, (rank + size - 1) % size))
            }
            _ => {
                let (sends, receives) = self.shares(rank);
                Op::all_to_all_v(input, &sends, output, &receives)
            }
        }
    }
}

fn guarded(values: Vec<f64>) -> Vec<f64> {
    [vec![BLANK; GUARD], values, vec![BLANK; GUARD]].concat()
}

fn check<T: Number>(ranks: &[(Communicator, Arc<CudaStream>)], lengths: &[usize], fused: bool) {
    let size = ranks[0].0.size();
    for &len in lengths {
        let mut cases = Case::all(len, size);
        // NCCL has no such kernel; `refusals` covers the error.
        cases.retain(|case| {
            !(size == 1
                && case.op.is_none()
                && matches!(T::TYPE, DataType::F8E4M3 | DataType::F8E5M2))
        });
        for cases in cases.chunks(if fused { cases.len() } else { 1 }) {
            run::<T>(ranks, cases);
        }
    }
}

fn run<T: Number>(ranks: &[(Communicator, Arc<CudaStream>)], cases: &[Case]) {
    let mut runs = Vec::new();
    for (comm, stream) in ranks {
        let upload = |values| -> CudaSlice<T> {
            stream
                .clone_htod(
                    &guarded(values)
                        .into_iter()
                        .map(<T as Number>::from)
                        .collect::<Vec<_>>(),
                )
                .unwrap()
        };
        for case in cases {
            let (before, after) = case.written::<T>(comm.rank());
            runs.push((
                comm,
                stream,
                case,
                upload(case.input::<T>(comm.rank())),
                upload(before),
                guarded(after),
            ));
        }
    }
    let (mut group, alone) = (Group::new(), runs.len() == 1);
    for (comm, stream, case, input, output, _) in &mut runs {
        let (input, end) = (
            input.slice(GUARD..input.len() - GUARD),
            output.len() - GUARD,
        );
        let op = case.op(
            comm.rank(),
            input.into(),
            output.slice_mut(GUARD..end).into(),
        );
        if alone {
            comm.run(stream, op).unwrap()
        } else {
            group.push(comm, stream, op)
        }
    }
    group
        .launch()
        .unwrap_or_else(|error| panic!("{} {:?}: {error}", T::TYPE, cases[0]));
    for (comm, stream, case, _, output, expected) in &runs {
        let averaged = case.op == Some(ReduceOp::Avg) && case.size > 1;
        // NCCL multiplies by a rounded reciprocal, and rounds each product and partial sum.
        let roundings = 2 + if size_of::<T>() == 1 { 1 } else { case.size };
        let slack = if averaged {
            T::PRECISION * roundings as f64
        } else {
            0.0
        };
        for (index, (got, &want)) in read(comm, stream, output)
            .into_iter()
            .map(T::to)
            .zip(expected)
            .enumerate()
        {
            let right = got == want || (want != BLANK && (got - want).abs() <= slack * want.abs());
            assert!(
                right,
                "rank {} {} {case:?}: element {index} is {got}, not {want}",
                comm.rank(),
                T::TYPE
            );
        }
    }
}

fn in_processes(rig: Rig, size: usize) {
    // On this release, groups that mix a minimum with a maximum are issued in rounds.
    rig.ranks(size)
        .env("NCCL_TESTKIT_VERSION", "2.28.9")
        .test(|_| {
            let ranks = [crate::rig::join(Communicator::builder())];
            check_all(&ranks, &[0, 1, 301], true);
            check::<f32>(&ranks, &[7], false);
            check::<bf16>(&ranks, &[if rig == Rig::Gpu { 70_001 } else { 3001 }], true);
        });
}

fn in_one_process(rig: Rig, size: usize) {
    rig.one_process(size, |ranks| {
        check_all(&ranks, &[0, 1], true);
        check_all(&ranks, &[37], rig == Rig::StandIn);
        check::<f32>(&ranks, &[if rig == Rig::Gpu { 70_001 } else { 5 }], false);
    });
}

/// Reduce-scatters that scale, between ranks that each pose as a host: where NCCL may choose PAT.
fn scaled_scatters(ranks: Ranks) {
    fn check<T: Number>(ranks: &[(Communicator, Arc<CudaStream>)]) {
        for len in [1, 301, 20_001] {
            let mut cases = Case::all(len, ranks[0].0.size());
            // The more calls a group has, the likelier PAT is.
            run::<T>(ranks, &cases);
            cases.retain(|case| {
                case.operation == ReduceScatter && matches!(case.op, None | Some(ReduceOp::Avg))
            });
            cases.chunks(1).for_each(|alone| run::<T>(ranks, alone));
        }
    }
    ranks.share_gpu().test(|_| {
        let ranks = [crate::rig::join(Communicator::builder())];
        check::<i32>(&ranks);
        check::<f32>(&ranks);
    });
}

on_both! {
    fn one_rank(rig) {
        rig.each(1, |comm, stream| check_all(&[(comm, stream)], &[0, 1, 37, 1021], false));
    }

    fn two_processes(rig) {
        in_processes(rig, 2);
    }

    fn three_processes(rig) {
        in_processes(rig, 3);
    }

    fn two_ranks_in_one_process(rig) {
        in_one_process(rig, 2);
    }

    fn three_ranks_in_one_process(rig) {
        in_one_process(rig, 3);
    }

    fn eight_ranks_in_one_process(rig) {
        in_one_process(rig, 8);
    }

    fn one_rank_keeps_the_tail_that_old_releases_drop(rig) {
        rig.ranks(1).env("NCCL_TESTKIT_VERSION", "2.28.9").test(|_| {
            let ranks = [crate::rig::join(Communicator::builder())];
            // Lengths whose share of each thread block is a whole number of 16-byte packs, with some over.
            for len in [4097, 8194, 131_072 + 31] {
                let cases = Case::all(len, 1).into_iter().filter(|case| case.operation == AllReduce);
                run::<f32>(&ranks, &cases.filter(|case| matches!(case.op, None | Some(ReduceOp::Avg))).collect::<Vec<_>>());
            }
        });
    }

    fn a_reduce_scatter_across_hosts_scales(rig) {
        scaled_scatters(rig.ranks(2));
    }

    fn a_reduce_scatter_scales_when_a_variable_limits_the_choice(rig) {
        scaled_scatters(rig.ranks(3).env("NCCL_PROTO", "Simple"));
    }

    fn a_non_blocking_reduce_scatter_scales(rig) {
        scaled_scatters(rig.ranks(2).env("NCCL_PROTO", "Simple").env("NCCL_COMM_BLOCKING", "0"));
    }

    fn a_non_blocking_communicator_gives_the_same_results(rig) {
        rig.ranks(2).env("NCCL_COMM_BLOCKING", "0").test(|_| {
            let ranks = [crate::rig::join(Communicator::builder())];
            check::<i32>(&ranks, &[5], false);
            let [(comm, stream)] = ranks;
            let child = comm.split(Some(0), 0).unwrap().unwrap();
            assert_eq!(crate::rig::sum(&child, &stream, 4).unwrap(), 8);
            child.close().and(comm.close()).unwrap();
        });
    }
}
