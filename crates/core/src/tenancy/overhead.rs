//! Finds what the driver holds for a tenant beyond its ledger: contexts, modules and padding.

use gpuslice_ledger::ledger::Use;
use gpuslice_ledger::settings::Overhead;

/// One look at a tenant's ledger. The tenant wrote it, so any number may be nonsense.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Books {
    /// The live processes that have the shim and have started CUDA.
    pub processes: u32,
    pub unknown_calls: u64,
    pub devices: Vec<DeviceBooks>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceBooks {
    /// By live processes.
    pub held: Use,
    pub generation: u16,
    /// The least and the most bytes held around additions since the look before.
    pub range: (u64, u64),
    pub context_estimate: u64,
    pub refusals: u64,
    pub last_refused_bytes: u64,
}

/// `measured` is NVML's figure from some moment between the two looks. The overhead moves only as
/// far as it must whichever moment that was, so a busy allocator is never charged for its churn.
pub fn reconcile(
    current: Overhead,
    [before, after]: [&DeviceBooks; 2],
    measured: Option<u64>,
) -> Overhead {
    let DeviceBooks { held: Use { bytes, contexts }, generation, range: (lowest, highest), .. } =
        *after;
    let is_steady = (before.held.contexts, before.generation) == (contexts, generation);
    let Some(measured) = measured.filter(|_| contexts > 0 && is_steady) else {
        return if contexts < current.contexts.into() { Overhead::default() } else { current };
    };
    let least = measured.saturating_sub(highest.max(bytes).max(before.held.bytes));
    let most = measured.saturating_sub(lowest.min(bytes).min(before.held.bytes));
    let bytes = current.of(contexts, generation, after.context_estimate).max(least).min(most);
    Overhead { bytes, contexts: contexts.try_into().unwrap_or(u16::MAX), generation }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUIET: (u64, u64) = (u64::MAX, 0);

    #[test]
    fn a_quiet_tenant_is_measured_exactly_and_churn_is_not_overhead() {
        let overhead = |before, after, range, measured| {
            let books = |bytes| DeviceBooks {
                held: Use { bytes, contexts: 1 },
                range,
                context_estimate: 100,
                ..Default::default()
            };
            reconcile(Overhead::default(), [&books(before), &books(after)], Some(measured)).bytes
        };
        assert_eq!(overhead(500, 500, QUIET, 800), 300);
        assert_eq!(overhead(500, 500, QUIET, 540), 40);
        // 5,000 came and went, and NVML may have seen it.
        assert_eq!(overhead(500, 500, (500, 5500), 5600), 100);
        assert_eq!(overhead(5000, 0, QUIET, 5100), 100);
        assert_eq!(overhead(500, 500, (500, 550), 2000), 1450);
    }
}
