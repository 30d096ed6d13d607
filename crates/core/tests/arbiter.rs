//! The arbiter's promises, against made-up tenants on a made-up clock. Times are microseconds.
#![cfg(test)]

use std::collections::BTreeMap;

use gpuslice_core::tenancy::terms::Priority::{self, Batch, Latency, Normal};
use gpuslice_core::turns::arbiter::{
    ALONE_AFTER, Activity, Arbiter, LEASE, LONGEST_DRAIN, LONGEST_WAIT,
};
use gpuslice_core::turns::replay::Tally;
use gpuslice_ledger::gate::Gate;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const STEP: u64 = 500;
const SECOND: u64 = 1_000_000;
const ROUND: u64 = 200_000;
/// Where work overlaps, each has the GPU for this long in turn, or until its kernel ends.
const SLICE: u64 = 2000;

/// Launches one kernel at a time from `starts_at` on, with a pause after each.
#[derive(Clone, Debug)]
struct Tenant {
    slots: u32,
    priority: Priority,
    kernel: u64,
    pause: u64,
    starts_at: u64,
}

fn busy(slots: u32, priority: Priority) -> Tenant {
    Tenant { slots, priority, kernel: 1000, pause: 0, starts_at: 0 }
}

#[derive(Clone, Debug, Default)]
struct Outcome {
    /// Since `counted_from`.
    ran: f64,
    longest_wait: u64,
    last_gate: Gate,
}

fn tallies(ran: impl Iterator<Item = u64>) -> BTreeMap<u64, Tally> {
    (0..).zip(ran.map(|ran| Tally { ran, ..Tally::default() })).collect()
}

/// Steps the arbiter only when something changes or it asks. Panics if the GPU idles with work waiting.
fn simulate(tenants: &[Tenant], counted_from: u64, until: u64) -> Vec<Outcome> {
    let (mut arbiter, mut outcomes) = (Arbiter::default(), vec![Outcome::default(); tenants.len()]);
    (0..).zip(tenants).for_each(|(id, it)| arbiter.join(id, it.slots, it.priority));
    // The work left of its kernel, and since when its next has been ready.
    let mut states: Vec<_> = tenants.iter().map(|it| (0.0, it.starts_at)).collect();
    let (mut told, mut due) = (Vec::new(), None);
    let (mut this_round, mut last_round) = (vec![0.0; tenants.len()], Vec::new());
    for now in (0..until).step_by(STEP as usize) {
        if now.is_multiple_of(ROUND) {
            arbiter.settle(now, &tallies(last_round.into_iter().map(|ran: f64| ran as u64)));
            last_round = std::mem::replace(&mut this_round, vec![0.0; tenants.len()]);
        }
        let activity = |((left, ready_at), outcome): (&(f64, u64), &Outcome)| {
            let is_ready = *left <= 0.0 && now >= *ready_at;
            let is_open = outcome.last_gate != Gate::Closed;
            Activity {
                running: (*left > 0.0 || (is_ready && is_open)).into(),
                is_waiting: is_ready && !is_open,
            }
        };
        let activities: Vec<_> = states.iter().zip(&outcomes).map(activity).collect();
        if activities != told || due.is_some_and(|due| now >= due) {
            due = arbiter.step(now, |id, _| Some(activities[id as usize]));
            assert!(due.is_none_or(|due| due > now));
            arbiter.gates().for_each(|(id, gate, _)| outcomes[id as usize].last_gate = gate);
            told = activities.clone();
        }
        for (((left, ready_at), outcome), (tenant, said)) in
            states.iter_mut().zip(&mut outcomes).zip(tenants.iter().zip(&activities))
        {
            if *left <= 0.0 && now >= *ready_at {
                outcome.longest_wait = outcome.longest_wait.max(now - *ready_at);
                *left = if said.running > 0 || outcome.last_gate != Gate::Closed {
                    tenant.kernel as f64
                } else {
                    0.0
                };
            }
        }
        let running: Vec<_> = (0..tenants.len()).filter(|at| states[*at].0 > 0.0).collect();
        assert!(!running.is_empty() || activities.iter().all(|it| !it.has_work()), "idle at {now}");
        let turn = |at: &usize| tenants[*at].kernel.min(SLICE) as f64;
        let all_turns: f64 = running.iter().map(turn).sum();
        for at in running {
            let ran = STEP as f64 * turn(&at) / all_turns;
            states[at] = (states[at].0 - ran, now + STEP + tenants[at].pause);
            this_round[at] += ran;
            outcomes[at].ran += if now >= counted_from { ran } else { 0.0 };
        }
    }
    outcomes
}

fn shares(tenants: &[Tenant], counted_from: u64, until: u64) -> Vec<u64> {
    let share =
        |outcome: &Outcome| (100.0 * outcome.ran / (until - counted_from) as f64).round() as u64;
    simulate(tenants, counted_from, until).iter().map(share).collect()
}

fn any_tenant() -> impl Strategy<Value = Tenant> {
    let kernel = prop_oneof![4 => 500..5000u64, 2 => 5000..200_000u64, 1 => Just(u64::MAX)];
    let pause = prop_oneof![Just(0), 0..50_000u64];
    (1..48u32, prop::sample::select(&[Latency, Normal, Batch][..]), kernel, pause, 0..2 * SECOND)
        .prop_map(|(slots, priority, kernel, pause, starts_at)| Tenant {
            slots,
            priority,
            kernel,
            pause,
            starts_at,
        })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn nobody_starves_and_the_gpu_never_idles_with_work_waiting(tenants in prop::collection::vec(any_tenant(), 1..8)) {
        let bound = LONGEST_WAIT + tenants.len() as u64 * (LEASE + LONGEST_DRAIN + 2 * STEP);
        for outcome in simulate(&tenants, 0, 7 * SECOND) {
            prop_assert!(outcome.longest_wait <= bound && outcome.ran > 0.0, "{outcome:?}");
        }
    }

    #[test]
    fn busy_tenants_share_by_slots_whatever_their_kernels(mix in prop::collection::vec((1..5u32, 1..60u64), 2..5)) {
        let tenants: Vec<_> = mix.iter().map(|&(slots, ms)| Tenant { kernel: 1000 * ms, ..busy(slots, Normal) }).collect();
        let slots: u32 = mix.iter().map(|(slots, _)| slots).sum();
        for (share, tenant) in shares(&tenants, 0, 8 * SECOND).into_iter().zip(&tenants) {
            prop_assert!(share.abs_diff((100 * tenant.slots / slots).into()) <= 3, "{share} for {tenant:?}");
        }
    }

    #[test]
    fn sleeping_banks_no_credit(slept in 0..5 * SECOND) {
        let tenants = [busy(1, Normal), busy(1, Normal), Tenant { starts_at: slept, ..busy(1, Normal) }];
        prop_assert!(shares(&tenants, slept, slept + SECOND)[2] <= 37);
    }
}

#[test]
fn batch_keeps_a_floor_and_latency_has_a_ceiling() {
    assert_eq!(shares(&[busy(1, Normal), busy(1, Batch)], SECOND, 11 * SECOND), [91, 9]);
    let greedy = shares(&[busy(1, Latency), busy(1, Normal)], SECOND, 11 * SECOND);
    assert!((73..=77).contains(&greedy[0]), "{greedy:?}");
}

#[test]
fn latency_tenants_that_alternate_share_one_ceiling() {
    let mut arbiter = Arbiter::default();
    (0..).zip([Latency, Latency, Normal]).for_each(|(id, priority)| arbiter.join(id, 1, priority));
    let (mut is_open, mut turns_of_normal, steps) = ([true; 3], 0, 20 * SECOND / STEP);
    for now in (0..steps).map(|step| step * STEP) {
        arbiter.step(now, |id, _| {
            let (has_work, is_open) = (id == 2 || now / 100_000 % 2 == id, is_open[id as usize]);
            Some(Activity {
                running: (has_work && is_open).into(),
                is_waiting: has_work && !is_open,
            })
        });
        arbiter.gates().for_each(|(id, gate, _)| is_open[id as usize] = gate != Gate::Closed);
        turns_of_normal += u64::from(is_open[2]);
    }
    assert!(100 * turns_of_normal / steps >= 22, "{turns_of_normal} of {steps}");
}

#[test]
fn a_latency_tenant_within_its_budget_is_never_held() {
    let service = Tenant { kernel: 3000, pause: 9000, ..busy(1, Latency) };
    let outcomes = simulate(&[service, busy(8, Normal), busy(8, Normal)], 0, 5 * SECOND);
    assert!(outcomes[0].longest_wait < STEP);
}

#[test]
fn a_lone_tenant_is_free_until_another_has_work() {
    let tenants = [busy(1, Batch), Tenant { starts_at: 2 * SECOND, ..busy(1, Normal) }];
    let gates = |until| Vec::from_iter(simulate(&tenants, 0, until).iter().map(|it| it.last_gate));
    assert_eq!(gates(ALONE_AFTER + 2 * STEP), [Gate::Free, Gate::Paced]);
    assert!(gates(2 * SECOND + 2 * STEP).contains(&Gate::Closed));
}

#[test]
fn long_kernels_gain_nothing_from_overlapping_short_ones() {
    for kernel in [50_000, 200_000, 500_000] {
        let tenants = [Tenant { kernel, ..busy(1, Normal) }, busy(1, Normal)];
        let share = shares(&tenants, 0, 40 * SECOND)[0];
        assert!((49..=51).contains(&share), "{share} with kernels of {kernel}");
    }
}

/// How many leases in a row the second tenant gets after a round with `running` processes of each,
/// for which the replay says that they `ran` so many leases.
fn leases_after_settling(running: [u32; 2], ran: &[u64]) -> usize {
    let (mut arbiter, round) = (Arbiter::default(), 12 * LEASE);
    (0..2).for_each(|id| arbiter.join(id, 1, Normal));
    arbiter.step(0, |id, _| Some(Activity { running: running[id as usize], is_waiting: true }));
    arbiter.settle(round, &BTreeMap::new());
    arbiter.settle(round, &tallies(ran.iter().map(|leases| leases * LEASE)));
    let is_the_seconds = |lease: &u64| {
        let waiting = Activity { running: 0, is_waiting: true };
        // The second pauses first, as one that waits for its kernels does.
        let now = round + lease * LEASE;
        arbiter.step(now, |id, _| Some(if id == 0 { waiting } else { Activity::default() }));
        arbiter.step(now, |_, _| Some(waiting));
        arbiter.gates().any(|(id, gate, _)| id == 1 && gate == Gate::Paced)
    };
    (0..100).take_while(is_the_seconds).count()
}

#[test]
fn only_overlapping_time_that_the_replay_covers_is_settled() {
    let (overlapping, apart) = ([1, 1], [1, 0]);
    let unsettled = |running| leases_after_settling(running, &[]);
    assert_eq!(unsettled(overlapping), 0);
    assert!(leases_after_settling(overlapping, &[8, 4]) >= 3);
    assert_eq!(leases_after_settling(overlapping, &[12, 0]), 0);
    assert_eq!(leases_after_settling(overlapping, &[6, 3, 3]), 0);
    assert_eq!(leases_after_settling(apart, &[1000, 1]), unsettled(apart));
}
