//! One timed tenant's files, held open. The ledger is only ever copied from, and the settings are
//! mapped only so that the kernel can name their words, so no cutting of either can raise a signal.

use std::fs::{File, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use gpuslice_core::turns::arbiter::Activity;
use gpuslice_ledger::activity::{self, Doing, RING_SPANS, SPAN_WORDS, Span};
use gpuslice_ledger::gate::{CLOSED_FOR, Gate};
use gpuslice_ledger::ledger::{SEATS, SEATS_USED};
use gpuslice_ledger::{DOORBELL_FILE, LEDGER_FILE, SETTINGS_FILE, WORD_BYTES, settings};
use rustix::fs::OFlags;

use super::ffi::Futexes;

pub struct Post {
    ledger: File,
    settings: File,
    futexes: Futexes,
    pub doorbell: File,
    devices: Vec<Device>,
}

#[derive(Clone, Copy, Default)]
struct Device {
    spans_read: u64,
    /// None until it has been written.
    gate: Option<(Gate, u64)>,
}

impl Post {
    pub fn open(folder: &Path, devices: usize) -> io::Result<Self> {
        let flags = (OFlags::NONBLOCK | OFlags::NOFOLLOW).bits() as i32;
        let open = |name| {
            OpenOptions::new().read(true).write(true).custom_flags(flags).open(folder.join(name))
        };
        let settings = open(SETTINGS_FILE)?;
        let futexes = Futexes::new(&settings, settings::gate_word(devices))?;
        let (ledger, doorbell) = (open(LEDGER_FILE)?, open(DOORBELL_FILE)?);
        let mut post =
            Self { ledger, settings, futexes, doorbell, devices: vec![Device::default(); devices] };
        for device in 0..devices {
            post.devices[device].spans_read = post.word(activity::count_word(devices, device));
            post.set_gate(device, Gate::Free, false, 0);
        }
        Ok(post)
    }

    /// Empty if the file does not have them all.
    fn words(&self, first: usize, count: usize) -> Vec<u64> {
        let mut bytes = vec![0; count * WORD_BYTES];
        match self.ledger.read_exact_at(&mut bytes, (first * WORD_BYTES) as u64) {
            Ok(()) => bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect(),
            Err(_) => Vec::new(),
        }
    }

    fn word(&self, at: usize) -> u64 {
        self.words(at, 1).first().copied().unwrap_or(0)
    }

    pub fn answer_doorbell(&self) {
        _ = (&self.doorbell).read(&mut [0; 256]);
    }

    pub fn activity(&self, device: usize, now: u64) -> Activity {
        let seats = self.word(SEATS_USED).min(SEATS as u64) as usize;
        let words = self.words(activity::seat_words(self.devices.len(), device), seats);
        words.into_iter().map(|word| Doing::from_word(word, now)).fold(
            Activity::default(),
            |sum, it| Activity {
                running: sum.running + u32::from(it.is_running),
                is_waiting: sum.is_waiting || it.is_waiting,
            },
        )
    }

    /// Those written since the last call, as far as the ring still has them.
    pub fn take_spans(&mut self, device: usize, now: u64) -> Vec<Span> {
        let written = self.word(activity::count_word(self.devices.len(), device));
        let read = std::mem::replace(&mut self.devices[device].spans_read, written);
        let (mut number, mut spans) =
            (read.max(written.saturating_sub(RING_SPANS as u64)), Vec::new());
        while number < written {
            let place = number as usize % RING_SPANS;
            let count = (RING_SPANS - place).min((written - number) as usize);
            let first = activity::ring_words(self.devices.len(), device) + SPAN_WORDS * place;
            let words = self.words(first, SPAN_WORDS * count);
            let parsed = words
                .as_chunks()
                .0
                .iter()
                .zip(number..written)
                .filter_map(|(it, number)| Span::from_words(*it, number));
            spans.extend(parsed.filter(|span| span.until <= now + activity::SAID_FOR));
            number += count as u64;
        }
        spans
    }

    /// A closed gate lapses, so it is closed anew for as long as its tenant `has_work`.
    pub fn set_gate(&mut self, device: usize, gate: Gate, has_work: bool, now: u64) {
        let is_lapsing = |at: u64| gate == Gate::Closed && has_work && now > at + CLOSED_FOR / 2;
        let written = &mut self.devices[device].gate;
        if written.is_none_or(|(earlier, at)| earlier != gate || is_lapsing(at)) {
            *written = Some((gate, now));
            let word = settings::gate_word(device);
            _ = self
                .settings
                .write_all_at(&gate.to_word(now).to_ne_bytes(), (word * WORD_BYTES) as u64);
            if gate != Gate::Closed {
                self.futexes.wake_all(word);
            }
        }
    }
}

impl Drop for Post {
    fn drop(&mut self) {
        (0..self.devices.len()).for_each(|device| self.set_gate(device, Gate::Free, false, 0));
    }
}
