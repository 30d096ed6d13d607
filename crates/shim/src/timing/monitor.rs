//! The shim's one thread, started by the first timed launch. It ends the batches that launches have
//! left open, and sees when the GPU has done them. It sleeps while there is nothing queued.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32};

use super::{Books, station};
use crate::ffi::sync::{futex_wait, futex_wake};
use crate::ffi::{driver, sys, thread};
use crate::tenant::Tenant;

const TICK: u64 = 1000;
/// While neighbours wait to hear that this process is done.
const QUICK_TICK: u64 = 250;
/// It stays up for this long, so that a launch after a short pause need not wake it.
const LINGER: u64 = 20_000;
const LONGEST_SLEEP: u64 = 3_600_000_000;

#[derive(Default)]
pub struct Monitor {
    is_started: AtomicBool,
    is_asleep: AtomicU32,
    is_stopped: AtomicBool,
}

impl Monitor {
    pub fn wake(&self, tenant: &'static Tenant) {
        if !self.is_started.load(Relaxed) && !self.is_started.swap(true, Relaxed) {
            thread::at_exit(stop);
            thread::spawn(watch, tenant);
        } else if self.is_asleep.load(SeqCst) == 1 && self.is_asleep.swap(0, SeqCst) == 1 {
            futex_wake(&self.is_asleep);
        }
    }
}

/// The driver is about to be torn down, and must not be called meanwhile.
extern "C" fn stop(_: usize) {
    if let Some(Tenant { timing, .. }) = Tenant::current() {
        timing.monitor.is_stopped.store(true, SeqCst);
        drop(timing.books());
    }
}

extern "C" fn watch(tenant: &'static Tenant) -> usize {
    let (monitor, mut busy_at) = (&tenant.timing.monitor, 0);
    loop {
        let (mut books, now) = (tenant.timing.books.lock(), sys::microseconds());
        if monitor.is_stopped.load(SeqCst) {
            return 0;
        }
        close_abandoned(tenant, &mut books, now);
        station::collect_all(tenant, &mut books, now);
        if books.stations.iter().any(|station| !station.is_idle()) {
            busy_at = now;
        }
        let is_running =
            |device| books.stations.get(device as usize).is_some_and(|it| it.is_running());
        let is_watched =
            tenant.devices().any(|device| is_running(device) && tenant.gate_word(device) != 0);
        monitor.is_asleep.store((now > busy_at + LINGER).into(), SeqCst);
        drop(books);
        match now > busy_at + LINGER {
            true => futex_wait(&monitor.is_asleep, 1, LONGEST_SLEEP),
            false => sys::sleep(if is_watched { QUICK_TICK } else { TICK }),
        }
    }
}

/// Those that have had no launch for a whole tick.
fn close_abandoned(tenant: &Tenant, books: &mut Books, now: u64) {
    let timing = &tenant.timing;
    for lane in books.lanes.values_mut() {
        if lane.drop_if_orphaned(now) {
            timing.close(lane, now);
        }
    }
    for lane in
        books.lanes.values_mut().filter(|lane| lane.can_be_closed() && !timing.is_capturing())
    {
        let room = timing.shortcut(lane.place.key).room.load(Relaxed);
        if core::mem::replace(&mut lane.room_seen, room) == room {
            driver::within(lane.place.context, || timing.close(lane, now));
        }
    }
}
