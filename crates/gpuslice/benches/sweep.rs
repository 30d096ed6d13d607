//! The real arbiter and the simulator's engine in virtual time, over slices, switch costs and
//! numbers of tenants. The shim is modelled: it keeps two kernels queued, and news takes time.

use std::collections::VecDeque;
use std::process::ExitCode;

use gpuslice_core::tenancy::terms::Priority;
use gpuslice_core::turns::arbiter::{Activity, Arbiter};
use gpuslice_ledger::gate::Gate;
use gpuslice_sim::engine::{Engine, Timing};

/// Times here are microseconds. News takes up to one step each way.
const STEP: u64 = 100;
const WARM_UP: u64 = 1_000_000;
const LENGTH: u64 = 30_000_000;
const KERNEL: u64 = 1000;
const REQUEST: u64 = 3000;

struct Tenant {
    slots: u32,
    priority: Priority,
    /// Where its queued kernels end.
    queued: VecDeque<u64>,
    /// Since when a request has been due, or when the next is.
    request_at: u64,
}

struct Outcome {
    /// Each tenant's, of the GPU's time.
    shares: Vec<f64>,
    p99: u64,
}

fn simulate(timing: Timing, wanted: &[(u32, Priority)], is_fair: bool) -> Outcome {
    let (mut engine, mut arbiter, mut latencies) =
        (Engine::default(), Arbiter::default(), Vec::new());
    let tenant = |&(slots, priority)| Tenant {
        slots,
        priority,
        queued: VecDeque::new(),
        request_at: WARM_UP,
    };
    let mut tenants: Vec<_> = wanted.iter().map(tenant).collect();
    (1..).zip(&tenants).for_each(|(id, tenant)| arbiter.join(id, tenant.slots, tenant.priority));
    let (mut gates, mut told, mut due) = (vec![Gate::Paced; tenants.len()], Vec::new(), None);
    let mut served = vec![0; tenants.len()];
    for now in (0..WARM_UP + LENGTH).step_by(STEP as usize) {
        engine.advance(1000 * now, timing, |run| {
            served[run.id as usize - 1] += run.length * u64::from(now > WARM_UP)
        });
        let mut activities = Vec::new();
        for ((id, tenant), gate) in (1..).zip(&mut tenants).zip(&gates) {
            let (context, is_service) = (engine.context(id), tenant.priority == Priority::Latency);
            while tenant.queued.pop_front_if(|ends| *ends <= context.served).is_some() {
                if is_service {
                    latencies.push(now - tenant.request_at);
                    tenant.request_at = now + 8000 + latencies.len() as u64 * 7919 % 15_000;
                }
            }
            let (depth, kernel) = if is_service {
                (usize::from(now >= tenant.request_at), REQUEST)
            } else {
                (2, KERNEL)
            };
            while tenant.queued.len() < depth && *gate != Gate::Closed {
                tenant.queued.push_back(context.submit(context.demand, 1000 * kernel));
            }
            activities.push(Activity {
                running: (!tenant.queued.is_empty()).into(),
                is_waiting: tenant.queued.len() < depth,
            });
        }
        if is_fair && (activities != told || due.is_some_and(|due| now >= due)) {
            due = arbiter.step(now, |id, _| Some(activities[id as usize - 1]));
            (gates, told) = (arbiter.gates().map(|(_, gate, _)| gate).collect(), activities);
        }
    }
    latencies.sort();
    let shares = served.iter().map(|it| *it as f64 / (1000 * LENGTH) as f64).collect();
    Outcome { shares, p99: latencies.get(latencies.len() * 99 / 100).copied().unwrap_or(0) }
}

fn main() -> ExitCode {
    println!(
        "Simulator, virtual time. The worst of 2, 7, 16 and 48 busy tenants, with 1 and 3 slots in turn."
    );
    println!(
        "slice, ms  switch, us  share error, points  throughput, % of the driver's  p99 beside six, ms  the driver's"
    );
    let mut misses = Vec::new();
    for (slice, switch) in
        [1, 2, 5].into_iter().flat_map(|slice| [25, 100, 750].map(|switch| (slice, switch)))
    {
        let timing = Timing { slice: slice * 1_000_000, switch: switch * 1000 };
        let (mut error, mut kept) = (0f64, f64::MAX);
        for count in [2, 7, 16, 48] {
            let tenants: Vec<_> =
                (0..count).map(|at| (1 + 2 * (at % 2), Priority::Normal)).collect();
            let [driver, fair] =
                [false, true].map(|is_fair| simulate(timing, &tenants, is_fair).shares);
            let (total, slots) =
                (fair.iter().sum::<f64>(), tenants.iter().map(|it| f64::from(it.0)).sum::<f64>());
            let errors = fair
                .iter()
                .zip(&tenants)
                .map(|(share, it)| 100.0 * (share / total - f64::from(it.0) / slots).abs());
            (error, kept) = (
                errors.fold(error, f64::max),
                kept.min(100.0 * total / driver.iter().sum::<f64>()),
            );
        }
        let mut tenants = vec![(1, Priority::Normal); 6];
        tenants.push((1, Priority::Latency));
        let [driver, fair] =
            [false, true].map(|is_fair| simulate(timing, &tenants, is_fair).p99 as f64 / 1000.0);
        println!("{slice:9}{switch:12}{error:21.2}{kept:31.1}{fair:20.1}{driver:14.1}");
        let targets =
            [("shares", error <= 3.0), ("throughput", kept >= 95.0), ("p99", fair <= driver / 3.0)];
        misses.extend(
            targets
                .iter()
                .filter(|(_, is_met)| !is_met)
                .map(|(name, _)| format!("{name} at {slice} ms and {switch} us")),
        );
    }
    misses.iter().for_each(|miss| println!("MISSED: {miss}"));
    if misses.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
