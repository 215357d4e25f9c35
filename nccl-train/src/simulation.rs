//! Every rank's schedule run on the CPU, in one thread. Tests hold the error bound against it,
//! and it against the GPU. It is not part of the crate's stable interface.

use std::ops::Range;

use crate::{
    Config, Parameter, Result, Wire,
    config::GROUP,
    plan::Plan,
    reference,
    schedule::{Form, Kernel, Schedule, Sum, Transfer},
};

/// One vector for each parameter.
pub type Tensors = Vec<Vec<f32>>;

/// A whole job's exchange, with the residuals that it carries from step to step.
#[derive(Debug)]
pub struct Simulation {
    ranks: Vec<Rank>,
    stale: bool,
}

#[derive(Debug)]
struct Rank {
    wire: Wire,
    form: Form,
    weight: f32,
    plan: Plan,
    values: Vec<f32>,
    residual: Vec<f32>,
    scratch: Vec<u8>,
    shard: Vec<f32>,
}

impl Simulation {
    /// Plans the exchange for every one of `ranks`.
    pub fn new(
        parameters: &[Parameter],
        config: &Config,
        sharded: bool,
        ranks: usize,
    ) -> Result<Self> {
        let form = if sharded {
            Form::Sharded
        } else {
            Form::Replicated
        };
        let rank = |rank| {
            let plan = Plan::new(parameters, config, form, rank, ranks)?;
            Ok(Rank {
                wire: config.wire,
                form,
                weight: 1.0 / ranks as f32,
                values: vec![0.0; plan.groups * GROUP],
                residual: vec![0.0; plan.groups * GROUP],
                scratch: vec![0xff; plan.scratch_groups * config.wire.group_bytes()],
                shard: vec![f32::NAN; plan.shard_len()],
                plan,
            })
        };
        Ok(Simulation {
            ranks: (0..ranks).map(rank).collect::<Result<_>>()?,
            stale: false,
        })
    }

    /// Takes each rank's gradients and gives each rank's result, or the shards put together.
    pub fn step(&mut self, gradients: &[Tensors]) -> Vec<Tensors> {
        for (rank, gradients) in self.ranks.iter_mut().zip(gradients) {
            for (place, gradient) in rank.plan.places.iter().zip(gradients) {
                rank.values[place.clone()].copy_from_slice(gradient);
            }
        }
        let mut overflowed = false;
        for stretch in 0..self.ranks[0].plan.stretches().count() {
            let schedules: Vec<_> = self
                .ranks
                .iter()
                .map(|rank| rank.schedule(stretch))
                .collect();
            for round in 0..schedules[0].rounds.len() {
                let rounds: Vec<_> = schedules
                    .iter()
                    .map(|schedule| &schedule.rounds[round])
                    .collect();
                for (rank, round) in self.ranks.iter_mut().zip(&rounds) {
                    round
                        .encode
                        .iter()
                        .for_each(|kernel| rank.encode(kernel, self.stale));
                }
                self.transfer(
                    &rounds
                        .iter()
                        .map(|round| &round.transfer)
                        .collect::<Vec<_>>(),
                );
            }
            for (rank, schedule) in self.ranks.iter_mut().zip(&schedules) {
                overflowed |= schedule.decode.is_some_and(|kernel| rank.decode(&kernel));
            }
        }
        self.stale = overflowed;
        self.results()
    }

    fn transfer(&mut self, transfers: &[&Transfer]) {
        let before: Vec<_> = self.ranks.iter().map(|rank| rank.scratch.clone()).collect();
        let average = match transfers[0] {
            Transfer::AllReduce { values } | Transfer::ReduceScatter { values, .. } => {
                let values = floats(values.start, values.len());
                let of = |i: usize| {
                    self.ranks
                        .iter()
                        .map(|rank| rank.values[i] * rank.weight)
                        .sum()
                };
                values.map(of).collect()
            }
            _ => Vec::new(),
        };
        for (me, rank) in self.ranks.iter_mut().enumerate() {
            match transfers[me] {
                Transfer::AllReduce { values } => {
                    rank.values[floats(values.start, values.len())].copy_from_slice(&average);
                }
                Transfer::ReduceScatter { values, to } => {
                    let len = values.len() / before.len();
                    rank.shard[floats(*to, len)].copy_from_slice(&average[floats(me * len, len)]);
                }
                Transfer::AllGather { scratch } => {
                    let len = scratch.len() / before.len();
                    for (peer, theirs) in before.iter().enumerate() {
                        let chunk = rank.bytes(scratch.start + peer * len, len);
                        rank.scratch[chunk.clone()].copy_from_slice(&theirs[chunk]);
                    }
                }
                Transfer::Swaps { swaps, len } => {
                    for swap in swaps {
                        let Transfer::Swaps { swaps: theirs, .. } = transfers[swap.from] else {
                            panic!("rank {} does not swap in this round", swap.from);
                        };
                        let sent = theirs.iter().find(|theirs| theirs.to == me);
                        let from = rank.bytes(sent.expect("a send for each receive").send, *len);
                        let to = rank.bytes(swap.receive, *len);
                        rank.scratch[to].copy_from_slice(&before[swap.from][from]);
                    }
                }
            }
        }
    }

    fn results(&self) -> Vec<Tensors> {
        let places = &self.ranks[0].plan.places;
        if self.ranks[0].form == Form::Replicated {
            let of = |rank: &Rank| {
                places
                    .iter()
                    .map(|place| rank.values[place.clone()].to_vec())
                    .collect()
            };
            return self.ranks.iter().map(of).collect();
        }
        let mut whole: Tensors = places
            .iter()
            .map(|place| vec![f32::NAN; place.len()])
            .collect();
        for rank in &self.ranks {
            for piece in rank.plan.pieces() {
                let shard = &rank.shard[piece.offset..][..piece.elements.len()];
                whole[piece.parameter][piece.elements].copy_from_slice(shard);
            }
        }
        vec![whole]
    }
}

impl Rank {
    fn schedule(&self, stretch: usize) -> Schedule {
        let mut lanes = self.plan.buckets.iter().flat_map(|bucket| &bucket.lanes);
        lanes
            .nth(stretch)
            .expect("the same stretches on every rank")
            .1
            .clone()
    }

    fn bytes(&self, start: usize, len: usize) -> Range<usize> {
        start * self.wire.group_bytes()..(start + len) * self.wire.group_bytes()
    }

    fn sum(&self, sum: &Sum) -> Vec<f32> {
        let own = sum.own.map(|own| &self.values[floats(own, sum.len)]);
        let received = &self.scratch[self.bytes(sum.received, sum.parts * sum.len)];
        reference::sum(self.wire, own, self.weight, received, sum.len * GROUP)
    }

    fn encode(&mut self, Kernel { sum, to }: &Kernel, stale: bool) {
        let total = self.sum(sum);
        let bytes = match sum.own {
            Some(own) if self.wire.has_feedback() => {
                let residual = &mut self.residual[floats(own, sum.len)];
                reference::encode_with_feedback(self.wire, total, residual, stale)
            }
            _ => reference::encode(self.wire, &total),
        };
        let to = self.bytes(*to, sum.len);
        self.scratch[to].copy_from_slice(&bytes);
    }

    /// Returns whether any of the result is not finite.
    fn decode(&mut self, Kernel { sum, to }: &Kernel) -> bool {
        let total = self.sum(sum);
        let result = match self.form {
            Form::Replicated => &mut self.values,
            Form::Sharded => &mut self.shard,
        };
        result[floats(*to, sum.len)].copy_from_slice(&total);
        total.iter().any(|x| !x.is_finite())
    }
}

fn floats(start: usize, len: usize) -> Range<usize> {
    start * GROUP..(start + len) * GROUP
}
