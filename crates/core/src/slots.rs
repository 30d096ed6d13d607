//! Which slots the kubelet is shown, so that no change of plan over-commits a GPU.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::Serialize;

use crate::holders::Holders;
use crate::plan::Offer;

/// How long an admission may still be using a slot after it was last shown as healthy. Dropping
/// the slot from the list in that time crashes the kubelet.
pub const SETTLING: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    pub gpu: String,
    pub resource: String,
    /// None for a whole GPU.
    pub replica: Option<u32>,
}

impl Slot {
    pub fn parse(resource: &str, id: &str) -> Self {
        let (gpu, replica) = split_id(id);
        Self { gpu: gpu.into(), resource: resource.into(), replica }
    }

    /// Whether holding this slot leaves room for the offer's pods on the same GPU.
    fn goes_with(&self, offer: &Offer) -> bool {
        self.resource == offer.resource && self.replica.is_some() == (offer.replicas > 1)
    }
}

/// The kubelet's device ID.
impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.gpu)?;
        self.replica.map_or(Ok(()), |replica| write!(f, "::{replica}"))
    }
}

pub fn split_id(id: &str) -> (&str, Option<u32>) {
    match id
        .rsplit_once(':')
        .and_then(|(head, number)| Some((head.strip_suffix(':')?, number.parse().ok()?)))
    {
        Some((gpu, replica)) => (gpu, Some(replica)),
        None => (id, None),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// The only state that the kubelet sees as healthy, whether or not the slot is held.
    Offered,
    /// In the plan, but pods admitted under an earlier one still take up its room, or its device
    /// is not ready for tenants.
    Withheld,
    /// No longer in the plan; listed until nobody holds it.
    Draining,
    Faulty,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    state: State,
    /// While set, an admission that saw the slot as healthy may still claim it.
    settles_at: Option<Duration>,
}

/// One GPU as the plan and its health have it.
pub struct Wanted<'a> {
    pub uuid: &'a str,
    pub offer: Option<&'a Offer>,
    pub faulty: bool,
    pub paused: bool,
    /// The further slots' worth of memory that holders of earlier, larger budgets take up.
    pub overhang: usize,
}

#[derive(Debug, Default)]
pub struct Slots {
    entries: BTreeMap<Slot, Entry>,
    /// Found once for each update, since the event loop asks after every message.
    next_deadline: Option<Duration>,
}

impl Slots {
    pub fn update<'a>(
        &mut self,
        gpus: impl Iterator<Item = Wanted<'a>>,
        holders: &Holders,
        now: Duration,
    ) {
        let settles_at = |entry: &Entry| match entry.state {
            State::Offered => Some(now + SETTLING),
            _ => entry.settles_at.filter(|settles_at| now < *settles_at),
        };
        let mut next: BTreeMap<Slot, Entry> = std::mem::take(&mut self.entries)
            .into_iter()
            .filter_map(|(slot, old)| {
                Some((slot, Entry { state: State::Draining, settles_at: Some(settles_at(&old)?) }))
            })
            .collect();
        for gpu in gpus {
            let held: Vec<&Slot> = holders.on(gpu.uuid).map(|(slot, _)| slot).collect();
            for slot in &held {
                next.entry((*slot).clone())
                    .or_insert(Entry { state: State::Draining, settles_at: None });
            }
            let Some(offer) = gpu.offer else { continue };
            let blocked = on_gpu(&next, gpu.uuid).any(|(slot, _)| !slot.goes_with(offer));
            // Over the limit even the held slots are withheld: the kubelet would hand one to the
            // next pod the moment it came free, and the GPU would never drain.
            let mut room = (offer.replicas as usize)
                .checked_sub(held.len() + gpu.overhang)
                .filter(|_| !blocked && !gpu.paused);
            for replica in 0..offer.replicas {
                let replica = Some(replica).filter(|_| offer.replicas > 1);
                let slot = Slot { gpu: gpu.uuid.into(), resource: offer.resource.clone(), replica };
                let state = match &mut room {
                    _ if gpu.faulty => State::Faulty,
                    Some(_) if held.binary_search(&&slot).is_ok() => State::Offered,
                    Some(free @ 1..) => {
                        *free -= 1;
                        State::Offered
                    }
                    _ => State::Withheld,
                };
                let entry = next.entry(slot).or_insert(Entry { state, settles_at: None });
                *entry = Entry {
                    state,
                    settles_at: entry.settles_at.filter(|_| state != State::Offered),
                };
            }
        }
        self.next_deadline = next.values().filter_map(|entry| entry.settles_at).min();
        self.entries = next;
    }

    /// When [`Self::update`] next has something to do, if nothing else happens.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.next_deadline
    }

    pub fn state(&self, slot: &Slot) -> Option<State> {
        self.entries.get(slot).map(|entry| entry.state)
    }

    /// Whether the kubelet could have picked this slot from a list that it was recently shown.
    pub fn is_claimable(&self, slot: &Slot) -> bool {
        self.entries
            .get(slot)
            .is_some_and(|entry| entry.state == State::Offered || entry.settles_at.is_some())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Slot, State)> {
        self.entries.iter().map(|(slot, entry)| (slot, entry.state))
    }

    pub fn on<'a>(&'a self, gpu: &'a str) -> impl Iterator<Item = (&'a Slot, State)> {
        on_gpu(&self.entries, gpu).map(|(slot, entry)| (slot, entry.state))
    }
}

pub(crate) fn on_gpu<'a, T>(
    map: &'a BTreeMap<Slot, T>,
    gpu: &'a str,
) -> impl Iterator<Item = (&'a Slot, &'a T)> {
    let first = Slot { gpu: gpu.into(), resource: String::new(), replica: None };
    map.range(first..).take_while(move |(slot, _)| slot.gpu == gpu)
}
