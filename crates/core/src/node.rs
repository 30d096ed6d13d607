//! The node's whole state: facts go in, and what to advertise, label and remember comes out.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gpuslice_config::{Diagnostic, Overrides, Profile, Raw, Selection, quote};
use serde::{Deserialize, Serialize};

use crate::handover::{self, Edits};
use crate::hardware::{Gpu, Host, Survey};
use crate::health::{Cause, Checks, Epoch, Fault, Health, Probe};
use crate::holders::{Holders, Observation};
use crate::in_force::InForce;
use crate::labels::{self, Labels};
use crate::notice::Notice;
use crate::placement;
use crate::slots::{Slot, Slots, State, Wanted};

/// What only the agent knows, and so keeps across restarts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remembered {
    pub last_good_config: Option<Profile>,
    /// Empty if the node has no such label; none if the Node has never been seen.
    pub profile_label: Option<String>,
    /// A lost GPU cannot be asked for its UUID.
    pub gpus: Vec<Gpu>,
    pub gpus_seen_in: Epoch,
    pub faults: BTreeMap<String, Fault>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Advertised {
    pub id: String,
    pub healthy: bool,
    pub numa_node: Option<u32>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("unknown device {}", quote(.0))]
    Unknown(String),
    #[error("device {id} is out of service: {problem}")]
    Faulty { id: String, problem: String },
    #[error("device {0} is not on offer while its GPU drains after a config change")]
    NotOffered(String),
    // The wording is NVIDIA's, since alerts and runbooks match on it.
    #[error("maximum request size for shared resources is 1; found {0}")]
    MoreThanOne(usize),
    #[error("no config is in force")]
    NoConfig,
}

#[derive(Debug)]
pub struct Node {
    pub(crate) config: InForce,
    pub(crate) health: Health,
    pub(crate) holders: Holders,
    pub(crate) slots: Slots,
    pub(crate) gpus: Vec<Gpu>,
    /// None until the first survey; until then `gpus` is only what was remembered.
    pub(crate) host: Option<Host>,
    pub(crate) unidentified: BTreeMap<u32, String>,
    replicas_at_grant: BTreeMap<Slot, u32>,
    absent: BTreeSet<String>,
    epoch: Epoch,
    announced_problems: BTreeMap<String, String>,
    notices: Vec<Notice>,
    config_changed: bool,
}

impl Node {
    pub fn new(
        overrides: Overrides,
        selection: Selection,
        checks: Checks,
        remembered: Remembered,
    ) -> Self {
        let selection = Selection { label: remembered.profile_label, ..selection };
        let health = Health::new(checks, remembered.faults);
        // Known here, so that a fault which a reboot has cured is announced as cured.
        let recovering = health.faults().keys().map(|uuid| (uuid.clone(), String::new()));
        let announced_problems =
            recovering.filter(|(uuid, _)| health.problem(uuid).is_some()).collect();
        Self {
            config: InForce::new(overrides, selection, remembered.last_good_config),
            health,
            holders: Holders::default(),
            slots: Slots::default(),
            gpus: remembered.gpus,
            host: None,
            unidentified: BTreeMap::new(),
            replicas_at_grant: BTreeMap::new(),
            absent: BTreeSet::new(),
            epoch: remembered.gpus_seen_in,
            announced_problems,
            notices: Vec::new(),
            config_changed: true,
        }
    }

    pub fn config(&self) -> &InForce {
        &self.config
    }

    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    pub fn config_read(&mut self, raw: Result<Raw, Diagnostic>) {
        self.config.set_source(raw);
        self.config_changed = true;
    }

    pub fn profile_label_seen(&mut self, label: String) {
        self.config_changed |= self.config.selection.label.as_ref() != Some(&label);
        self.config.selection.label = Some(label);
    }

    pub fn surveyed(&mut self, Survey { host, mut gpus, mut unreadable }: Survey, epoch: Epoch) {
        self.absent.clear();
        for known in std::mem::take(&mut self.gpus) {
            if gpus.iter().any(|gpu| gpu.uuid == known.uuid) {
                continue;
            }
            let probe = match unreadable.remove(&known.index) {
                Some(probe) => probe,
                // Cards are not taken out of a running machine, but they are between boots.
                None if epoch.is_after(&self.epoch) => {
                    let message = format!(
                        "{} has not come back after a reboot or driver reload",
                        describe(&known)
                    );
                    self.notices.push(Notice::warning("GPUMissing", message));
                    self.health.clear(&known.uuid);
                    continue;
                }
                None => {
                    self.absent.insert(known.uuid.clone());
                    Probe::Lost("the driver no longer lists it".into())
                }
            };
            self.health.probed(&known.uuid, probe, &epoch);
            gpus.push(known);
        }
        let reasons = unreadable.into_iter().filter_map(|(index, probe)| match probe {
            Probe::Lost(reason) | Probe::Failing(reason) => Some((index, reason)),
            Probe::Good => None,
        });
        let unreadable: BTreeMap<_, _> = reasons.collect();
        for (index, reason) in
            unreadable.iter().filter(|(index, _)| !self.unidentified.contains_key(index))
        {
            let message =
                format!("GPU {index} cannot be identified ({reason}), so it is not offered");
            self.notices.push(Notice::warning("GPUFault", message));
        }
        gpus.sort_by_key(|gpu| gpu.index);
        (self.host, self.gpus, self.unidentified, self.epoch) =
            (Some(host), gpus, unreadable, epoch);
        self.config_changed = true;
    }

    pub fn probed(&mut self, uuid: &str, probe: Probe) {
        self.health.probed(uuid, probe, &self.epoch);
    }

    pub fn xid_seen(&mut self, uuid: &str, xid: u64) {
        self.health.record(uuid, Cause::Xid(xid), &self.epoch);
    }

    /// Returns whether the holders changed.
    pub fn kubelet_observed(&mut self, observation: Observation) -> bool {
        self.holders.observe(observation)
    }

    /// `name` is an index or a UUID. The answer is for the administrator to read.
    pub fn clear_fault(&mut self, name: &str) -> Result<String, String> {
        let is_named =
            |gpu: &&Gpu| gpu.uuid.eq_ignore_ascii_case(name) || name.parse() == Ok(gpu.index);
        let named = self.gpus.iter().filter(is_named);
        // An absent GPU's index may have passed to another; the faulty one is meant.
        let Some(gpu) = named.min_by_key(|gpu| self.health.problem(&gpu.uuid).is_none()) else {
            let known: Vec<_> = self.gpus.iter().map(describe).collect();
            let known = if known.is_empty() { "none is known".into() } else { known.join(", ") };
            return Err(format!(
                "there is no GPU {}; give an index or a UUID: {known}",
                quote(name)
            ));
        };
        let (subject, uuid) = (describe(gpu), gpu.uuid.clone());
        if self.absent.remove(&uuid) {
            self.health.clear(&uuid);
            self.gpus.retain(|gpu| gpu.uuid != uuid);
            self.config_changed = true;
            return Ok(format!("{subject} is no longer in this machine, and is forgotten"));
        }
        if let Some(reason) = self.health.bad_probe(&uuid) {
            return Err(format!(
                "{subject} still does not answer ({reason}); reset it or reboot first"
            ));
        }
        Ok(format!(
            "{subject} {}",
            if self.health.clear(&uuid) { "is back in service" } else { "has no fault" }
        ))
    }

    /// Draws the consequences of everything that the node has been told.
    pub fn advance(&mut self, now: Duration) {
        if self.host.is_none() {
            return;
        }
        if std::mem::take(&mut self.config_changed) {
            self.notices.extend(self.config.reconsider(&self.gpus));
        }
        self.announce_health();
        let overhangs: Vec<_> = self.gpus.iter().map(|gpu| self.overhang(&gpu.uuid)).collect();
        let wanted = self.gpus.iter().zip(overhangs).map(|(gpu, overhang)| Wanted {
            overhang,
            uuid: &gpu.uuid,
            offer: self.config.offer(&gpu.uuid),
            faulty: self.health.problem(&gpu.uuid).is_some(),
        });
        self.slots.update(wanted, &self.holders, now);
    }

    /// For each slot with a budget, the `replicas` that the budget was cut for.
    pub fn budgets_changed(&mut self, replicas_at_grant: BTreeMap<Slot, u32>) {
        self.replicas_at_grant = replicas_at_grant;
    }

    fn overhang(&self, uuid: &str) -> usize {
        let Some(offer) = self.limits().and(self.config.offer(uuid)) else { return 0 };
        let earlier =
            self.holders.on(uuid).filter_map(|(slot, _)| self.replicas_at_grant.get(slot));
        let extra =
            earlier.map(|then| (f64::from(offer.replicas) / f64::from(*then) - 1.0).max(0.0));
        // Thirds do not add up exactly.
        (extra.sum::<f64>() - 1e-9).ceil() as usize
    }

    fn announce_health(&mut self) {
        for gpu in &self.gpus {
            let subject = describe(gpu);
            match (self.health.problem(&gpu.uuid), self.announced_problems.get(&gpu.uuid)) {
                (Some(problem), announced) if announced != Some(&problem) => {
                    self.notices.push(Notice::warning(
                        "GPUFault",
                        format!("{subject} is out of service: {problem}"),
                    ));
                    self.announced_problems.insert(gpu.uuid.clone(), problem);
                }
                (None, Some(_)) => {
                    self.notices.push(Notice::normal(
                        "GPURecovered",
                        format!("{subject} is back in service"),
                    ));
                    self.announced_problems.remove(&gpu.uuid);
                }
                _ => {}
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.slots.next_deadline()
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    /// See [`Holders::take_checkpoint_refresh`].
    pub fn take_checkpoint_refresh(&mut self, now: Duration) -> bool {
        self.holders.take_checkpoint_refresh(now)
    }

    fn gpu(&self, uuid: &str) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.uuid == uuid)
    }

    /// The device list of every resource.
    pub fn advertised(&self) -> BTreeMap<&str, Vec<Advertised>> {
        let mut lists = BTreeMap::<&str, Vec<_>>::new();
        for (slot, state) in self.slots.iter() {
            let numa_node = self.gpu(&slot.gpu).and_then(|gpu| gpu.numa_node);
            let device =
                Advertised { id: slot.to_string(), healthy: state == State::Offered, numa_node };
            lists.entry(&slot.resource).or_default().push(device);
        }
        lists
    }

    pub fn prefer(&self, request: &placement::Request) -> Vec<String> {
        self.config
            .plan()
            .map_or_else(Vec::new, |plan| placement::prefer(request, plan, &self.gpus))
    }

    /// Grants every container its slots, or none. `exists` says whether the host has a `/dev` path.
    pub fn allocate(
        &mut self,
        resource: &str,
        containers: &[Vec<String>],
        exists: &dyn Fn(&str) -> bool,
        now: Duration,
    ) -> Result<Vec<Edits>, Refusal> {
        let config = &self.config.plan().ok_or(Refusal::NoConfig)?.config;
        let (mut edits, mut granted) = (Vec::new(), Vec::new());
        for ids in containers {
            let slots =
                ids.iter().map(|id| self.claimable(resource, id)).collect::<Result<Vec<_>, _>>()?;
            let is_shared = slots.iter().any(|slot| slot.replica.is_some());
            if config.time_slicing.fail_requests_greater_than_one && is_shared && slots.len() > 1 {
                return Err(Refusal::MoreThanOne(slots.len()));
            }
            let gpus: Vec<&Gpu> =
                self.gpus.iter().filter(|gpu| slots.iter().any(|it| it.gpu == gpu.uuid)).collect();
            edits.push(handover::edits(&config.handover, &gpus, exists));
            granted.extend(slots);
        }
        granted.into_iter().for_each(|slot| self.holders.grant(slot, now));
        Ok(edits)
    }

    /// The resource and IDs of `count` free slots of one GPU, for a node without a kubelet.
    pub fn free_slots(&self, count: u32) -> Result<(String, Vec<String>), String> {
        let plan = self.config.plan().ok_or(Refusal::NoConfig.to_string())?;
        let free_on = |gpu: &Gpu| {
            let slots = self.slots.on(&gpu.uuid);
            let free =
                slots.filter(|(slot, state)| *state == State::Offered && !self.holders.holds(slot));
            free.map(|(slot, _)| slot.clone()).collect::<Vec<_>>()
        };
        let all: Vec<_> = self.gpus.iter().map(free_on).collect();
        let most = all.iter().map(Vec::len).max().unwrap_or(0);
        let fitting =
            all.iter().filter_map(|free| Some((free.len() as i64, free.get(..count as usize)?)));
        match fitting
            .min_by_key(|(free, _)| if plan.config.placement.packed { *free } else { -free })
        {
            Some((_, slots @ [first, ..])) => {
                Ok((first.resource.clone(), slots.iter().map(Slot::to_string).collect()))
            }
            _ => Err(format!(
                "no GPU has enough free slots: {count} wanted, and at most {most} free on one. `gpuslice top` shows who holds them"
            )),
        }
    }

    fn claimable(&self, resource: &str, id: &str) -> Result<Slot, Refusal> {
        let slot = Slot::parse(resource, id);
        if self.slots.state(&slot).is_none()
            || self.gpu(&slot.gpu).is_none()
            || slot.to_string() != id
        {
            return Err(Refusal::Unknown(id.into()));
        }
        if let Some(problem) = self.health.problem(&slot.gpu) {
            return Err(Refusal::Faulty { id: id.into(), problem });
        }
        // A held slot is asked for again when a container reuses its init container's.
        if self.slots.is_claimable(&slot) || self.holders.holds(&slot) {
            Ok(slot)
        } else {
            Err(Refusal::NotOffered(id.into()))
        }
    }

    /// None while there is nothing to say, which must leave the Node's labels as they are.
    pub fn labels(&self, machine_type: Option<&str>) -> Option<Labels> {
        let mut labels = labels::of_plan(self.config.plan()?, &self.gpus);
        labels.extend(labels::of_host(self.host.as_ref()?, machine_type, &self.gpus));
        Some(labels)
    }

    pub fn remembered(&self) -> Remembered {
        Remembered {
            last_good_config: self.config.last_good().cloned(),
            profile_label: self.config.selection.label.clone(),
            gpus: self.gpus.clone(),
            gpus_seen_in: self.epoch.clone(),
            faults: self.health.faults().clone(),
        }
    }
}

fn describe(gpu: &Gpu) -> String {
    format!("GPU {} ({})", gpu.index, gpu.uuid)
}
