//! Memory that the driver keeps for reuse, and grows as it sees fit: a pool, or a device's graphs.

use gpuslice_ledger::ledger::Use;

use crate::abi::Ordinal;
use crate::ffi::sys;
use crate::tenant::Tenant;

const POLLS: u32 = 1000;
const POLL_MICROSECONDS: u64 = 200;

/// Both parts are in the ledger.
#[derive(Clone, Copy, Default)]
pub struct Cache {
    /// What the driver last said that it has.
    pub reserved: u64,
    /// Room held for calls that are under way.
    promised: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Promise {
    pub bytes: u64,
    pub reserved_before: u64,
}

pub struct NoRoom {
    /// Another thread holds a promise, which it may turn out not to need.
    pub may_pass: bool,
}

/// Records a refusal of `bytes` if `attempt` finds no room even when caches have been trimmed.
pub fn insist(
    tenant: &Tenant,
    (device, bytes): (Ordinal, u64),
    attempt: impl Fn() -> Result<Promise, NoRoom>,
) -> Option<Promise> {
    let patiently = || {
        for _ in 0..POLLS {
            match attempt() {
                Err(NoRoom { may_pass: true }) => sys::sleep(POLL_MICROSECONDS),
                outcome => return outcome.ok(),
            }
        }
        None
    };
    let promise = patiently().or_else(|| {
        tenant.reclaim(device);
        patiently()
    });
    if promise.is_none() {
        tenant.refuse(device, Use::bytes(bytes));
    }
    promise
}

impl Cache {
    /// Holds room for the cache to grow by `bytes`.
    pub fn promise(
        &mut self,
        tenant: &Tenant,
        device: Ordinal,
        bytes: u64,
    ) -> Result<Promise, NoRoom> {
        let more = Use::bytes(bytes);
        if !tenant.try_reserve(device, more) {
            return Err(NoRoom { may_pass: self.promised > 0 });
        }
        self.promised += more.bytes;
        Ok(Promise { bytes: more.bytes, reserved_before: self.reserved })
    }

    /// Growth takes up promised room first, so that it is never counted twice. A call that has
    /// ended gives back what is left of its `promise`.
    pub fn settle(
        &mut self,
        tenant: &Tenant,
        device: Ordinal,
        reserved: Option<u64>,
        promise: u64,
    ) {
        let (before, reserved) = (self.total(), reserved.unwrap_or(self.reserved));
        let used_up = reserved.saturating_sub(self.reserved).max(promise);
        (self.reserved, self.promised) = (reserved, self.promised.saturating_sub(used_up));
        tenant.recharge(device, before, self.total());
    }

    pub fn total(self) -> u64 {
        self.reserved.saturating_add(self.promised)
    }
}
