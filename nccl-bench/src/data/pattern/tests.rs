//! Reduces the inputs with ordinary arithmetic, rounding after every step as NCCL does.

use super::*;

const RANK_COUNTS: [usize; 14] = [1, 2, 3, 4, 5, 6, 7, 8, 16, 31, 64, 100, 512, 1500];

fn lanes(pattern: &Pattern, chunk: u64) -> Vec<u64> {
    let bytes = pattern.chunk(chunk);
    let lane = |lane: &[u8]| {
        lane.iter()
            .rev()
            .fold(0, |value, &byte| value << 8 | u64::from(byte))
    };
    bytes.chunks(pattern.width()).map(lane).collect()
}

struct Format {
    fraction: i32,
    bias: i32,
    bits: i32,
}

impl Format {
    fn of(element: Element) -> Option<Self> {
        let (fraction, bits) = (element.fraction_bits()? as i32, 8 * element.width() as i32);
        Some(Self {
            fraction,
            bias: (1 << (bits - 2 - fraction)) - 1,
            bits,
        })
    }

    fn decode(&self, raw: u64) -> f64 {
        let exponent = (raw >> self.fraction) as i32 & (2 * self.bias + 1);
        assert!(
            exponent <= 2 * self.bias,
            "{raw:#x} is in the range of infinities"
        );
        let units = (raw & ((1 << self.fraction) - 1)) + (u64::from(exponent > 0) << self.fraction);
        let value =
            units as f64 * 2f64.powi(-self.fraction) * 2f64.powi(exponent.max(1) - self.bias);
        if raw >> (self.bits - 1) == 1 {
            -value
        } else {
            value
        }
    }

    fn round(&self, value: f64) -> f64 {
        if self.bits == 64 {
            return value;
        }
        let exponent = ((value.to_bits() >> 52) as i32 & 0x7ff) - 1023;
        assert!(exponent <= self.bias, "{value} overflows");
        let spacing = 2f64.powi(exponent.max(1 - self.bias) - self.fraction);
        (value / spacing).round_ties_even() * spacing
    }
}

fn check_floats(
    element: Element,
    operator: Operator,
    format: &Format,
    inputs: &[u64],
    result: u64,
) {
    let ranks = inputs.len() as f64;
    let scalar = |rank| match operator {
        Operator::Avg => format.round(1.0 / ranks),
        Operator::MulSum => format.decode(Reduction::scalar(element, rank)),
        _ => 1.0,
    };
    let scaled = |(rank, &raw)| format.round(format.decode(raw) * scalar(rank));
    let mut values: Vec<f64> = inputs.iter().enumerate().map(scaled).collect();
    let combine = |x: f64, y: f64| match operator {
        Operator::Prod => format.round(x * y),
        Operator::Max => x.max(y),
        Operator::Min => x.min(y),
        _ => format.round(x + y),
    };
    // Rank order, then the orders that push partial results furthest.
    let orders: [fn(&f64, &f64) -> std::cmp::Ordering; 5] = [
        |_, _| std::cmp::Ordering::Equal,
        |x, y| x.total_cmp(y),
        |x, y| y.total_cmp(x),
        |x, y| x.abs().total_cmp(&y.abs()),
        |x, y| y.abs().total_cmp(&x.abs()),
    ];
    let wanted = format.decode(result);
    for order in orders {
        values.sort_by(order);
        let found = values.iter().copied().reduce(combine).unwrap();
        assert_eq!(
            found.to_bits(),
            wanted.to_bits(),
            "{element:?} {operator:?} {values:?}"
        );
    }
    // NCCL's symmetric kernels divide after summing.
    if operator == Operator::Avg && ranks <= 64.0 {
        let total: f64 = inputs.iter().map(|&raw| format.decode(raw)).sum();
        assert_eq!(
            format.round(total / ranks),
            wanted,
            "{element:?} {inputs:x?}"
        );
    }
}

fn check_integers(element: Element, operator: Operator, inputs: &[u64], result: u64) {
    let unused = 128 - 8 * element.width() as u32;
    let wrap = |value: i128| match element.is_signed_integer() {
        true => value << unused >> unused,
        false => ((value as u128) << unused >> unused) as i128,
    };
    let values = inputs.iter().map(|&raw| wrap(raw.into()));
    let scaled =
        |(rank, x): (usize, i128)| wrap(x.wrapping_mul(Reduction::scalar(element, rank).into()));
    let found = match operator {
        Operator::Sum => wrap(values.sum()),
        Operator::Avg => wrap(values.sum()) / inputs.len() as i128,
        Operator::MulSum => wrap(values.enumerate().map(scaled).sum()),
        Operator::Prod => wrap(values.fold(1, i128::wrapping_mul)),
        Operator::Max => values.max().unwrap(),
        Operator::Min => values.min().unwrap(),
    };
    assert_eq!(
        found,
        wrap(result.into()),
        "{element:?} {operator:?} {inputs:x?}"
    );
}

fn check_reduction(element: Element, operator: Operator, ranks: usize, chunks: u64) {
    for chunk in 0..chunks {
        let reduction = Reduction::new(element, operator, ranks, chunk + ranks as u64);
        let inputs: Vec<_> = (0..ranks)
            .map(|rank| lanes(&reduction.input(rank), chunk))
            .collect();
        let results = lanes(&reduction.result(), chunk);
        for (lane, &result) in results
            .iter()
            .enumerate()
            .take(if ranks > 64 { 2 } else { 16 })
        {
            let inputs: Vec<u64> = inputs.iter().map(|input| input[lane]).collect();
            match Format::of(element) {
                Some(format) => check_floats(element, operator, &format, &inputs, result),
                None => check_integers(element, operator, &inputs, result),
            }
        }
    }
}

#[test]
fn inputs_reduce_exactly_to_the_result_in_any_order() {
    for element in Element::ALL {
        for operator in Operator::ALL {
            for ranks in RANK_COUNTS {
                check_reduction(element, operator, ranks, (48 / ranks as u64).max(1));
            }
        }
    }
}

#[test]
fn narrow_floats_stay_exact_at_the_rank_limit() {
    for element in [Element::Half, Element::F8e5m2] {
        for ranks in [Reduction::MAX_RANKS - 3000, Reduction::MAX_RANKS] {
            check_reduction(element, Operator::Avg, ranks, 1);
        }
    }
}

#[test]
fn every_rank_changes_every_float_sum_and_product() {
    for element in Element::ALL {
        let Some(format) = Format::of(element) else {
            continue;
        };
        for (operator, identity) in [(Operator::Sum, 0.0), (Operator::Prod, 1.0)] {
            for rank in 0..4 {
                let input = Reduction::new(element, operator, 4, 9).input(rank);
                let mut values = (0..32).flat_map(|chunk| lanes(&input, chunk));
                assert!(
                    values.all(|raw| format.decode(raw) != identity),
                    "{element:?} {operator:?}"
                );
            }
        }
    }
}

#[test]
fn results_depend_on_position_and_seed() {
    for element in Element::ALL {
        for operator in Operator::ALL {
            let chunks = |seed| {
                let result = Reduction::new(element, operator, 3, seed).result();
                (0..16).map(move |index| result.chunk(index))
            };
            let distinct: std::collections::HashSet<_> = chunks(1).chain(chunks(2)).collect();
            assert_eq!(distinct.len(), 32, "{element:?} {operator:?}");
        }
    }
}
