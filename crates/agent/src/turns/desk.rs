//! Answers doorbells, carries out each GPU's arbiter's decisions, and sends on the tallies.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};

use gpuslice_core::tenancy::audit::Timed;
use gpuslice_core::turns::Id;
use gpuslice_core::turns::arbiter::Arbiter;
use gpuslice_core::turns::replay::Replay;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{ClockId, Timespec, clock_gettime};
use tracing::warn;

use super::post::Post;
use super::{Change, Entry};
use crate::inbox::{Inbox, Input};

/// The ID that stands for a change of tenants.
const WAKE: Id = 0;
/// In microseconds. A ring of spans holds more than this much of a process's busiest work.
/// Spans are tallied a round late, by when they have been written.
const ROUND: u64 = 200_000;
/// A tenant that rings more often in a round is not listened to for the rest of it.
const MOST_RINGS: u32 = 1000;

struct Tenant {
    folder: String,
    post: Post,
    /// By the device's place in its record.
    gpus: Vec<String>,
    rings: u32,
}

#[derive(Default)]
struct Gpu {
    /// Each tenant's place for this GPU.
    places: BTreeMap<Id, usize>,
    arbiter: Arbiter,
    due: Option<u64>,
    replay: Replay,
}

pub struct Desk {
    epoll: OwnedFd,
    wake: Arc<OwnedFd>,
    inbox: Inbox,
    tenants: BTreeMap<Id, Tenant>,
    /// By UUID.
    gpus: BTreeMap<String, Gpu>,
    last_id: Id,
    tallied_at: u64,
}

fn microseconds() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}

impl Desk {
    pub fn new(wake: Arc<OwnedFd>, inbox: Inbox) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, &wake, EventData::new_u64(WAKE), EventFlags::IN)?;
        Ok(Self {
            epoll,
            wake,
            inbox,
            tenants: BTreeMap::new(),
            gpus: BTreeMap::new(),
            last_id: WAKE,
            tallied_at: 0,
        })
    }

    pub fn run(mut self, changes: &mpsc::Receiver<Change>) {
        let (mut events, mut round_ends) = (Vec::with_capacity(64), 0);
        loop {
            let due = self.gpus.values().filter_map(|gpu| gpu.due).fold(round_ends, u64::min);
            let wait = due.saturating_sub(microseconds());
            let timeout = Timespec {
                tv_sec: (wait / 1_000_000) as i64,
                tv_nsec: (wait % 1_000_000 * 1000) as i64,
            };
            _ = epoll::wait(
                &self.epoll,
                spare_capacity(&mut events),
                (!self.tenants.is_empty()).then_some(&timeout),
            );
            let mut rang: BTreeSet<Id> = events.drain(..).map(|event| event.data.u64()).collect();
            if rang.remove(&WAKE) {
                _ = rustix::io::read(&self.wake, &mut [0; 8]);
                rang.extend(
                    changes.try_iter().filter_map(|(folder, entry)| self.change(folder, entry)),
                );
            }
            if microseconds() >= round_ends {
                round_ends = microseconds() + ROUND;
                self.tally();
                self.listen_again();
            }
            rang.iter().for_each(|id| self.answer(*id));
            self.gpus.values_mut().for_each(|gpu| gpu.decide(&mut self.tenants, &rang));
        }
    }

    /// Returns the new tenant's ID.
    fn change(&mut self, folder: String, entry: Option<Entry>) -> Option<Id> {
        for (id, _) in self.tenants.extract_if(.., |_, tenant| tenant.folder == folder) {
            for gpu in self.gpus.values_mut().filter(|gpu| gpu.places.contains_key(&id)) {
                gpu.places.remove(&id);
                gpu.arbiter.leave(id);
                gpu.due = Some(0);
            }
        }
        let (Entry { path, record, takes_turns }, id) = (entry?, self.last_id + 1);
        let post = Post::open(&path, record.shares.len()).and_then(|post| {
            epoll::add(&self.epoll, &post.doorbell, EventData::new_u64(id), EventFlags::IN)?;
            Ok(post)
        });
        let post = post
            .inspect_err(|error| warn!(%error, folder, "a tenant's work cannot be timed"))
            .ok()?;
        for (place, share) in record.shares.iter().enumerate() {
            let gpu = self.gpus.entry(share.gpu.clone()).or_default();
            gpu.places.insert(id, place);
            if takes_turns {
                gpu.arbiter.join(id, record.ids.len() as u32, record.priority);
            }
        }
        let gpus = record.shares.into_iter().map(|share| share.gpu).collect();
        self.tenants.insert(id, Tenant { folder, post, gpus, rings: 0 });
        self.last_id = id;
        Some(id)
    }

    fn answer(&mut self, id: Id) {
        let Some(tenant) = self.tenants.get_mut(&id) else { return };
        tenant.post.answer_doorbell();
        tenant.rings += 1;
        if tenant.rings == MOST_RINGS {
            _ = epoll::modify(
                &self.epoll,
                &tenant.post.doorbell,
                EventData::new_u64(id),
                EventFlags::empty(),
            );
        }
    }

    fn listen_again(&mut self) {
        for (id, tenant) in &mut self.tenants {
            if std::mem::take(&mut tenant.rings) >= MOST_RINGS {
                _ = epoll::modify(
                    &self.epoll,
                    &tenant.post.doorbell,
                    EventData::new_u64(*id),
                    EventFlags::IN,
                );
            }
        }
    }

    fn tally(&mut self) {
        let (now, mut timed) = (microseconds(), Vec::new());
        for (id, tenant) in &mut self.tenants {
            for (place, uuid) in tenant.gpus.iter().enumerate() {
                let Some(gpu) = self.gpus.get_mut(uuid) else { continue };
                tenant
                    .post
                    .take_spans(place, now)
                    .into_iter()
                    .for_each(|span| gpu.replay.add(*id, span));
            }
        }
        let folder = |id| Some(self.tenants.get(&id)?.folder.clone());
        let seconds = |microseconds: u64| microseconds as f64 / 1e6;
        let until = std::mem::replace(&mut self.tallied_at, now);
        for (uuid, gpu) in &mut self.gpus {
            let tallies = gpu.replay.advance(until);
            gpu.arbiter.settle(now, &tallies);
            timed.extend(tallies.into_iter().filter_map(|(id, tally)| {
                let waits = tally
                    .waited_behind
                    .into_iter()
                    .map(|(id, time)| (folder(id).unwrap_or_default(), seconds(time)));
                Some(Timed {
                    gpu: uuid.clone(),
                    folder: folder(id)?,
                    seconds: seconds(tally.ran),
                    waited_behind: waits.collect(),
                })
            }));
        }
        if !timed.is_empty() {
            self.inbox.send(Input::Timed(timed));
        }
    }
}

impl Gpu {
    fn decide(&mut self, tenants: &mut BTreeMap<Id, Tenant>, rang: &BTreeSet<Id>) {
        let now = microseconds();
        if self.due.is_none_or(|due| now < due)
            && !rang.iter().any(|id| self.places.contains_key(id))
        {
            return;
        }
        self.due = self.arbiter.step(now, |id, may_have_changed| {
            let tenant = tenants.get(&id).filter(|_| may_have_changed || rang.contains(&id))?;
            Some(tenant.post.activity(*self.places.get(&id)?, now))
        });
        for (id, gate, activity) in self.arbiter.gates() {
            if let Some((tenant, place)) = tenants.get_mut(&id).zip(self.places.get(&id)) {
                tenant.post.set_gate(*place, gate, activity.has_work(), now);
            }
        }
    }
}
