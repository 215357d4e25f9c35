//! Values that are a pure function of seed, position and rank.
//!
//! A pattern is an endless stream of 16-byte chunks. It works on 64-bit words that hold one or
//! more elements ("lanes"), so every type costs the same few integer instructions.
//!
//! A reduction's *result* is drawn first, as masked noise, and the ranks' inputs are derived from
//! it. Checking an output therefore costs the same for any operator and any number of ranks. For
//! each chunk the ranks take seats in a rotating order and form pairs. The leading pair (or, when
//! the count is odd, one rank alone) combines to the result, and every other pair cancels:
//!
//! | Operator | Leading pair | Other pairs |
//! |---|---|---|
//! | integer sum | `u`, `result - u` | `u`, `-u` |
//! | integer product | `s`, `result * s`, where `s * s = 1` | `s`, `s` |
//! | float sum | `-(1 + b)`, `2 + f + b`, for a result of `1 + f` | `v`, `-v` |
//! | float product | `±2`, `±result / 2` | `±2`, `±1/2` |
//! | minimum, maximum | a worse value, the result | worse values |
//!
//! Floating-point inputs leave enough low bits clear, and enough exponents spare, for every
//! partial result to be representable. Nothing is ever rounded, whatever the order or the width
//! of the accumulator. Where a narrow type has no room for all ranks, those left over hold the
//! operator's identity for that chunk.

use super::{Element, Operator};

const RESULT: u32 = 0;
const INT_SUM: u32 = 1;
const INT_PRODUCT: u32 = 2;
const EXTREME: u32 = 3;
const FLOAT_SUM: u32 = 4;
const FLOAT_PRODUCT: u32 = 5;

/// The parameters of one stream, laid out as `kernels/data.cu` expects them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Pattern {
    key: u64,
    /// The result is `noise & keep | set`.
    keep: u64,
    set: u64,
    /// Each lane's top bit.
    sign: u64,
    /// Each lane's lowest bit, or for floats the lowest bit of its exponent.
    unit: u64,
    /// Result: bits to invert. Integer sum: the total's multiplier. Extreme: the bits that get
    /// worse by being cleared. Float sum: the random fraction bits.
    a: u64,
    /// Integer sum: the total's offset. Extreme: the sign bits of floats. Float sum: what to add
    /// to an input's bits to undo NCCL's scaling.
    b: u64,
    /// The operator's identity.
    idle: u64,
    kind: u32,
    width: u32,
    rank: u32,
    ranks: u32,
    /// How many ranks contribute to a chunk.
    active: u32,
    negate: u32,
}

/// Ranks take the same seats again after this many chunks, which is once for each thread of a kernel.
const PERIOD: u64 = 256;

fn mixed(index: u64, key: u64, multiplier: u64) -> u64 {
    let fold = |x: u64| x ^ (x >> 32);
    fold(fold(index.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(key)).wrapping_mul(multiplier))
}

fn noise(index: u64, key: u64) -> u64 {
    mixed(index, key, 0xd6e8_feb8_6659_fd93)
}

fn subtract_lanes(x: u64, y: u64, sign: u64) -> u64 {
    ((x | sign) - (y & !sign)) ^ ((x ^ !y) & sign)
}

impl Pattern {
    /// Random bits, unrelated to those of any other `seed` or `stream`.
    pub fn random(element: Element, seed: u64, stream: u64) -> Self {
        Self {
            key: noise(stream, noise(seed, 1)),
            keep: u64::MAX,
            width: element.width() as u32,
            ..Self::default()
        }
    }

    /// The complement of a result or random stream: an output that starts as this cannot be right
    /// by accident.
    pub fn poison(self) -> Self {
        debug_assert_eq!(self.kind, RESULT);
        Self { a: !self.a, ..self }
    }

    /// Bytes in one element.
    pub fn width(&self) -> usize {
        self.width as usize
    }

    /// The chunk at `index`.
    pub fn chunk(&self, index: u64) -> [u8; 16] {
        let (low, high) = (self.word(2 * index), self.word(2 * index + 1));
        (u128::from(high) << 64 | u128::from(low)).to_le_bytes()
    }

    fn word(&self, index: u64) -> u64 {
        let drawn = noise(index, self.key) & self.keep;
        let result = drawn | self.set;
        if self.kind == RESULT {
            return result ^ self.a;
        }
        let turn = ((index / 2 % PERIOD) as u32)
            .wrapping_mul(0x9e37_79b9)
            .wrapping_add((self.key >> 32) as u32);
        let role =
            (self.rank + ((u64::from(turn) * u64::from(self.ranks)) >> 32) as u32) % self.ranks;
        if role >= self.active {
            return self.idle;
        }
        let seat = role + self.active % 2;
        let (pair, second) = (u64::from(seat / 2), seat % 2 == 1);
        let lead = pair == 0;
        let alone = lead && self.active % 2 == 1;
        let multiplier = (2 * pair + 1).wrapping_mul(0xc2b2_ae3d_27d4_eb4f);
        let u = if alone {
            0
        } else {
            mixed(index, self.key, multiplier)
        };
        let Self {
            sign, unit, a, b, ..
        } = *self;
        match self.kind {
            INT_SUM => {
                let total = if lead { drawn * a + b } else { 0 };
                let x = if second {
                    subtract_lanes(total, u, sign)
                } else {
                    u
                };
                if self.negate != 0 {
                    subtract_lanes(0, x, sign)
                } else {
                    x
                }
            }
            FLOAT_SUM => {
                let (scale, spare) = (result & !a, u & a);
                let x = match (lead && !alone, second) {
                    (true, true) => (scale + unit) | ((result & a) | spare) >> 1,
                    (true, false) => (scale ^ sign) | (spare & !result),
                    (false, true) => result ^ spare,
                    (false, false) => result ^ spare ^ sign,
                };
                x.wrapping_add(b)
            }
            _ if alone => result,
            // An odd number is negated by flipping all its other bits.
            INT_PRODUCT => (if lead && second { result } else { unit }) ^ (u & sign) ^ !unit,
            EXTREME if lead && second => result,
            EXTREME => {
                let negative = result & b;
                let down = a ^ (negative - (negative >> (8 * self.width - 1)));
                result ^ (u & self.keep & !(result ^ down))
            }
            _ if second => ((if lead { result } else { self.idle }) - unit) ^ (u & sign),
            _ => (self.idle + unit) ^ (u & sign),
        }
    }
}

/// The inputs and the result of one reduction.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    even_rank: Pattern,
    operator: Operator,
}

impl Reduction {
    /// The most ranks for which every type stays exact.
    pub const MAX_RANKS: usize = 16384;

    /// Values for reducing `element`s with `operator` across `ranks` ranks.
    pub fn new(element: Element, operator: Operator, ranks: usize, seed: u64) -> Self {
        let bits = 8 * element.width() as u32;
        let ones = u64::MAX / (u64::MAX >> (64 - bits));
        let base = Pattern {
            sign: ones << (bits - 1),
            unit: ones,
            ranks: ranks as u32,
            active: ranks as u32,
            ..Pattern::random(element, seed, 0)
        };
        let even_rank = match element.fraction_bits() {
            Some(fraction) => float(base, operator, fraction),
            None => integer(base, operator, element.is_signed_integer()),
        };
        Self {
            even_rank,
            operator,
        }
    }

    /// What `rank` contributes.
    pub fn input(&self, rank: usize) -> Pattern {
        let mut pattern = Pattern {
            rank: rank as u32,
            ..self.even_rank
        };
        if self.operator == Operator::MulSum && rank % 2 == 1 {
            match pattern.kind {
                INT_SUM => pattern.negate = 1,
                _ => pattern.b = pattern.unit.wrapping_neg(),
            }
        }
        pattern
    }

    /// What the reduction must give.
    pub fn result(&self) -> Pattern {
        Pattern {
            kind: RESULT,
            a: 0,
            ..self.even_rank
        }
    }

    /// The bits of `rank`'s scalar for `mulsum`: 1 on even ranks; on odd ones 2, or -1 for
    /// integers, whose doubling cannot be undone.
    pub fn scalar(element: Element, rank: usize) -> u64 {
        let (bits, odd) = (8 * element.width() as u32, rank as u64 % 2);
        match element.fraction_bits() {
            Some(fraction) => ((1 << (bits - 2 - fraction)) - 1 + odd) << fraction,
            None if odd == 1 => u64::MAX >> (64 - bits),
            None => 1,
        }
    }
}

fn ceil_log2(n: u32) -> u32 {
    n.next_power_of_two().ilog2()
}

fn integer(base: Pattern, operator: Operator, signed: bool) -> Pattern {
    let sum = Pattern {
        kind: INT_SUM,
        a: 1,
        ..base
    };
    let order = if signed { base.sign } else { 0 };
    match operator {
        Operator::Avg if base.ranks > 1 => integer_average(sum, signed),
        Operator::Sum | Operator::MulSum | Operator::Avg => sum,
        Operator::Prod => Pattern {
            kind: INT_PRODUCT,
            set: base.unit,
            ..base
        },
        Operator::Max => Pattern {
            kind: EXTREME,
            a: !order,
            ..base
        },
        Operator::Min => Pattern {
            kind: EXTREME,
            a: order,
            ..base
        },
    }
}

/// The total is `result * ranks` plus a remainder that division towards zero drops. No lane of
/// it carries into the next.
fn integer_average(sum: Pattern, signed: bool) -> Pattern {
    let (bits, ranks) = (8 * sum.width, u64::from(sum.ranks));
    let lane = u64::MAX >> (64 - bits);
    let mut pattern = Pattern {
        keep: 0,
        a: ranks,
        ..sum
    };
    let Some(room) = bits.checked_sub(ceil_log2(sum.ranks) + 2 * u32::from(signed)) else {
        return pattern;
    };
    let quotient = (1 << room) - 1;
    pattern.keep = quotient * sum.unit;
    for shift in (0..64).step_by(bits as usize) {
        let choice = noise(shift, !sum.key);
        let remainder = (choice >> 1) % ranks;
        if signed && choice % 2 == 1 {
            pattern.set |= (!quotient & lane) << shift;
            pattern.b |= ((!quotient).wrapping_mul(ranks).wrapping_sub(remainder) & lane) << shift;
        } else {
            pattern.b |= remainder << shift;
        }
    }
    pattern
}

/// NCCL's scalar for an average, `1 / ranks` rounded to the type, as `(fraction, shift)`: its
/// value is `1.fraction / 2^shift`. `None` when it rounds to zero.
fn reciprocal(ranks: u32, fraction: u32, bias: u32) -> Option<(u64, u32)> {
    // Below the normal range the spacing of values stops shrinking.
    let scale = fraction + ceil_log2(ranks).min(bias - 1);
    let units = (2f64.powi(scale as i32) / f64::from(ranks)).round_ties_even() as u64;
    let top = units.checked_ilog2()?;
    let normalised = (u128::from(units) << fraction >> top) as u64;
    Some((normalised - (1 << fraction), scale - top))
}

fn float(base: Pattern, operator: Operator, fraction: u32) -> Pattern {
    let (ones, ranks) = (base.unit, base.ranks);
    let bias = (1 << (8 * base.width - 2 - fraction)) - 1;
    let base = Pattern {
        unit: ones << fraction,
        ..base
    };
    let fraction_above = |clear: u32| ((1 << fraction) - (1 << clear)) * ones;
    // Random signs, and the widest aligned range of exponents that leaves `spare` above it.
    let ranged = |random: u64, spare: u32| {
        let lowest = 1 << (2 * bias + 1 - spare).min(bias + 1).ilog2() >> 1;
        Pattern {
            keep: base.sign | ((lowest - 1) * base.unit) | random,
            set: lowest * base.unit,
            ..base
        }
    };
    // Inputs of one sign add up to less than `active + 1` times the result's power of two.
    let sum = |shift: u32| {
        let clear = (ceil_log2(ranks + 1) - 1).min(fraction);
        Pattern {
            kind: FLOAT_SUM,
            a: fraction_above(clear),
            b: u64::from(shift) * base.unit,
            active: u64::from(ranks).min((2 << clear) - 1) as u32,
            ..ranged(fraction_above(clear), shift + clear + 1)
        }
    };
    let full = ranged(fraction_above(0), 0);
    match operator {
        Operator::Sum | Operator::MulSum => sum(0),
        Operator::Max => Pattern {
            kind: EXTREME,
            a: !base.sign,
            b: base.sign,
            ..full
        },
        Operator::Min => Pattern {
            kind: EXTREME,
            a: base.sign,
            b: base.sign,
            ..full
        },
        Operator::Prod => Pattern {
            kind: FLOAT_PRODUCT,
            idle: u64::from(bias) * base.unit,
            active: ranks.min(bias),
            ..full
        },
        Operator::Avg => match reciprocal(ranks, fraction, bias) {
            None => Pattern {
                kind: FLOAT_SUM,
                keep: 0,
                active: 0,
                ..base
            },
            Some((0, shift)) => sum(shift),
            // Only a power of two times this scalar is exact, and only two of them add exactly.
            Some((scalar, shift)) => {
                let powers = ranged(0, shift + 2);
                Pattern {
                    kind: FLOAT_SUM,
                    set: powers.set | (scalar * ones),
                    b: (u64::from(shift) * base.unit).wrapping_sub(scalar * ones),
                    active: 3,
                    ..powers
                }
            }
        },
    }
}

#[cfg(test)]
mod tests;
