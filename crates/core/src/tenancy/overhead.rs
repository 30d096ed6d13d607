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
    pub turnover: u64,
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
    let contexts = after.held.contexts;
    let Some(measured) = measured.filter(|_| contexts > 0 && contexts == before.held.contexts)
    else {
        return if contexts == 0 { Overhead::default() } else { current };
    };
    let added = after.turnover.wrapping_sub(before.turnover);
    let least = measured.saturating_sub(before.held.bytes.saturating_add(added));
    let most = measured.saturating_sub(after.held.bytes.saturating_sub(added));
    Overhead { bytes: current.of(contexts, after.context_estimate).max(least).min(most), contexts }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn books(bytes: u64, turnover: u64) -> DeviceBooks {
        let held = Use { bytes, contexts: 1 };
        DeviceBooks { held, turnover, context_estimate: 100, ..DeviceBooks::default() }
    }

    #[test]
    fn a_quiet_tenant_is_measured_exactly_and_churn_is_not_overhead() {
        let overhead = |before, after, measured| {
            reconcile(Overhead::default(), [&before, &after], Some(measured)).bytes
        };
        assert_eq!(overhead(books(500, 9), books(500, 9), 800), 300);
        assert_eq!(overhead(books(500, 9), books(500, 9), 540), 40);
        // 5,000 came and went, and NVML may have seen it.
        assert_eq!(overhead(books(500, 9), books(500, 5009), 5600), 100);
        assert_eq!(overhead(books(5000, 9), books(0, 9), 5100), 100);
        assert_eq!(overhead(books(500, 9), books(500, 59), 2000), 1450);
    }
}
