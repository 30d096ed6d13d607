//! Holds what NVML shows against each tenant's budget and ledger.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use gpuslice_ledger::settings::Overhead;

use super::overhead::{Books, reconcile};
use super::record::{Record, Shim};
use super::register::{Register, Tenant};
use crate::hardware::{Gpu, MIB};
use crate::holders::Container;
use crate::node::Node;
use crate::notice::{Notice, PodRef};
use crate::plan::Plan;
use crate::usage::meter::{Meter, Seen};
use crate::usage::report::{ShimState, Usage};

/// NVML and the ledger are read at different moments, so a single look proves nothing.
const REPORT_AFTER: Duration = Duration::from_secs(2);
const EVICT_AFTER: Duration = Duration::from_secs(30);
/// Between Events of one kind about one container.
const QUIET_FOR: Duration = Duration::from_secs(600);
const BETWEEN_EVICTIONS: Duration = Duration::from_secs(60);
/// The driver may load this much code for a tenant that has already filled its budget.
const TOLERATED_EXCESS: u64 = 256 * MIB;

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    /// For a folder's device, by its place in the record.
    SetOverhead(String, usize, Overhead),
    Announce(Notice),
    Evict(PodRef, String),
}

/// One look at every ledger, by folder, taken just after a sample.
#[derive(Debug, Default)]
pub struct Reading {
    pub books: HashMap<String, Books>,
    /// False if it came so late that the next sample may have been taken first.
    pub is_prompt: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    OverBudget,
    WithoutShim,
    BadAnnotation,
    Refused,
}

#[derive(Debug, Default)]
struct Case {
    since: Option<Duration>,
    evictable_since: Option<Duration>,
    announced_at: Option<Duration>,
    evicted_at: Option<Duration>,
}

struct Finding {
    kind: Kind,
    message: String,
    is_evictable: bool,
}

/// By pod UID, container and GPU.
type Subject = (String, String, String);

/// What the reports add for a container on a GPU.
#[derive(Debug, Default)]
struct Standing {
    budget: Option<u64>,
    shim: Option<ShimState>,
    refusals: Option<u64>,
    unknown_calls: Option<u64>,
}

#[derive(Debug, Default)]
pub struct Auditor {
    last: Reading,
    overheads: HashMap<(String, usize), Overhead>,
    /// By folder and device: the count at the last Event, and its time.
    refusals: HashMap<(String, usize), (u64, Duration)>,
    cases: BTreeMap<(Subject, Kind), Case>,
    standings: HashMap<(String, Container), Standing>,
}

/// A container on one GPU, with all that is known of it.
struct Examined<'a> {
    gpu: &'a Gpu,
    seen: Seen<'a>,
    tenant: Option<(&'a String, &'a Record, usize)>,
}

impl Auditor {
    pub fn has_processes(&self, folder: &str) -> bool {
        self.last.books.get(folder).is_some_and(|books| books.processes > 0)
    }

    pub fn audit(
        &mut self,
        (node, meter, register): (&Node, &Meter, &Register),
        reading: Reading,
        now: Duration,
    ) -> Vec<Action> {
        let earlier = std::mem::replace(&mut self.last, reading);
        let mut actions = self.announce_refusals(meter, register, now);
        let mut open = std::mem::take(&mut self.cases);
        let mut measured = HashMap::<(&String, usize), u64>::new();
        self.standings.clear();
        if let Some(plan) = node.config.plan().filter(|plan| plan.config.reports_memory_budgets) {
            for examined in examine(node, meter, register, now) {
                let Examined { gpu, seen, tenant } = &examined;
                if let (Some((folder, _, device)), Some(bytes @ 1..)) = (*tenant, seen.memory_bytes)
                {
                    *measured.entry((folder, device)).or_default() += bytes;
                }
                let (mut standing, findings) = self.assess(&examined, plan, register);
                for finding in findings {
                    let subject =
                        (seen.pod_uid.into(), seen.name.container.clone(), gpu.uuid.clone());
                    let key = (subject, finding.kind);
                    let mut case = open.remove(&key).unwrap_or_default();
                    let pod = meter.directory.pod_ref(seen.pod_uid, seen.name);
                    actions.extend(case.pursue(&finding, pod, plan.config.limits.evicts, now));
                    if finding.kind == Kind::WithoutShim && case.has_lasted(REPORT_AFTER, now) {
                        standing.shim = Some(ShimState::Missing);
                    }
                    self.cases.insert(key, case);
                }
                self.standings.insert((gpu.uuid.clone(), seen.name.clone()), standing);
            }
        }
        // A case that has ended is kept while it is quiet, so that one which flaps is not news.
        let quiet = open
            .into_iter()
            .filter(|(_, it)| it.announced_at.is_some_and(|at| now < at + QUIET_FOR));
        self.cases.extend(
            quiet.map(|(key, it)| (key, Case { since: None, evictable_since: None, ..it })),
        );
        actions.extend(self.reconcile_all(&earlier, &measured));
        actions
    }

    fn assess(
        &self,
        examined: &Examined,
        plan: &Plan,
        register: &Register,
    ) -> (Standing, Vec<Finding>) {
        let Examined { gpu, seen, tenant } = examined;
        let (limits, mut findings) = (&plan.config.limits, Vec::new());
        let mut find = |kind, is_evictable, text: String| {
            findings.push(Finding {
                kind,
                is_evictable,
                message: format!("Container {} {text}", seen.name.container),
            });
        };
        let replicas = plan.offers.get(&gpu.uuid).map_or(0, |offer| offer.replicas);
        let record =
            tenant.map(|(_, record, _)| record).filter(|it| it.is_mounted || it.run.is_some());
        let budget = match tenant.filter(|_| record.is_some()) {
            Some((_, record, device)) => record.shares.get(device).map(|it| record.budget(it)),
            None if replicas < 2 => None,
            None => plan.budget(gpu, seen.slots, replicas).map(|share| {
                let terms =
                    register.wishes.get(seen.pod_uid).map(|wishes| wishes.terms(limits, share));
                let terms = terms.transpose().unwrap_or_else(|refusal| {
                    find(
                        Kind::BadAnnotation,
                        false,
                        format!("would not be started under GPU memory limits: {refusal}"),
                    );
                    None
                });
                terms.and_then(|terms| terms.memory_bytes).unwrap_or(share)
            }),
        };
        let Some(budget) = budget else { return (Standing::default(), findings) };

        // One that started before limits were on has never been shown its budget.
        let shim = record.map_or(Shim::Off, |record| record.shim);
        if let Some(used) = seen.memory_bytes.filter(|used| *used > budget) {
            let outcome = if limits.are_enforced {
                ""
            } else {
                ". With `memory: limited` it would be refused"
            };
            let text = format!(
                "holds {} MiB of GPU {}, over its budget of {} MiB{outcome}",
                used.div_ceil(MIB),
                gpu.index,
                budget / MIB
            );
            find(Kind::OverBudget, shim != Shim::Off && used - budget > TOLERATED_EXCESS, text);
        }
        let books = tenant.and_then(|(folder, ..)| self.last.books.get(folder));
        let computing = seen.computing.unwrap_or(0);
        let joined = books.map_or(0, |books| books.processes);
        if limits.are_enforced && shim != Shim::OptedOut && computing > joined {
            let cause = match shim {
                Shim::Off => "It started before limits were turned on; create it again",
                _ => {
                    "A program in it may be static, use musl or RTLD_DEEPBIND, or have dropped the preload, or its ledger is damaged"
                }
            };
            let text = format!(
                "uses GPU {} without the shim, so its memory is not limited. {cause}",
                gpu.index
            );
            find(Kind::WithoutShim, shim == Shim::Preloaded, text);
        }
        let state = match shim {
            Shim::OptedOut => ShimState::OptedOut,
            Shim::Off if joined == 0 => ShimState::NotInjected,
            _ => ShimState::Active,
        };
        let counted = books.filter(|_| state == ShimState::Active);
        let device =
            counted.zip(*tenant).and_then(|(books, (.., device))| books.devices.get(device));
        let standing = Standing {
            budget: Some(budget),
            shim: limits.are_enforced.then_some(state),
            refusals: device.map(|device| device.refusals),
            unknown_calls: counted.map(|books| books.unknown_calls),
        };
        (standing, findings)
    }

    fn announce_refusals(
        &mut self,
        meter: &Meter,
        register: &Register,
        now: Duration,
    ) -> Vec<Action> {
        let (mut earlier, mut actions) = (std::mem::take(&mut self.refusals), Vec::new());
        for (folder, tenant @ Tenant { record, .. }) in &register.tenants {
            let devices = self.last.books.get(folder).into_iter().flat_map(|books| &books.devices);
            for (place, (books, share)) in
                devices.zip(&record.shares).enumerate().filter(|(_, it)| it.0.refusals > 0)
            {
                let key = (folder.clone(), place);
                let mut last = earlier.remove(&key);
                let is_news =
                    last.is_none_or(|(count, at)| count != books.refusals && now >= at + QUIET_FOR);
                if let Some((pod, container)) = is_news.then(|| name_of(tenant, meter)).flatten() {
                    let message = format!(
                        "Container {container} was refused {} MiB of GPU memory, past its budget of {} MiB",
                        books.last_refused_bytes.div_ceil(MIB),
                        record.budget(share) / MIB,
                    );
                    actions.push(Kind::Refused.announce(pod, message));
                    last = Some((books.refusals, now));
                }
                self.refusals.extend(last.map(|last| (key, last)));
            }
        }
        actions
    }

    fn reconcile_all(
        &mut self,
        earlier: &Reading,
        measured: &HashMap<(&String, usize), u64>,
    ) -> Vec<Action> {
        let (mut written, mut actions) = (std::mem::take(&mut self.overheads), Vec::new());
        let is_paired = earlier.is_prompt && self.last.is_prompt;
        for (folder, books) in &self.last.books {
            for (device, after) in books.devices.iter().enumerate() {
                let key = (folder.clone(), device);
                let current = written.remove(&key);
                let before = earlier.books.get(folder).and_then(|it| it.devices.get(device));
                let measured = measured.get(&(folder, device)).copied();
                // What an earlier agent wrote stands until there is something better.
                let can_tell = is_paired && (measured.is_some() || after.held.contexts == 0);
                let next = before.filter(|_| can_tell).map(|before| {
                    reconcile(current.unwrap_or_default(), [before, after], measured)
                });
                if let Some(next) = next.filter(|next| Some(*next) != current) {
                    actions.push(Action::SetOverhead(folder.clone(), device, next));
                }
                self.overheads.extend(next.or(current).map(|overhead| (key, overhead)));
            }
        }
        actions
    }

    /// The folder has been written anew, with no overhead in it.
    pub fn start_over(&mut self, folder: &str, is_new_tenant: bool) {
        self.overheads.retain(|(of, _), _| of != folder);
        if is_new_tenant {
            self.refusals.retain(|(of, _), _| of != folder);
            self.last.books.remove(folder);
        }
    }

    pub fn add_to(&self, usage: &mut Usage) {
        for gpu in usage.gpus.iter_mut().filter(|_| !self.standings.is_empty()) {
            for tenant in &mut gpu.tenants {
                let Some(standing) = self.standings.get(&(gpu.uuid.clone(), tenant.name.clone()))
                else {
                    continue;
                };
                tenant.memory_limit_bytes = standing.budget.or(tenant.memory_limit_bytes);
                (tenant.shim, tenant.memory_refusals) = (standing.shim, standing.refusals);
                tenant.unknown_calls = standing.unknown_calls;
            }
        }
    }
}

fn examine<'a>(
    node: &'a Node,
    meter: &'a Meter,
    register: &'a Register,
    now: Duration,
) -> Vec<Examined<'a>> {
    let mut tenants = HashMap::<(&str, &str, &str), _>::new();
    for (folder, Tenant { record, holders, .. }) in
        register.tenants.iter().filter(|(_, it)| it.left_at.is_none())
    {
        for (device, share) in record.shares.iter().enumerate() {
            let of_holder = |(uid, name): &'a (String, String)| {
                ((&**uid, &**name, &*share.gpu), (folder, record, device))
            };
            tenants.extend(holders.iter().map(of_holder));
        }
    }
    let on_each =
        node.gpus.iter().flat_map(|gpu| meter.seen(&gpu.uuid, now).map(move |seen| (gpu, seen)));
    let examined = on_each.map(|(gpu, seen)| {
        let tenant = tenants.get(&(seen.pod_uid, &*seen.name.container, &*gpu.uuid)).copied();
        Examined { gpu, seen, tenant }
    });
    examined.collect()
}

/// An init container and its successor share a ledger, so both are named.
fn name_of(Tenant { record, holders, .. }: &Tenant, meter: &Meter) -> Option<(PodRef, String)> {
    let (uid, first) = holders.first()?;
    let name = record
        .run
        .as_ref()
        .map(|run| run.container())
        .or_else(|| meter.directory.name(uid, first))?;
    let containers: Vec<_> = holders.iter().map(|(_, container)| container.as_str()).collect();
    Some((meter.directory.pod_ref(uid, &name), containers.join(" or ")))
}

impl Kind {
    fn announce(self, pod: PodRef, message: String) -> Action {
        let reason = match self {
            Self::OverBudget => "GPUMemoryOverBudget",
            Self::WithoutShim => "GPUShimMissing",
            Self::BadAnnotation => "GPUAnnotationInvalid",
            Self::Refused => "GPUMemoryRefused",
        };
        Action::Announce(Notice { pod: Some(pod), ..Notice::warning(reason, message) })
    }
}

impl Case {
    fn has_lasted(&self, time: Duration, now: Duration) -> bool {
        self.since.is_some_and(|since| now >= since + time)
    }

    fn pursue(
        &mut self,
        finding: &Finding,
        pod: PodRef,
        evicts: bool,
        now: Duration,
    ) -> Option<Action> {
        let since = *self.since.get_or_insert(now);
        self.evictable_since =
            (evicts && finding.is_evictable).then(|| self.evictable_since.unwrap_or(now));
        if self.has_lasted(REPORT_AFTER, now)
            && self.announced_at.is_none_or(|at| at < since && now >= at + QUIET_FOR)
        {
            self.announced_at = Some(now);
            return Some(finding.kind.announce(pod, finding.message.clone()));
        }
        let is_due = now >= self.evictable_since? + EVICT_AFTER
            && self.evicted_at.is_none_or(|at| now >= at + BETWEEN_EVICTIONS);
        is_due.then(|| {
            self.evicted_at = Some(now);
            Action::Evict(pod, finding.message.clone())
        })
    }
}
