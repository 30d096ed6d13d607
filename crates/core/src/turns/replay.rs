//! Works out who had a GPU, and who waited behind them, from its processes' spans of work.
//!
//! A span that overlaps no other is exact, and under leases nearly all are. Where spans overlap, the
//! driver's turns are replayed: a process whose work has just begun is known to have the GPU, and
//! after that each takes a slice in turn.

use std::collections::{BTreeMap, VecDeque};

use gpuslice_ledger::activity::Span;

use super::Id;

/// The driver's default, and a usual cost of going from one process to the next, which is nobody's time.
const SLICE: u64 = 2_000;
const SWITCH: u64 = 100;
/// A shorter pause in a process's work is no new beginning.
const SEAMLESS: u64 = 20;

/// A tenant and a seat.
type Process = (Id, usize);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub ran: u64,
    /// With work ready while each neighbour had the GPU.
    pub waited_behind: BTreeMap<Id, u64>,
}

#[derive(Debug, Default)]
pub struct Replay {
    spans: Vec<(Id, Span)>,
    until: u64,
    /// The processes whose work has begun. The first has the GPU.
    queue: VecDeque<Process>,
    slice_ends: u64,
}

impl Replay {
    pub fn add(&mut self, id: Id, span: Span) {
        self.spans.push((id, span));
    }

    /// Tallies the time since the last call, up to `to`. Spans for it that come later are lost.
    pub fn advance(&mut self, to: u64) -> BTreeMap<Id, Tally> {
        let (mut now, mut tallies) = (self.until, BTreeMap::new());
        let spans = self.take_merged(to);
        self.queue.retain(|process| {
            spans
                .iter()
                .any(|(id, it)| it.has_begun && it.from == now && (*id, it.seat) == *process)
        });
        let edges = spans
            .iter()
            .flat_map(|(id, span)| [(span.from, true, *id, span), (span.until, false, *id, span)]);
        let mut edges: Vec<_> = edges.collect();
        edges.sort_by_key(|(time, begins, ..)| (*time, *begins));

        // How many spans each tenant has open.
        let mut ready = BTreeMap::<Id, u32>::new();
        for (time, begins, id, span) in edges {
            self.run(now, time, &ready, &mut tallies);
            now = time;
            let (open, process) = (ready.entry(id).or_default(), (id, span.seat));
            *open = if begins { *open + 1 } else { *open - 1 };
            let had_the_gpu = self.queue.front() == Some(&process);
            if span.has_begun && begins && !self.queue.contains(&process) {
                self.queue.rotate_left(self.queue.len().min(1));
                self.queue.push_front(process);
                self.slice_ends = now + SLICE;
            } else if span.has_begun && !begins && time < to {
                self.queue.retain(|queued| *queued != process);
                self.slice_ends = if had_the_gpu { now + SWITCH + SLICE } else { self.slice_ends };
            }
        }
        self.until = self.until.max(to);
        tallies
    }

    /// The spans' parts before `to`, with each process's of one kind joined where they touch.
    fn take_merged(&mut self, to: u64) -> Vec<(Id, Span)> {
        let clip = |(id, span): &(Id, Span)| {
            (*id, Span { from: span.from.max(self.until), until: span.until.min(to), ..*span })
        };
        let mut spans: Vec<_> =
            self.spans.iter().map(clip).filter(|(_, it)| it.from < it.until).collect();
        self.spans.retain(|(_, span)| span.until > to);
        spans.sort_by_key(|(id, span)| (*id, span.seat, span.has_begun, span.from));
        spans.dedup_by(|(id, later), (earlier_id, earlier)| {
            let touches = (*id, later.seat, later.has_begun)
                == (*earlier_id, earlier.seat, earlier.has_begun)
                && later.from <= earlier.until + SEAMLESS;
            earlier.until = earlier.until.max(if touches { later.until } else { 0 });
            touches
        });
        spans
    }

    fn run(
        &mut self,
        mut now: u64,
        until: u64,
        ready: &BTreeMap<Id, u32>,
        tallies: &mut BTreeMap<Id, Tally>,
    ) {
        while now < until && !self.queue.is_empty() {
            if now >= self.slice_ends {
                self.queue.rotate_left(1);
                self.slice_ends = now + SLICE + if self.queue.len() > 1 { SWITCH } else { 0 };
            }
            if now + SLICE < self.slice_ends {
                now = until.min(self.slice_ends - SLICE);
                continue;
            }
            let (runner, length) = (self.queue[0].0, until.min(self.slice_ends) - now);
            tallies.entry(runner).or_default().ran += length;
            for (id, _) in ready.iter().filter(|(id, open)| **id != runner && **open > 0) {
                *tallies.entry(*id).or_default().waited_behind.entry(runner).or_default() += length;
            }
            now += length;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tally(spans: &[(Id, usize, u64, u64, bool)], steps: &[u64]) -> Vec<(u64, u64)> {
        let (mut replay, mut totals) = (Replay::default(), vec![(0, 0); 2]);
        spans.iter().for_each(|&(id, seat, from, until, has_begun)| {
            replay.add(id, Span { from, until, seat, has_begun })
        });
        for (id, Tally { ran, waited_behind }) in steps.iter().flat_map(|to| replay.advance(*to)) {
            let total = &mut totals[id as usize];
            *total = (total.0 + ran, total.1 + waited_behind.values().sum::<u64>());
        }
        totals
    }

    #[test]
    fn a_short_kernel_is_not_charged_for_the_slice_that_it_queued_behind() {
        let spans = [(0, 0, 0, 10_000, true), (1, 0, 1000, 3000, false), (1, 0, 3000, 3050, true)];
        assert_eq!(tally(&spans, &[10_000]), [(9850, 50), (50, 2000)]);
    }

    #[test]
    fn busy_processes_take_turns_however_the_time_is_cut_up() {
        let spans = [0, 1, 2, 3].map(|seat| (u64::from(seat > 0), seat, 0, 83_900, true));
        for steps in [&[83_900][..], &[1, 2500, 40_001, 90_000]] {
            assert_eq!(tally(&spans, steps), [(20_000, 60_000), (60_000, 20_000)]);
        }
    }

    #[test]
    fn a_processs_streams_count_once_and_an_idle_gpu_delays_nobody() {
        let spans = [(0, 0, 0, 5000, true), (0, 0, 1000, 7000, true), (1, 0, 6000, 9000, false)];
        assert_eq!(tally(&spans, &[10_000]), [(7000, 0), (0, 1000)]);
    }
}
