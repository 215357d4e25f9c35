//! One sweep of a job that has joined, from choosing GPUs to the exit status.

use std::fs::File;

use anyhow::Result;
use nccl::Communicator;
use nccl::job::Job;
use nccl_fabric::results::{Judge, Outcome, Profile, Report};
use nccl_fabric::{Severity, Topology};
use nccl_sys::Library;

use super::crew::{Crew, Gpu};
use super::diagnosis::{self, Observer};
use super::measure::Bench;
use super::site::Site;
use super::team::{self, Team};
use super::worker::Harvest;
use super::{connect, deadline};
use crate::exit::{self, Exit};
use crate::plan::{Groups, Options, Plan};
use crate::record::{Header, local_time};
use crate::render::{Output, stored};

/// One process's share of a sweep.
pub struct Session<'a> {
    pub options: &'a Options,
    pub job: &'a Job,
    pub library: &'static Library,
    /// Absent when the job has one rank.
    pub observer: Option<&'a mut Observer>,
    /// Tells the other processes of an error. Call it before any teardown, which may wait for them.
    pub fail: &'a (dyn Fn(&anyhow::Error) + Sync),
}

impl Session<'_> {
    /// Runs the sweep. Every process returns the same status.
    pub fn run(mut self, stdout: File) -> Result<Exit> {
        let (options, job, started) = (self.options, self.job, local_time());
        let patience = deadline::for_start(&options.flags);
        let mut output = (job.rank() == 0)
            .then(|| Output::open(options, &stdout))
            .transpose()?;
        let groups = Groups::new(options, job.world_size());
        let site = Site::survey(options, job, &groups)?;
        let limit = site.size_limit(options, &groups)?;
        let plan = groups.plan(job.rank(), limit, site.has_fp8())?;
        if let Some(observer) = &mut self.observer {
            observer.meet(job, &plan)?;
            if let Some(finding) = observer.impossible(&plan) {
                let refusal = output.map(|_| Output::refuse(options, &stdout, finding));
                job.barrier(patience)?;
                return refusal.unwrap_or(Ok(Exit::Failed));
            }
        }
        let header = Header {
            started,
            version: self.library.version(),
            library: self.library.path().display().to_string(),
            seats: site.seats(),
            lowered_to: Some(limit).filter(|&limit| limit < options.flags.maxbytes),
            rehearsal: match self.library.is_stand_in() {
                true => Some("stand-in library"),
                false => site.is_shared().then_some("ranks share a GPU"),
            },
            notices: [site.binding_notice(), plan.skip_notice()]
                .into_iter()
                .flatten()
                .collect(),
        };
        output
            .iter_mut()
            .try_for_each(|output| output.start(&plan, &header))?;

        let mut rig = connect::Rig::build(job, self.library, &site.contexts, &groups, &plan)?;
        let mut finish = || {
            let mut harvest = self.measure(
                &plan,
                &mut rig.gpus,
                &rig.comms,
                site.seed(),
                output.as_mut(),
            )?;
            harvest.footer.memory = rig.memory_used(job, &options.flags)?;
            harvest.footer.last_error = connect::last_error(self.library);
            let report = self.conclude(&plan, &header, &harvest)?;
            output.iter_mut().try_for_each(|output| {
                output.finish(&plan, &harvest.lines, &harvest.footer, &report)
            })?;
            // No rank ends before the report is out: a launcher kills the rest when one fails.
            let exit = job.broadcast(0, &[status(options, &report) as u8], None)?;
            Ok(exit::from_code(exit[0]))
        };
        finish().inspect_err(self.fail)
    }

    /// Runs the threads, and returns what the first one measured.
    fn measure(
        &self,
        plan: &Plan,
        gpus: &mut [Gpu],
        comms: &[Communicator],
        seed: u64,
        mut output: Option<&mut Output>,
    ) -> Result<Harvest> {
        let flags = &self.options.flags;
        let teams = Team::new(
            self.job,
            flags.nthreads as usize,
            deadline::for_start(flags),
        );
        let crews = gpus
            .chunks_mut(flags.ngpus as usize)
            .zip(comms.chunks(flags.ngpus as usize));
        let mut threads = teams.into_iter().zip(crews);
        let (fail, uncabled) = (
            self.fail,
            self.observer
                .as_ref()
                .map(|observer| observer.uncabled())
                .unwrap_or_default(),
        );
        let work = |(team, (gpus, comms)): (Team, (&mut [Gpu], &[Communicator])),
                    mut output: Option<&mut Output>| {
            let (mut harvest, mut seed) = (Harvest::default(), seed);
            let mut bench = Bench {
                team: &team,
                crew: Crew::new(gpus, comms),
                plan,
                seed: &mut seed,
            };
            let mut outcome = harvest.sweep(&mut bench, output.as_deref_mut());
            if flags.pairs && outcome.is_ok() {
                outcome = measure_pairs(bench, &uncabled, &mut harvest, output.as_deref());
            }
            if let Err(error) = &outcome {
                fail(error);
                team.give_up(exit::status(error) as u8, &format!("{error:#}"));
            }
            outcome.map(|()| harvest)
        };
        std::thread::scope(|scope| {
            let first = threads.next().expect("there is at least one thread");
            let others: Vec<_> = threads
                .map(|thread| scope.spawn(|| work(thread, None)))
                .collect();
            let harvest = work(first, output.take());
            for other in others {
                connect::joined(other)?;
            }
            harvest
        })
    }

    /// Judges the run. Only the first process's report has the rows.
    fn conclude(&self, plan: &Plan, header: &Header, harvest: &Harvest) -> Result<Report> {
        let (flags, patience) = (
            &self.options.flags,
            deadline::for_start(&self.options.flags),
        );
        let mut run = stored::measured(plan, header, &harvest.lines, &harvest.footer);
        let mut report = stored::report();
        report.topology = self
            .observer
            .as_ref()
            .map_or(Topology::Unknown, |observer| observer.topology());
        if let Some(observer) = &self.observer {
            let evidence = team::gather(self.job, &observer.evidence(), patience)?;
            report.findings = observer.conclude(&mut run, evidence);
        }
        let judge = match self.library.is_stand_in() {
            true => Judge::new().profile(Profile::None),
            false => Judge::new()
                .profile(flags.profile)
                .min_busbw(flags.min_busbw),
        };
        report
            .findings
            .extend(judge.topology(report.topology).judge(&mut run));

        let is_short = matches!(run.verdict.result, Outcome::Fail | Outcome::Inconclusive)
            || self.options.variables.accepts(run.avg_busbw) == Some(false)
            || report
                .findings
                .iter()
                .any(|finding| finding.severity != Severity::Note);
        let explains = is_short && self.observer.is_some() && run.rehearsal.is_none();
        if self.job.broadcast(0, &[explains.into()], patience)? == [1] {
            let snapshot = crate::cluster::snapshot(Some(self.library.path()));
            diagnosis::explain_miss(
                &team::gather(self.job, &snapshot, patience)?,
                &mut report.findings,
            );
        }
        report.findings = diagnosis::merged(report.findings);
        report.runs.push(run);
        Ok(report)
    }
}

/// Measures each cabled pair while the other ranks wait. Each process has one rank.
fn measure_pairs(
    whole: Bench,
    uncabled: &[(usize, usize)],
    harvest: &mut Harvest,
    output: Option<&Output>,
) -> Result<()> {
    let Bench {
        team,
        crew,
        plan,
        seed,
    } = whole;
    let (pair_plan, world) = (plan.for_pair()?, &crew.comms[0]);
    crew.set_timeout(deadline::for_start(&plan.options.flags));
    let pairs = (0..plan.ranks).flat_map(|a| (a + 1..plan.ranks).map(move |b| (a, b)));
    for (a, b) in pairs.filter(|pair| !uncabled.contains(pair)) {
        let comm = world.split([a, b].contains(&world.rank()).then_some(0), 0)?;
        let gpus = &mut crew.gpus[..usize::from(comm.is_some())];
        let mut bench = Bench {
            team,
            crew: Crew::new(gpus, comm.as_slice()),
            plan: &pair_plan,
            seed,
        };
        harvest.pair(&mut bench, pair_plan.cases[0], [a, b], output)?;
    }
    Ok(())
}

/// Under an nccl-tests name, only what fails there fails here, and thresholds that were asked for.
fn status(options: &Options, report: &Report) -> Exit {
    let (flags, run) = (&options.flags, &report.runs[0]);
    let is_advice = options.alias.is_some() && flags.profile.is_none() && flags.min_busbw.is_none();
    if run.has_wrong_data() || options.variables.accepts(run.avg_busbw) == Some(false) {
        Exit::Missed
    } else if is_advice {
        Exit::Fine
    } else if report.has_failed_run() {
        Exit::Missed
    } else if report.has_error() {
        Exit::Failed
    } else {
        Exit::Fine
    }
}
