//! This process's connection to the machine, and the handles it gives out.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gpuslice_sim::FOLDER_VARIABLE;
use gpuslice_sim::folder::Folder;
use gpuslice_sim::machine::{Gpu, Machine};
use gpuslice_sim::models::Model;
use gpuslice_sim::timeline::Average;

use crate::abi::{Answer, Error, Handle, Memory};
use crate::events::EventSet;

pub const POLL: Duration = Duration::from_millis(10);
/// Handles are spaced out so that a MIG instance's can follow its GPU's.
const HANDLE_SPACING: Handle = 0x1_0000;
const MIG_SPACING: Handle = 0x100;

pub type EventSets = BTreeMap<Handle, EventSet>;

struct Connection {
    folder: Folder,
    /// Initialisation is counted, as in NVML.
    users: u32,
    event_sets: EventSets,
    _hold: File,
}

static CONNECTION: Mutex<Option<Connection>> = Mutex::new(None);

fn connection() -> MutexGuard<'static, Option<Connection>> {
    CONNECTION.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn init() -> Answer {
    match &mut *connection() {
        Some(open) => open.users += 1,
        closed => {
            let path = std::env::var_os(FOLDER_VARIABLE).ok_or(Error::DriverNotLoaded)?;
            let folder = Folder::open(path.as_ref()).map_err(|_| Error::DriverNotLoaded)?;
            let _hold = folder.hold_driver().map_err(|_| Error::DriverNotLoaded)?;
            *closed = Some(Connection { folder, users: 1, event_sets: EventSets::new(), _hold });
        }
    }
    Ok(())
}

pub fn shutdown() -> Answer {
    let mut connection = connection();
    connection.as_mut().ok_or(Error::Uninitialized)?.users -= 1;
    connection.take_if(|open| open.users == 0);
    Ok(())
}

/// Blocks for as long as the driver is hung.
pub fn with_events<T>(call: impl FnOnce(&Machine, &mut EventSets) -> Answer<T>) -> Answer<T> {
    loop {
        let mut connection = connection();
        let open = connection.as_mut().ok_or(Error::Uninitialized)?;
        let machine = open.folder.machine().map_err(|_| Error::Unknown)?;
        if !machine.hung {
            return call(machine, &mut open.event_sets);
        }
        drop(connection);
        std::thread::sleep(POLL);
    }
}

pub fn reap() {
    connection().iter_mut().for_each(|open| _ = open.folder.reap());
}

pub fn see_clients() {
    connection().iter_mut().for_each(|open| _ = open.folder.see_clients());
}

/// The samples of the CUDA clients' work on a GPU.
pub fn client_averages(gpu: u32, since: u64) -> Vec<Average> {
    let mut connection = connection();
    let engine = connection.as_mut().and_then(|open| open.folder.engine(gpu).ok());
    engine.map_or_else(Vec::new, |engine| engine.averages(since, gpuslice_sim::now()))
}

pub fn with_machine<T>(call: impl FnOnce(&Machine) -> Answer<T>) -> Answer<T> {
    with_events(|machine, _| call(machine))
}

pub fn with_gpu<T>(handle: Handle, call: impl FnOnce(&Gpu) -> Answer<T>) -> Answer<T> {
    with_machine(|machine| call(gpu(machine, handle)?))
}

pub fn handle_of(index: u32) -> Handle {
    (index as Handle + 1) * HANDLE_SPACING
}

pub fn mig_handle(gpu: &Gpu, position: u32) -> Answer<Handle> {
    match position {
        _ if gpu.card.model.mig_profiles.is_empty() => Err(Error::NotSupported),
        _ if position >= gpu.card.model.mig_slices() => Err(Error::InvalidArgument),
        _ if position as usize >= gpu.card.mig_instances.len() => Err(Error::NotFound),
        _ => Ok(handle_of(gpu.card.index) + (position as Handle + 1) * MIG_SPACING),
    }
}

pub fn is_mig(handle: Handle) -> bool {
    !handle.is_multiple_of(HANDLE_SPACING)
}

/// MIG instances can be counted, but answer no query.
pub fn gpu(machine: &Machine, handle: Handle) -> Answer<&Gpu> {
    match (handle / HANDLE_SPACING).checked_sub(1).and_then(|index| machine.gpus.get(index)) {
        None => Err(Error::InvalidArgument),
        Some(gpu) if gpu.lost => Err(Error::GpuIsLost),
        Some(_) if is_mig(handle) => Err(Error::NotSupported),
        Some(gpu) => Ok(gpu),
    }
}

pub fn memory(gpu: &Gpu) -> Answer<Memory> {
    let total = gpu.card.model.memory_bytes().ok_or(Error::NotSupported)?;
    let used = gpu.used_bytes().saturating_add(Model::RESERVED_BYTES);
    Ok(Memory { total, free: total.saturating_sub(used), used })
}
