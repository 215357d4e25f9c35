//! What each thread does: every row of the plan, then each pair of ranks.

use anyhow::Result;
use nccl_fabric::results::Pair;

use super::measure::Bench;
use crate::plan::Case;
use crate::record::{Footer, Line};
use crate::render::Output;

/// What a thread has measured. All threads count; only the one that reports keeps the rows.
#[derive(Default)]
pub struct Harvest {
    pub lines: Vec<Line>,
    pub footer: Footer,
    busbw_sum: f64,
    measurements: f64,
}

impl Harvest {
    /// Measures every row.
    pub fn sweep(&mut self, bench: &mut Bench, mut output: Option<&mut Output>) -> Result<()> {
        let plan = bench.plan;
        let cycles = plan.options.flags.run_cycles;
        for &case in &plan.cases {
            bench.warm_up(case, |bytes| {
                output
                    .iter()
                    .for_each(|output| output.announce("warming up at", bytes))
            })?;
            let passes = (0u64..).take_while(|&cycle| cycles == 0 || cycle < cycles.into());
            for bytes in passes.flat_map(|_| plan.sizes.iter()) {
                output
                    .iter()
                    .for_each(|output| output.announce("measuring", bytes));
                let line = bench.line(case, bytes)?;
                for timing in &line.timings {
                    self.footer.out_of_bounds += timing.failed_threads;
                    self.busbw_sum += timing.measurement.busbw;
                    self.measurements += 1.0;
                }
                self.footer.average = Some(self.busbw_sum / self.measurements);
                if let Some(output) = &mut output {
                    output.line(&line)?;
                    self.lines.extend(Some(line).filter(|_| cycles > 0));
                }
            }
        }
        Ok(())
    }

    /// Measures the largest size between the two `ranks` of `bench`'s communicator.
    pub fn pair(
        &mut self,
        bench: &mut Bench,
        case: Case,
        ranks: [usize; 2],
        output: Option<&Output>,
    ) -> Result<()> {
        let bytes = bench
            .plan
            .sizes
            .iter()
            .last()
            .unwrap_or(bench.plan.sizes.first);
        output.inspect(|output| {
            output.announce(&format!("ranks {} and {} at", ranks[0], ranks[1]), bytes)
        });
        let line = bench.line(case, bytes)?;
        self.footer.out_of_bounds += line
            .timings
            .iter()
            .map(|timing| timing.failed_threads)
            .sum::<u64>();
        self.footer.pairs.push(Pair::new(
            ranks,
            line.planned.size,
            line.row().busbw().unwrap_or(f64::NAN),
        ));
        Ok(())
    }
}
