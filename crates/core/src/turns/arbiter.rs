//! Decides which tenant of one GPU may launch.
//!
//! Each has a clock that runs while it has the GPU, more slowly the more slots it holds. The tenant
//! whose clock is furthest behind gets a lease. When that ends its gate closes, and the next begins
//! once its queued work has drained, so the time in between is plainly its own. Where work overlaps
//! all the same, the time is split evenly by process at first, and settled later by the replay.

use std::collections::BTreeMap;

use gpuslice_ledger::gate::Gate;

use super::Id;
use super::replay::Tally;
use crate::tenancy::terms::Priority;

pub const LEASE: u64 = 16_000;
/// After this the next tenant starts anyway, and the driver takes turns between the two.
pub const LONGEST_DRAIN: u64 = 20_000;
/// A tenant that has waited this long is next, whatever it owes.
pub const LONGEST_WAIT: u64 = 2_000_000;
/// Nobody's debt is remembered beyond this much GPU time.
const LARGEST_DEBT: f64 = 10_000_000.0;
const LARGEST_REFUND: f64 = 200_000.0;
/// A tenant is alone once no other has had work for this long.
pub const ALONE_AFTER: u64 = 1_000_000;
/// What a slot weighs, against 1 for a `batch` one.
const SLOT_WEIGHT: f64 = 10.0;
/// The part of the GPU's time in which `latency` tenants may go first, between them.
const URGENT_SHARE: f64 = 0.75;
const FULL_BUDGET: f64 = 200_000.0;
/// A budget that has run out counts again from here.
const RESTORED_BUDGET: f64 = 50_000.0;
const BUDGET_CHECK: u64 = 5_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    /// How many of its processes have work queued.
    pub running: u32,
    pub is_waiting: bool,
}

impl Activity {
    pub fn has_work(self) -> bool {
        self.running > 0 || self.is_waiting
    }
}

/// What a tenant was charged in one round.
#[derive(Clone, Copy, Debug, Default)]
struct Bill {
    charged: f64,
    was_free: bool,
    /// Of the time in which it had work queued beside others, its part and theirs.
    own_overlap: f64,
    others_overlap: f64,
}

#[derive(Debug)]
struct Tenant {
    id: Id,
    weight: f64,
    activity: Activity,
    clock: f64,
    /// When it last had its turn, or no work.
    served_at: u64,
    /// Only for `latency`.
    budget: Option<f64>,
    has_budget: bool,
    bill: Bill,
    unsettled: Bill,
    /// GPU time that it will not be charged for. It lapses after an idle round.
    refund: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Turn {
    #[default]
    Nobody,
    Leased {
        id: Id,
        until: u64,
        is_overdue: bool,
    },
    Draining {
        id: Id,
        until: u64,
    },
}

#[derive(Debug, Default)]
pub struct Arbiter {
    tenants: Vec<Tenant>,
    turn: Turn,
    /// The least clock among those with work. It never goes back.
    clock: f64,
    /// How far one lease moves the clock of the tenant that has that one.
    last_lease: f64,
    stepped_at: u64,
    /// The one tenant that has had work lately, and since when it has been the only one.
    only: Option<(Id, u64)>,
    /// Its gate is free, so it tells nobody what it does.
    alone: Option<Id>,
}

impl Arbiter {
    pub fn join(&mut self, id: Id, slots: u32, priority: Priority) {
        let weight =
            f64::from(slots.max(1)) * if priority == Priority::Batch { 1.0 } else { SLOT_WEIGHT };
        let budget = (priority == Priority::Latency).then_some(FULL_BUDGET);
        let (activity, clock, served_at) = (Activity::default(), self.clock, self.stepped_at);
        self.tenants.push(Tenant {
            id,
            weight,
            activity,
            clock,
            served_at,
            budget,
            has_budget: budget.is_some(),
            bill: Bill::default(),
            unsettled: Bill::default(),
            refund: 0.0,
        });
    }

    pub fn leave(&mut self, id: Id) {
        self.tenants.retain(|tenant| tenant.id != id);
        self.alone.take_if(|alone| *alone == id);
    }

    pub fn is_empty(&self) -> bool {
        self.tenants.is_empty()
    }

    /// Charges the time since the last step, takes in what each tenant is doing now, and decides.
    /// `look` is told whether the tenant may have changed unannounced; none means no change.
    /// Returns when to step again, if nothing changes before.
    pub fn step(
        &mut self,
        now: u64,
        mut look: impl FnMut(Id, bool) -> Option<Activity>,
    ) -> Option<u64> {
        self.charge(now);
        let mut earliest_arrival = f64::MAX;
        for tenant in &mut self.tenants {
            let had_work = tenant.activity.has_work();
            let may_have_changed = had_work || self.alone == Some(tenant.id);
            tenant.activity = look(tenant.id, may_have_changed).unwrap_or(tenant.activity);
            if !had_work {
                // Sleeping earns nothing, but a pause for breath does not forgive the last lease.
                tenant.clock = tenant.clock.max(self.clock - self.last_lease);
                tenant.served_at = now;
                earliest_arrival = earliest_arrival.min(if tenant.activity.has_work() {
                    tenant.clock
                } else {
                    f64::MAX
                });
            }
        }
        let least =
            self.with_work().map(|it| (it.clock, it.weight)).min_by(|a, b| a.0.total_cmp(&b.0));
        if let Some((clock, weight)) = least.filter(|(clock, _)| *clock > self.clock) {
            (self.clock, self.last_lease) = (clock, LEASE as f64 / weight);
        }
        let alone_at = self.note_company(now);
        if self.alone.is_some() {
            self.turn = Turn::Nobody;
            return None;
        }
        self.turn = self.next_turn(now, earliest_arrival);
        for at in 0..self.tenants.len() {
            if self.gate_of(&self.tenants[at]) != Gate::Closed {
                let Tenant { served_at, activity, .. } = &mut self.tenants[at];
                // It will not say so when it starts.
                (*served_at, activity.running) =
                    (now, activity.running.max(activity.is_waiting.into()));
            }
        }
        let turn_ends = match self.turn {
            Turn::Leased { until, .. } | Turn::Draining { until, .. } => Some(until),
            Turn::Nobody => None,
        };
        let budget_check =
            self.with_work().any(|it| it.budget.is_some()).then_some(now + BUDGET_CHECK);
        [turn_ends.filter(|_| least.is_some()), budget_check, alone_at].into_iter().flatten().min()
    }

    /// Ends a round, and corrects the one before it by its `tallies`, within the time that overlapped.
    /// A round stands if they cover other time than was charged: a lone tenant's, or an outsider's,
    /// or none of a tenant's that overlapped.
    pub fn settle(&mut self, now: u64, tallies: &BTreeMap<Id, Tally>) {
        self.charge(now);
        let ran = |id| tallies.get(&id).map_or(0.0, |tally| tally.ran as f64);
        let is_covered = |Tenant { id, unsettled, .. }: &Tenant| {
            !unsettled.was_free && (unsettled.own_overlap == 0.0 || ran(*id) > 0.0)
        };
        let is_comparable = self.tenants.iter().all(is_covered)
            && tallies.keys().all(|id| self.tenants.iter().any(|tenant| tenant.id == *id));
        for tenant in &mut self.tenants {
            let bill = std::mem::replace(&mut tenant.unsettled, std::mem::take(&mut tenant.bill));
            if tenant.unsettled.charged == 0.0 && !tenant.activity.has_work() {
                tenant.refund = 0.0;
            } else if is_comparable {
                let owed =
                    (ran(tenant.id) - bill.charged).max(-bill.own_overlap).min(bill.others_overlap);
                let balance = owed - tenant.refund;
                tenant.clock += balance.max(0.0) / tenant.weight;
                tenant.refund = (-balance).clamp(0.0, LARGEST_REFUND);
            }
        }
    }

    pub fn gates(&self) -> impl Iterator<Item = (Id, Gate, Activity)> {
        self.tenants.iter().map(|tenant| (tenant.id, self.gate_of(tenant), tenant.activity))
    }

    fn gate_of(&self, tenant: &Tenant) -> Gate {
        match (self.alone, self.turn) {
            (Some(alone), _) if alone == tenant.id => Gate::Free,
            (Some(_), _) => Gate::Paced,
            (_, Turn::Leased { id, .. }) if id == tenant.id => Gate::Paced,
            (_, Turn::Leased { is_overdue: true, .. }) => Gate::Closed,
            _ if tenant.has_budget => Gate::Paced,
            _ => Gate::Closed,
        }
    }

    fn with_work(&self) -> impl Iterator<Item = &Tenant> {
        self.tenants.iter().filter(|tenant| tenant.activity.has_work())
    }

    /// The driver divides the time between the processes that have work queued.
    fn charge(&mut self, now: u64) {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.stepped_at, now)) as f64;
        let elapsed_shared = if self.alone.is_some() { 0.0 } else { elapsed };
        let processes: f64 = self.tenants.iter().map(|it| f64::from(it.activity.running)).sum();
        // Those that recover while idle count too, or tenants that alternate would have it all.
        let is_refilling = |it: &Tenant| {
            it.budget.is_some_and(|budget| it.activity.has_work() || budget < FULL_BUDGET)
        };
        let urgent_weight: f64 =
            self.tenants.iter().filter(|it| is_refilling(it)).map(|it| it.weight).sum();
        for tenant in &mut self.tenants {
            let used = elapsed_shared * f64::from(tenant.activity.running) / processes.max(1.0);
            let refunded = used.min(tenant.refund);
            tenant.refund -= refunded;
            tenant.clock = (tenant.clock + (used - refunded) / tenant.weight)
                .min(self.clock + LARGEST_DEBT / tenant.weight);
            tenant.bill.charged += used;
            tenant.bill.was_free |= self.alone.is_some();
            if (1.0..processes).contains(&f64::from(tenant.activity.running)) {
                tenant.bill.own_overlap += used;
                tenant.bill.others_overlap += elapsed_shared - used;
            }
            if let Some(budget) = &mut tenant.budget {
                let among = urgent_weight.max(tenant.weight);
                *budget = (*budget + elapsed * URGENT_SHARE * tenant.weight / among - used)
                    .min(FULL_BUDGET);
                tenant.has_budget = *budget > if tenant.has_budget { 0.0 } else { RESTORED_BUDGET };
            }
        }
    }

    /// Returns when the only tenant with work will count as alone.
    fn note_company(&mut self, now: u64) -> Option<u64> {
        let mut ids = self.with_work().map(|tenant| tenant.id);
        let (first, second) = (ids.next(), ids.next());
        drop(ids);
        self.only = match (first, second) {
            (Some(_), Some(_)) => None,
            (Some(id), None) if self.only.is_none_or(|(only, _)| only != id) => Some((id, now)),
            _ => self.only,
        };
        self.alone = self.only.filter(|(_, since)| now >= since + ALONE_AFTER).map(|(id, _)| id);
        self.only.map(|(_, since)| since + ALONE_AFTER)
    }

    fn next_turn(&self, now: u64, earliest_arrival: f64) -> Turn {
        let find = |id| self.with_work().find(|tenant| tenant.id == id);
        let overdue = self
            .with_work()
            .filter(|it| now >= it.served_at + LONGEST_WAIT)
            .min_by_key(|it| it.served_at);
        let furthest_behind = self.with_work().min_by(|a, b| a.clock.total_cmp(&b.clock));
        let Some(next) = overdue.or(furthest_behind) else {
            // The last holder is the likeliest to come back, and then need not ask.
            return match self.turn {
                Turn::Leased { id, .. } | Turn::Draining { id, .. } => {
                    Turn::Leased { id, until: now, is_overdue: false }
                }
                Turn::Nobody => Turn::Nobody,
            };
        };
        let lease = Turn::Leased { id: next.id, until: now + LEASE, is_overdue: overdue.is_some() };
        let is_urgent = overdue.is_none() && self.with_work().any(|tenant| tenant.has_budget);
        match self.turn {
            Turn::Leased { id, until, is_overdue: true } if now < until && find(id).is_some() => {
                self.turn
            }
            _ if is_urgent => Turn::Nobody,
            Turn::Leased { id, until, .. } => match find(id) {
                Some(holder) if now < until && holder.clock <= earliest_arrival => self.turn,
                Some(holder) if holder.id != next.id && holder.activity.running > 0 => {
                    Turn::Draining { id, until: now + LONGEST_DRAIN }
                }
                _ => lease,
            },
            Turn::Draining { id, until }
                if now < until && find(id).is_some_and(|it| it.activity.running > 0) =>
            {
                self.turn
            }
            Turn::Draining { .. } | Turn::Nobody => lease,
        }
    }
}
