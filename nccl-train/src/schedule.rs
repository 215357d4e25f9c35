//! The kernels and transfers that average one stretch of gradients, as data.
//!
//! Positions and lengths count groups. There are three arrays: the *values* (f32, with the FP8
//! residual beside them), the *scratch* (wire format) and, when sharded, the *shard* (f32).
//! A stretch is cut into one chunk for each rank, and rank `r` makes the sum of chunk `r`.
//! Every rank encodes each value at most once a step, so one residual serves all its roundings.

use std::ops::Range;

use crate::{Config, Wire};

/// Whether a rank ends with the whole average or with its own share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Replicated,
    Sharded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// NCCL's own reduction of f32.
    Native,
    /// Two ranks gather each other's whole stretch. That sends no more than a ring would, in one
    /// call and with one rounding.
    Pair,
    /// Every chunk goes straight to the rank that sums it, and the sums are gathered.
    Direct,
    /// Partial sums, then finished ones, pass from each rank to the next. NCCL's all-reduce may
    /// use a tree, and its all-gather and reduce-scatter PAT, so this only sends and receives.
    Ring,
}

impl Route {
    pub(crate) fn choose(config: &Config, form: Form, ranks: usize) -> Route {
        if config.ring_only && ranks > 3 {
            Route::Ring
        } else if config.wire == Wire::Exact || ranks < 2 {
            Route::Native
        } else if ranks == 2 && form == Form::Replicated {
            Route::Pair
        } else {
            Route::Direct
        }
    }

    /// Whether a kernel stands between two transfers, leaving the wire idle unless another
    /// stretch fills it.
    pub(crate) fn has_gaps(self, form: Form) -> bool {
        self == Route::Ring || (self, form) == (Route::Direct, Form::Replicated)
    }
}

/// `values[own] / ranks` plus `parts` adjacent arrays at `scratch[received]`, each `len` long.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sum {
    pub own: Option<usize>,
    pub received: usize,
    pub parts: usize,
    pub len: usize,
}

/// A kernel that writes a sum at `to`: in the scratch if it encodes, else in the result.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel {
    pub sum: Sum,
    pub to: usize,
}

/// Sends `scratch[send]` to one rank while `scratch[receive]` arrives from another.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Swap {
    pub to: usize,
    pub send: usize,
    pub from: usize,
    pub receive: usize,
}

#[derive(Clone, Debug)]
pub(crate) enum Transfer {
    /// Averages these values in place.
    AllReduce { values: Range<usize> },
    /// Averages these values, leaving this rank's chunk at `shard[to]`.
    ReduceScatter { values: Range<usize>, to: usize },
    /// Fills this scratch, in place, with one chunk from each rank.
    AllGather { scratch: Range<usize> },
    /// Swaps of `len` each, all in one NCCL group.
    Swaps { swaps: Vec<Swap>, len: usize },
}

/// Encoding, then the transfer that needs it.
#[derive(Clone, Debug)]
pub(crate) struct Round {
    pub encode: Vec<Kernel>,
    pub transfer: Transfer,
}

/// One rank's work on one stretch.
#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    pub rounds: Vec<Round>,
    pub decode: Option<Kernel>,
    /// Where the scratch that it uses ends.
    pub scratch_end: usize,
}

/// A stretch of the values as one rank sees it. Its ends are multiples of `ranks`.
pub(crate) struct Stretch {
    pub values: Range<usize>,
    pub scratch: usize,
    pub rank: usize,
    pub ranks: usize,
    pub form: Form,
}

impl Stretch {
    pub(crate) fn schedule(&self, route: Route) -> Schedule {
        match route {
            Route::Native => self.native(),
            Route::Pair => self.pair(),
            Route::Direct => self.direct(),
            Route::Ring => self.ring(),
        }
    }

    fn native(&self) -> Schedule {
        let values = self.values.clone();
        let transfer = match self.form {
            Form::Replicated if self.ranks == 1 => None,
            Form::Replicated => Some(Transfer::AllReduce { values }),
            Form::Sharded => Some(Transfer::ReduceScatter {
                values,
                to: self.shard(),
            }),
        };
        let round = transfer.map(|transfer| Round {
            encode: Vec::new(),
            transfer,
        });
        Schedule {
            rounds: round.into_iter().collect(),
            decode: None,
            scratch_end: self.scratch,
        }
    }

    fn pair(&self) -> Schedule {
        let len = self.values.len();
        let scratch = self.scratch..self.scratch + 2 * len;
        let mine = Kernel {
            to: self.scratch + self.rank * len,
            ..self.encode(0..2, 0)
        };
        Schedule {
            scratch_end: scratch.end,
            rounds: vec![Round {
                encode: vec![mine],
                transfer: Transfer::AllGather { scratch },
            }],
            decode: Some(self.decode_all(2)),
        }
    }

    fn direct(&self) -> Schedule {
        let (rank, others) = (self.rank, self.ranks - 1);
        let swaps = (1..self.ranks).map(|distance| {
            let to = self.behind(self.ranks - distance);
            Swap {
                to,
                send: self.slot(to),
                from: self.behind(distance),
                receive: self.slot(self.ranks + distance - 1),
            }
        });
        let mut rounds = vec![Round {
            encode: [0..rank, rank + 1..self.ranks]
                .into_iter()
                .filter(|chunks| !chunks.is_empty())
                .map(|chunks| self.encode(chunks, 0))
                .collect(),
            transfer: self.swaps(swaps.collect()),
        }];
        if self.form == Form::Replicated {
            rounds.push(Round {
                encode: vec![self.encode(rank..rank + 1, others)],
                transfer: Transfer::AllGather {
                    scratch: self.scratch..self.slot(self.ranks),
                },
            });
        }
        self.ending(rounds, others)
    }

    fn ring(&self) -> Schedule {
        let hops = match self.form {
            Form::Replicated => 2 * (self.ranks - 1),
            Form::Sharded => self.ranks - 1,
        };
        let rounds = (0..hops).map(|hop| {
            let chunk = self.behind(hop + 1);
            // Until a chunk has been round once it is a partial sum, which lands in the inbox.
            let summing = hop < self.ranks - 1;
            let arrival = if summing {
                self.ranks
            } else {
                self.behind(hop + 2)
            };
            let encode = (hop < self.ranks).then(|| self.encode(chunk..chunk + 1, hop.min(1)));
            Round {
                encode: encode.into_iter().collect(),
                transfer: self.swaps(vec![Swap {
                    to: self.behind(self.ranks - 1),
                    send: self.slot(chunk),
                    from: self.behind(1),
                    receive: self.slot(arrival),
                }]),
            }
        });
        self.ending(rounds.collect(), 1)
    }

    /// Completes a schedule whose inbox, after the chunks' own slots, holds `parts` chunks.
    fn ending(&self, rounds: Vec<Round>, parts: usize) -> Schedule {
        let decode = match self.form {
            Form::Replicated => self.decode_all(1),
            Form::Sharded => Kernel {
                to: self.shard(),
                ..self.encode(self.rank..self.rank + 1, parts)
            },
        };
        Schedule {
            rounds,
            decode: Some(decode),
            scratch_end: self.slot(self.ranks + parts),
        }
    }

    /// Adds `parts` from the inbox to these chunks, into their own slots.
    fn encode(&self, chunks: Range<usize>, parts: usize) -> Kernel {
        Kernel {
            sum: Sum {
                own: Some(self.values.start + chunks.start * self.chunk()),
                received: self.slot(self.ranks),
                parts,
                len: chunks.len() * self.chunk(),
            },
            to: self.slot(chunks.start),
        }
    }

    fn decode_all(&self, parts: usize) -> Kernel {
        Kernel {
            sum: Sum {
                own: None,
                received: self.scratch,
                parts,
                len: self.values.len(),
            },
            to: self.values.start,
        }
    }

    fn swaps(&self, swaps: Vec<Swap>) -> Transfer {
        let len = self.chunk();
        Transfer::Swaps { swaps, len }
    }

    fn chunk(&self) -> usize {
        self.values.len() / self.ranks
    }

    fn slot(&self, index: usize) -> usize {
        self.scratch + index * self.chunk()
    }

    fn shard(&self) -> usize {
        self.values.start / self.ranks
    }

    /// The rank `distance` places before this one.
    fn behind(&self, distance: usize) -> usize {
        (self.rank + self.ranks - distance % self.ranks) % self.ranks
    }
}
