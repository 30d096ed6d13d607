//! Stream-ordered allocation. A pool keeps what is freed, so it is charged for what it has reserved.

use alloc::vec::Vec;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use gpuslice_ledger::ledger::Use;

use crate::abi::*;
use crate::blocks::{self, Block, Owner};
use crate::ffi::driver;
use crate::ffi::sync::Mutex;
use crate::table::{self, Table};
use crate::tenant::Tenant;

const RESERVED: u32 = 5;
const USED: u32 = 7;
const MANAGED: u32 = 2;

#[derive(Default)]
pub struct Pools {
    known: Mutex<Table<Pool>>,
    /// Spares programs without pools any work when they synchronise.
    in_use: AtomicBool,
}

#[derive(Clone, Copy)]
struct Pool {
    /// None for the host's memory.
    device: Option<Ordinal>,
    charged: u64,
}

/// A call that gives a pool for a stated place.
pub fn learn(
    tenant: &Tenant,
    out: Out<Handle>,
    place: Option<(u32, Location)>,
    call: impl FnOnce() -> Status,
) -> Status {
    let status = call();
    if let (SUCCESS, Some(out), Some((kind, location))) = (status, out, place) {
        let device =
            location.device().or_else(|| (kind == MANAGED).then(driver::current_device)?);
        remember(tenant, out.get(), device);
    }
    status
}

fn remember(tenant: &Tenant, pool: Handle, device: Option<Ordinal>) {
    let mut known = tenant.pools.known.lock();
    if !known.contains_key(&(pool as u64)) {
        table::put(&mut known, pool as u64, Pool { device, charged: 0 });
    }
}

fn device_of(tenant: &Tenant, pool: Handle) -> Option<Ordinal> {
    let known = tenant.pools.known.lock().get(&(pool as u64)).copied();
    let device = known.map(|pool| pool.device).unwrap_or_else(|| {
        let device = tenant.devices().find(|device| driver::default_pool(*device) == Some(pool));
        device.inspect(|_| remember(tenant, pool, device))
    });
    device.filter(|device| tenant.budget(*device).is_some())
}

/// With no `pool`, it is the current one of the stream's device.
pub fn allocate(
    tenant: &Tenant,
    out: Out<u64>,
    (bytes, pool, stream): (u64, Option<Handle>, Handle),
    call: impl FnOnce() -> Status,
) -> Status {
    // A captured allocation is the graph's, and takes no memory until that is uploaded.
    let Some(out) = out.filter(|_| bytes > 0 && driver::is_outside_capture(stream)) else {
        return call();
    };
    let pool = pool.or_else(|| driver::current_pool(driver::stream_device(stream)?));
    let Some((pool, device)) = pool.and_then(|pool| Some((pool, device_of(tenant, pool)?))) else {
        return call();
    };
    tenant.pools.in_use.store(true, Relaxed);

    let growth = || {
        settle(tenant, pool);
        let [reserved, used] = [RESERVED, USED].map(|it| driver::pool_bytes(pool, it).unwrap_or(0));
        Use::bytes(bytes.saturating_sub(reserved.saturating_sub(used)))
    };
    let try_growing = || Some(growth()).filter(|growth| tenant.try_reserve(device, *growth));
    let Some(reserved) = try_growing().or_else(|| {
        tenant.reclaim(device);
        try_growing()
    }) else {
        tenant.refuse(device, Use::bytes(bytes));
        return OUT_OF_MEMORY;
    };
    let status = call();
    let has_grown = settle(tenant, pool);
    tenant.credit(device, reserved);
    if status != SUCCESS {
        return status;
    }
    // The pool could not use its cache, or took more than it needed.
    if has_grown && is_over_when_trimmed(tenant, device) {
        driver::free_in_stream(out.replace(0), stream);
        trim(tenant, device);
        tenant.refuse(device, Use::bytes(bytes));
        return OUT_OF_MEMORY;
    }
    blocks::record(tenant, out.get(), Block { device, bytes, owner: Owner::Pool(pool) });
    SUCCESS
}

fn is_over_when_trimmed(tenant: &Tenant, device: Ordinal) -> bool {
    tenant.is_over(device) && {
        tenant.reclaim(device);
        tenant.is_over(device)
    }
}

/// Charges the pool for what it has now, and returns whether that is more than before.
pub fn settle(tenant: &Tenant, pool: Handle) -> bool {
    // Asked under the lock, so that the pool is not being destroyed and no older answer wins.
    let mut known = tenant.pools.known.lock();
    let Some(Pool { device: Some(device), charged }) = known.get_mut(&(pool as u64)) else {
        return false;
    };
    let Some(reserved) = driver::pool_bytes(pool, RESERVED) else { return false };
    tenant.recharge(*device, *charged, reserved);
    reserved > core::mem::replace(charged, reserved)
}

fn charged_pools(tenant: &Tenant, device: Option<Ordinal>) -> Vec<Handle> {
    let mut pools = Vec::new();
    if tenant.pools.in_use.load(Relaxed) {
        let known = tenant.pools.known.lock();
        let is_wanted =
            |pool: &Pool| pool.charged > 0 && device.is_none_or(|_| pool.device == device);
        if pools.try_reserve(known.len()).is_ok() {
            pools.extend(known.iter().filter(|(_, it)| is_wanted(it)).map(|(it, _)| *it as Handle));
        }
    }
    pools
}

pub fn trim(tenant: &Tenant, device: Ordinal) {
    for pool in charged_pools(tenant, Some(device)) {
        driver::despite_capture(|| driver::trim_pool(pool));
        settle(tenant, pool);
    }
}

/// A call in which pools may give memory back, which the tenant's other processes can then have.
pub fn settle_after(tenant: &Tenant, call: impl FnOnce() -> Status) -> Status {
    let status = call();
    charged_pools(tenant, None).into_iter().for_each(|pool| _ = settle(tenant, pool));
    status
}

/// The pool's blocks outlive it, so from here on each is charged by itself.
pub fn destroy(tenant: &Tenant, handle: Handle, call: impl FnOnce() -> Status) -> Status {
    let pool = tenant.pools.known.lock().remove(&(handle as u64));
    let status = call();
    match pool {
        Some(pool) if status != SUCCESS => {
            table::put(&mut tenant.pools.known.lock(), handle as u64, pool);
        }
        Some(Pool { device: Some(device), charged }) => {
            let mut blocks = tenant.blocks.lock();
            let orphans = blocks.values_mut().filter(|block| block.owner == Owner::Pool(handle));
            let outstanding = orphans.fold(0u64, |sum, block| {
                block.owner = Owner::Nobody;
                sum.saturating_add(block.bytes)
            });
            tenant.recharge(device, charged, outstanding);
        }
        _ => {}
    }
    status
}
