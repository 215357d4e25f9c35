//! Seeded property tests of the plan and of the arithmetic, on the simulation.

use proptest::{
    prelude::*,
    test_runner::{Config as Cases, RngSeed},
};

use crate::{
    Config, Parameter, Wire,
    config::{BLOCK, GROUP},
    plan::Plan,
    reference,
    schedule::{Form, Transfer},
    simulation::{Simulation, Tensors},
};

fn cases(cases: u32) -> Cases {
    Cases {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        max_shrink_iters: 16,
        ..Cases::default()
    }
}

fn parameters(lens: &[usize]) -> Vec<Parameter> {
    let parameter = |(index, &len)| Parameter::new(format!("p{index}"), [len]);
    lens.iter().enumerate().map(parameter).collect()
}

fn configs(bucket_bytes: std::ops::Range<usize>) -> impl Strategy<Value = Config> {
    (prop::sample::select(Wire::ALL), bucket_bytes, any::<bool>()).prop_map(
        |(wire, bytes, ring)| Config::new().wire(wire).bucket_bytes(bytes).ring_only(ring),
    )
}

/// Every format and form, on each route.
fn every_exchange() -> impl Iterator<Item = (Config, bool, usize)> {
    let routes = [(2, false), (3, false), (4, true)];
    Wire::ALL.iter().flat_map(move |&wire| {
        routes.into_iter().flat_map(move |(ranks, ring)| {
            [false, true].map(|sharded| (Config::new().wire(wire).ring_only(ring), sharded, ranks))
        })
    })
}

/// Gradients of either sign, up to `spread` binades below 2^`top`.
fn noise(state: &mut u64, ranks: usize, lens: &[usize], top: i32, spread: u64) -> Vec<Tensors> {
    let mut next = || {
        *state = state
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        let exponent = (126 + top - ((*state >> 16 & 0xffff) % spread) as i32).max(0) as u32;
        f32::from_bits((*state >> 32) as u32 & 0x807f_ffff | exponent << 23)
    };
    let mut tensors = || {
        lens.iter()
            .map(|&len| (0..len).map(|_| next()).collect())
            .collect()
    };
    (0..ranks).map(|_| tensors()).collect()
}

fn bits(tensors: &Tensors) -> Vec<u32> {
    tensors.iter().flatten().map(|x| x.to_bits()).collect()
}

proptest! {
    #![proptest_config(cases(200))]

    #[test]
    fn shards_hold_every_element_once(
        lens in prop::collection::vec(prop_oneof![0..3usize, 0..600usize, 0..9_000_000usize], 1..12),
        config in configs(0..16 << 20),
        ranks in 1..9usize,
    ) {
        prop_assume!(lens.iter().any(|&len| len > 0));
        let mut covered = vec![Vec::new(); lens.len()];
        for rank in 0..ranks {
            let plan = Plan::new(&parameters(&lens), &config, Form::Sharded, rank, ranks).unwrap();
            let mut pieces = plan.pieces();
            pieces.sort_by_key(|piece| piece.offset);
            let mut free = 0;
            for piece in pieces {
                prop_assert!(piece.offset >= free);
                free = piece.offset + piece.elements.len();
                covered[piece.parameter].push(piece.elements);
            }
            prop_assert!(free <= plan.shard_len());
        }
        for (mut runs, len) in covered.into_iter().zip(lens) {
            runs.sort_by_key(|run| run.start);
            let end = runs.iter().try_fold(0, |end, run| (run.start == end).then_some(run.end));
            prop_assert_eq!(end, Some(len));
        }
    }

    #[test]
    fn buckets_tile_the_values_and_know_their_members(
        lens in prop::collection::vec(prop_oneof![1..600usize, 1..9_000_000usize], 1..12),
        config in configs(0..16 << 20),
        ranks in 1..9usize,
    ) {
        let plan = Plan::new(&parameters(&lens), &config, Form::Replicated, 0, ranks).unwrap();
        let mut end = 0;
        for bucket in &plan.buckets {
            let start = end;
            for (groups, _) in &bucket.lanes {
                prop_assert_eq!((groups.start * GROUP, groups.len() % ranks), (end, 0));
                end = groups.end * GROUP;
            }
            let bytes = (end - start) / GROUP * config.wire.group_bytes();
            prop_assert!(bytes <= config.bucket_bytes || end - start == ranks * GROUP);
            let members = plan.places.iter().filter(|place| place.start < end && start < place.end);
            prop_assert_eq!(bucket.members, members.count());
        }
        prop_assert_eq!(end, plan.groups * GROUP);
        prop_assert!(plan.places.iter().all(|place| place.start % BLOCK == 0 && place.end <= end));
    }

    #[test]
    fn a_ring_only_talks_to_neighbours(config in configs(0..1 << 20), ranks in 4..12usize, sharded: bool) {
        let form = if sharded { Form::Sharded } else { Form::Replicated };
        for rank in 0..ranks {
            let plan = Plan::new(&parameters(&[70_000]), &config.clone().ring_only(true), form, rank, ranks).unwrap();
            let lanes = plan.buckets.iter().flat_map(|bucket| &bucket.lanes);
            for round in lanes.flat_map(|(_, schedule)| &schedule.rounds) {
                let Transfer::Swaps { swaps, .. } = &round.transfer else {
                    panic!("NCCL chooses the links of {:?}", round.transfer);
                };
                for swap in swaps {
                    prop_assert_eq!((swap.to, (swap.from + 1) % ranks), ((rank + 1) % ranks, rank));
                }
            }
        }
    }
}

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn results_are_identical_and_within_the_documented_bound(
        lens in prop::collection::vec(1..9000usize, 1..3),
        config in configs(0..100_000),
        (ranks, sharded) in (1..6usize, any::<bool>()),
        (top, spread) in (-130..116i32, prop_oneof![Just(1u64), 1..40u64]),
        (mut seed, alike) in any::<(u64, bool)>(),
    ) {
        let mut job = Simulation::new(&parameters(&lens), &config, sharded, ranks).unwrap();
        let (bound, f32_bound) = (config.error_bound(ranks), Config::new().error_bound(ranks));
        let zeros = || lens.iter().map(|&len| vec![0.0f64; len]).collect::<Vec<_>>();
        let (mut largest, mut drift) = (zeros(), zeros());
        for step in 1..=3 {
            let mut gradients = noise(&mut seed, ranks, &lens, top + [0, 4, -6][step - 1], spread);
            if alike {
                // Errors that all point one way come closest to the bound.
                gradients = vec![gradients[0].clone(); ranks];
            }
            let results = job.step(&gradients);
            prop_assert!(results.iter().all(|result| bits(result) == bits(&results[0])));
            if config.wire != Wire::Fp8 {
                largest = zeros();
            }
            for (p, largest) in largest.iter_mut().enumerate() {
                let column = |i: usize| gradients.iter().map(move |rank| f64::from(rank[p][i]));
                for (i, largest) in largest.iter_mut().enumerate() {
                    *largest = column(i).map(f64::abs).fold(largest.max(2f64.powi(-120)), f64::max);
                }
                for (b, block) in largest.chunks(BLOCK).enumerate() {
                    let floor = block.iter().copied().fold(0.0, f64::max) / 8192.0;
                    for (i, &g) in (b * BLOCK..).zip(block) {
                        let g = if config.wire == Wire::Fp8 { g.max(floor) } else { g };
                        let error = f64::from(results[0][p][i]) - column(i).sum::<f64>() / ranks as f64;
                        prop_assert!(error.abs() <= bound * g, "step {step}: {error:e} of {g:e}");
                        drift[p][i] += error;
                        let allowed = (bound / 2.0 + step as f64 * f32_bound) * g;
                        prop_assert!(config.wire != Wire::Fp8 || drift[p][i].abs() <= allowed);
                    }
                }
            }
        }
    }
}

#[test]
fn feedback_delivers_what_one_step_rounds_away() {
    // Alone, 1.03 always rounds to 1, and 1e-6 beside it to 0.
    for (config, sharded, ranks) in every_exchange().filter(|(config, ..)| config.wire == Wire::Fp8)
    {
        let mut job = Simulation::new(&parameters(&[2]), &config, sharded, ranks).unwrap();
        let mut mean = [0.0; 2];
        for _ in 0..24 {
            let result = job.step(&vec![vec![vec![1.03, 6e-6]]; ranks]);
            mean = [0, 1].map(|i| mean[i] + result[0][0][i] / 24.0);
        }
        assert!((mean[0] - 1.03).abs() < 0.008, "{ranks} ranks: {mean:?}");
        assert!((mean[1] - 6e-6).abs() < 1.1e-6, "{ranks} ranks: {mean:?}");
    }
}

#[test]
fn an_overflow_comes_through_and_leaves_no_trace() {
    let (inf, lens) = (f32::INFINITY, [6, 3 * GROUP]);
    for (config, sharded, ranks) in every_exchange() {
        let job = || Simulation::new(&parameters(&lens), &config, sharded, ranks).unwrap();
        let mut overflowing = noise(&mut 1, ranks, &lens, 120, 4);
        overflowing[0][0] = vec![f32::NAN, inf, 0.0, inf, inf, 3.0 * ranks as f32];
        (1..ranks).for_each(|rank| overflowing[rank][0] = vec![0.0; 6]);
        overflowing[ranks - 1][0][2..5].copy_from_slice(&[-inf, -inf, inf]);

        let mut scarred = job();
        for result in scarred.step(&overflowing) {
            let shown = format!("{:?}", result[0]);
            assert_eq!(shown, "[NaN, inf, -inf, NaN, inf, 3.0]", "{config:?}");
            assert!(result[1].iter().all(|x| x.is_finite()));
        }
        let next = noise(&mut 2, ranks, &lens, 0, 4);
        assert_eq!(
            bits(&scarred.step(&next)[0]),
            bits(&job().step(&next)[0]),
            "{config:?}"
        );
    }
}

#[test]
fn fp8_rounds_to_nearest_with_ties_to_even() {
    let mut values = vec![0.0; GROUP];
    values[..6].copy_from_slice(&[255.0, 1.0625, 1.1875, -1.07, 0.0029, 0.0009]);
    let bytes = reference::encode(Wire::Fp8, &values);
    assert_eq!(bytes.len(), 4128);
    assert_eq!(
        reference::decode(Wire::Fp8, &bytes)[..6],
        [256.0, 1.0, 1.25, -1.125, 1.0 / 512.0, 0.0]
    );
}

#[test]
fn impossible_lists_are_refused() {
    let refusal = |list: &[Parameter]| {
        Plan::new(list, &Config::new(), Form::Replicated, 0, 2)
            .unwrap_err()
            .to_string()
    };
    assert!(refusal(&parameters(&[0])).contains("nothing to exchange"));
    assert!(refusal(&[Parameter::new("w", [1]), Parameter::new("w", [2])]).contains("named \"w\""));
    assert!(
        refusal(&[Parameter::new("w", [usize::MAX, 2])]).contains("\"w\" takes the model past")
    );
}
