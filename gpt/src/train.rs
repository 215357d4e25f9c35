//! The training loop.

use std::{f64::consts::PI, io::Write, time::Instant};

use anyhow::{Result, ensure};
use candle_core::{DType, Tensor};
use candle_nn::{AdamW, Optimizer, ParamsAdamW};
use rand::{SeedableRng, rngs::StdRng};

use crate::{model::Gpt, recipe::Recipe, team::Team, text::Text};

/// Batches of held-out text in the final loss.
const HELD_OUT_BATCHES: usize = 8;

pub fn train(recipe: &Recipe, text: &Text, team: &mut impl Team) -> Result<()> {
    let &Recipe {
        size,
        steps,
        batch,
        seed,
        log_every,
        ..
    } = recipe;
    let (rank, ranks, device) = (team.rank(), team.size(), team.device().clone());
    let accumulate = recipe.micro_batches(ranks)?;
    let say = |line: String| {
        if rank == 0 {
            writeln!(std::io::stdout(), "{line}")
        } else {
            Ok(())
        }
    };

    let model = Gpt::new(
        size.shape(),
        (rank == 0).then(|| StdRng::seed_from_u64(!seed)),
        &device,
    )?;
    team.start(&model)?;
    let count: usize = model
        .parameters
        .iter()
        .map(|(_, var)| var.elem_count())
        .sum();
    let tokens = batch * recipe.context();
    say(format!(
        "{count} parameters, {tokens} tokens a step in {accumulate} micro-batch(es) a rank, {}",
        team.describe()
    ))?;
    let mut optimisers = [optimiser(&model, true)?, optimiser(&model, false)?];

    // Every rank draws the whole batch and keeps its part, so any number of ranks sees the same text.
    let mut rng = StdRng::seed_from_u64(seed);
    let sequences = batch / ranks / accumulate;
    let part = |starts: &[usize], index: usize| {
        text.windows(
            &starts[(index * ranks + rank) * sequences..][..sequences],
            &device,
        )
    };
    let (mut since, mut logged) = (Instant::now(), 0);
    for step in 1..=steps {
        let starts = text.draw(&mut rng, batch);
        let mut loss = Tensor::zeros((), DType::F32, &device)?;
        let gradients = team.gradients(&model, accumulate, |micro_batch| {
            let share = (model.loss(&part(&starts, micro_batch)?)? / accumulate as f64)?;
            loss = (&loss + share.detach())?;
            Ok(share.backward()?)
        })?;
        let rate = recipe.learning_rate() * schedule(step, steps);
        for optimiser in &mut optimisers {
            optimiser.set_learning_rate(rate);
            optimiser.step(&gradients)?;
        }
        if step == 1 || step % log_every == 0 || step == steps {
            let loss = team.mean(&loss)?;
            let speed = (tokens * (step - logged)) as f64 / since.elapsed().as_secs_f64();
            say(format!(
                "step {step:>6}  loss {loss:.5}  {speed:>9.0} tokens/s"
            ))?;
            ensure!(
                loss.is_finite(),
                "the loss is {loss}; try a smaller --learning-rate"
            );
            (since, logged) = (Instant::now(), step);
        }
    }

    let starts = text.held_out(HELD_OUT_BATCHES * batch);
    let (parts, mut loss) = (
        HELD_OUT_BATCHES * accumulate,
        Tensor::zeros((), DType::F32, &device)?,
    );
    for index in 0..parts {
        loss = (loss + model.loss(&part(&starts, index)?)?.detach())?;
    }
    say(format!(
        "held-out loss {:.5}",
        team.mean(&(loss / parts as f64)?)?
    ))?;

    let mut sum = 0;
    for (_, var) in &model.parameters {
        sum = checksum(
            sum,
            var.flatten_all()?
                .to_vec1::<f32>()?
                .into_iter()
                .map(f32::to_bits),
        );
    }
    let sums = team.gather(sum)?;
    ensure!(
        sums.iter().all(|&other| other == sum),
        "the ranks' parameters differ: checksums {sums:016x?}"
    );
    Ok(say(format!("checksum {sum:016x} on all {ranks} rank(s)"))?)
}

/// AdamW for the matrices, which decay, or for the other parameters, which do not.
fn optimiser(model: &Gpt, matrices: bool) -> Result<AdamW> {
    let vars = model
        .parameters
        .iter()
        .map(|(_, var)| var)
        .filter(|var| (var.rank() == 2) == matrices);
    let weight_decay = if matrices { 0.1 } else { 0.0 };
    Ok(AdamW::new(
        vars.cloned().collect(),
        ParamsAdamW {
            beta2: 0.95,
            weight_decay,
            ..ParamsAdamW::default()
        },
    )?)
}

/// The share of the peak learning rate: up over a tenth of the steps, then a cosine down to 0.1.
fn schedule(step: usize, steps: usize) -> f64 {
    let done = step as f64 / steps as f64;
    if done < 0.1 {
        done / 0.1
    } else {
        0.55 + 0.45 * (PI * (done - 0.1) / 0.9).cos()
    }
}

/// Folds `words` into `sum`. A change to any one of them changes the result.
pub fn checksum(sum: u64, words: impl Iterator<Item = u32>) -> u64 {
    words.fold(sum, |sum, word| {
        (sum.rotate_left(5) ^ u64::from(word)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    })
}
