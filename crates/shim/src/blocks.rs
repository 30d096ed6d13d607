//! Memory that one call gives and another takes back: linear, pitched, managed and arrays.

use gpuslice_ledger::ledger::Use;

use crate::abi::*;
use crate::table;
use crate::tenant::Tenant;
use crate::{contexts, pools};

const ALIGNMENT: u64 = 512;

#[derive(Clone, Copy)]
pub struct Block {
    pub device: Ordinal,
    pub bytes: u64,
    pub owner: Owner,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// It goes when the context does.
    Context(Handle),
    /// The pool is charged, and not the block.
    Pool(Handle),
    /// Its pool has been destroyed.
    Nobody,
}

/// Small blocks share a page; the rest take whole ones.
fn footprint(bytes: u64) -> u64 {
    round_up(bytes, if bytes > PAGE / 2 { PAGE } else { ALIGNMENT })
}

pub fn allocate<W: Width>(
    tenant: &Tenant,
    out: Out<W>,
    bytes: u64,
    call: impl FnOnce() -> Status,
) -> Status {
    allocate_then(tenant, out, bytes, call, || bytes)
}

pub fn allocate_pitched<W: Width>(
    tenant: &Tenant,
    (out, pitch): (Out<W>, Out<W>),
    (width, height): (W, W),
    call: impl FnOnce() -> Status,
) -> Status {
    let with_pitch = |pitch: u64| pitch.saturating_mul(height.into());
    let expected = with_pitch(round_up(width.into(), ALIGNMENT));
    allocate_then(tenant, out, expected, call, || {
        pitch.map_or(expected, |pitch| with_pitch(pitch.get().into()))
    })
}

/// `given` says how much the driver gave, once it has.
fn allocate_then<W: Width>(
    tenant: &Tenant,
    out: Out<W>,
    expected: u64,
    call: impl FnOnce() -> Status,
    given: impl FnOnce() -> u64,
) -> Status {
    let Some((out, (context, device))) = out.zip(contexts::current(tenant)) else { return call() };
    let reserved = footprint(expected);
    if !tenant.reserve(device, Use::bytes(reserved)) {
        return OUT_OF_MEMORY;
    }
    let status = call();
    let bytes = if status == SUCCESS { footprint(given()) } else { 0 };
    tenant.recharge(device, reserved, bytes);
    if bytes > 0 {
        record(tenant, out.get().into(), Block { device, bytes, owner: Owner::Context(context) });
    }
    status
}

pub fn record(tenant: &Tenant, key: u64, block: Block) {
    let unheld = table::put(&mut tenant.blocks.lock(), key, block);
    unheld.into_iter().for_each(|block| credit(tenant, block));
}

fn credit(tenant: &Tenant, block: Block) {
    if !matches!(block.owner, Owner::Pool(_)) {
        tenant.credit(block.device, Use::bytes(block.bytes));
    }
}

pub fn free(tenant: &Tenant, key: u64, call: impl FnOnce() -> Status) -> Status {
    // Taken out first: once it is free, another thread may be given the same address.
    let block = tenant.blocks.lock().remove(&key);
    let status = call();
    match block {
        Some(block) if status != SUCCESS => record(tenant, key, block),
        Some(Block { owner: Owner::Pool(pool), .. }) => _ = pools::settle(tenant, pool, 0),
        Some(block) => credit(tenant, block),
        None => {}
    }
    status
}

pub fn free_in_stream(
    tenant: &Tenant,
    key: u64,
    stream: Handle,
    call: impl FnOnce() -> Status,
) -> Status {
    let status = free(tenant, key, call);
    if status == SUCCESS {
        pools::note_free(tenant, stream);
    }
    status
}

/// Credits the blocks of contexts that have been destroyed.
pub fn forget(tenant: &Tenant, is_gone: impl Fn(Ordinal, Handle) -> bool) {
    tenant.blocks.lock().retain(|_, block| {
        let goes = matches!(block.owner, Owner::Context(context) if is_gone(block.device, context));
        if goes {
            credit(tenant, *block);
        }
        !goes
    });
}
