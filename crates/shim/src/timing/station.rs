//! Tells the agent what this process is doing on each device.

use gpuslice_ledger::activity::Doing;

use super::Books;
use crate::abi::Ordinal;
use crate::folder;
use crate::tenant::Tenant;

/// A process that last came back with more work within this long keeps its turn for as long.
const GRACE: u64 = 300;
/// A held launch renews this each time that it wakes.
const WAITING_FOR: u64 = 100_000;

#[derive(Clone, Copy, Default)]
pub struct Station {
    said: Doing,
    waiting_until: u64,
    /// When its last queued work was seen to be done, until it launches more.
    drained_at: Option<u64>,
    is_slow_to_return: bool,
}

impl Station {
    pub fn is_running(&self) -> bool {
        self.said.is_running
    }

    pub fn is_idle(&self) -> bool {
        self.said == Doing::default()
    }
}

pub(super) fn held(tenant: &Tenant, books: &mut Books, device: Ordinal, now: u64) {
    change(books, device, |station| station.waiting_until = now + WAITING_FOR);
    say(tenant, books, device, now);
}

pub(super) fn launched(
    tenant: &Tenant,
    books: &mut Books,
    device: Ordinal,
    [arrived_at, now]: [u64; 2],
) {
    change(books, device, |station| {
        let drained_at = station.drained_at.take();
        station.is_slow_to_return =
            drained_at.map_or(station.is_slow_to_return, |it| arrived_at > it + GRACE);
        station.waiting_until = 0;
    });
    say(tenant, books, device, now);
}

pub(super) fn collect_all(tenant: &Tenant, books: &mut Books, now: u64) {
    books.lanes.values_mut().for_each(|lane| lane.collect(tenant, now));
    tenant.devices().for_each(|device| say(tenant, books, device, now));
}

fn change(books: &mut Books, device: Ordinal, apply: impl FnOnce(&mut Station)) {
    books
        .stations
        .get_mut(device as usize)
        .into_iter()
        .zip([apply])
        .for_each(|(it, apply)| apply(it));
}

fn say(tenant: &Tenant, books: &mut Books, device: Ordinal, now: u64) {
    let is_busy = books.lanes.values().any(|lane| lane.place.device == device && lane.is_busy());
    change(books, device, |station| {
        let (is_waiting, before) = (now < station.waiting_until, station.said);
        if before.is_running && !is_busy {
            station.drained_at.get_or_insert(now);
        }
        let is_in_grace = !is_waiting
            && !station.is_slow_to_return
            && station.drained_at.is_some_and(|it| now < it + GRACE);
        station.said = Doing { is_running: is_busy || is_in_grace, is_waiting };
        tenant.say(device, station.said, now);
        // The agent knows when it has opened a gate, and needs no news of one that it has closed.
        let is_news = (before.is_running && !station.said.is_running)
            || (before == Doing::default()) != station.is_idle();
        if is_news && tenant.gate_word(device) != 0 {
            folder::ring_doorbell();
        }
    });
}
