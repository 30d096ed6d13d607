//! The GPUs that this process sees, and the memory that it takes from them.

use std::io;
use std::path::Path;

use gpuslice_sim::engine::Context;
use gpuslice_sim::machine::{Machine, Place};
use gpuslice_sim::models::Model;
use gpuslice_sim::shared_engine::SharedEngine;
use gpuslice_sim::spec::Card;

use crate::abi::{Answer, Error, Handle, MIB, Ordinal};
use crate::driver::Driver;

/// For a GPU that shares the system's memory.
const SYSTEM_MEMORY: u64 = 122_880 * MIB;

pub struct Device {
    pub card: Card,
    pub engine: SharedEngine,
    held_bytes: u64,
    pub primary: Option<Handle>,
    pub retained: u32,
    pub default_pool: Option<Handle>,
    pub current_pool: Option<Handle>,
    pub graph_cache_bytes: u64,
}

/// `NVIDIA_VISIBLE_DEVICES` is applied as the container runtime would, and then CUDA's own list.
pub fn visible(machine: &Machine, folder: &Path, row: u64) -> io::Result<Vec<Device>> {
    // The row's last owner may have left work behind.
    for gpu in &machine.gpus {
        SharedEngine::open(folder, Place { gpu: gpu.card.index, device: None })?
            .update(row, |it| *it = Context { id: it.id, ..Context::default() });
    }
    let mut cards: Vec<&Card> = machine.gpus.iter().map(|gpu| &gpu.card).collect();
    for variable in ["NVIDIA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"] {
        let Some(list) = std::env::var(variable).ok().filter(|list| list != "all") else {
            continue;
        };
        let find = |name: &str| match name.parse::<usize>() {
            Ok(position) => cards.get(position).copied(),
            Err(_) => {
                cards.iter().copied().find(|it| name.len() > 4 && it.uuid().starts_with(name))
            }
        };
        // The list ends at its first unknown name.
        cards = list.split(',').map_while(|name| find(name.trim())).collect();
    }
    let device = |card: &Card| {
        Ok(Device {
            engine: SharedEngine::open(folder, Place { gpu: card.index, device: None })?,
            card: card.clone(),
            held_bytes: 0,
            primary: None,
            retained: 0,
            default_pool: None,
            current_pool: None,
            graph_cache_bytes: 0,
        })
    };
    cards.into_iter().map(device).collect()
}

impl Device {
    pub fn total_bytes(&self) -> u64 {
        self.card.model.memory_bytes().map_or(SYSTEM_MEMORY, |total| total - Model::RESERVED_BYTES)
    }

    pub fn uuid(&self) -> [u8; 16] {
        let digits = self.card.uuid().replace("GPU", "").replace('-', "");
        u128::from_str_radix(&digits, 16).unwrap_or(0).to_be_bytes()
    }

    /// Those that are not modelled are 0.
    pub fn attribute(&self, which: u32) -> Answer<u32> {
        let (major, minor) = self.card.model.compute_capability;
        Ok(match which {
            0 => return Err(Error::InvalidValue),
            1 => 1024,
            10 => 32,
            16 => self.card.model.multiprocessors().0,
            33 => self.card.pci_bus(),
            39 => self.card.model.multiprocessors().1,
            75 => major,
            76 => minor,
            // Unified addressing, managed memory, virtual memory management and pools.
            41 | 83 | 102 | 115 => 1,
            _ => 0,
        })
    }
}

impl Driver {
    pub fn device(&mut self, ordinal: Ordinal) -> Answer<&mut Device> {
        let position = usize::try_from(ordinal).map_err(|_| Error::InvalidDevice)?;
        self.devices.get_mut(position).ok_or(Error::InvalidDevice)
    }

    pub fn free_bytes(&mut self, ordinal: Ordinal) -> Answer<u64> {
        let device = self.device(ordinal)?;
        let (index, total) = (device.card.index as usize, device.total_bytes());
        let machine = self.folder.see_clients().and_then(|()| self.folder.machine());
        let gpu = machine.ok().and_then(|it| it.gpus.get(index)).filter(|gpu| !gpu.lost);
        Ok(total.saturating_sub(gpu.ok_or(Error::Unknown)?.used_bytes(None)))
    }

    /// Like the driver, gives up this process's caches before it gives up.
    pub fn take(&mut self, ordinal: Ordinal, bytes: u64) -> Answer {
        self.take_free(ordinal, bytes).or_else(|_| {
            self.trim_pools(|pool| (pool.device == Some(ordinal)).then_some(0));
            self.take_free(ordinal, bytes)
        })
    }

    pub fn take_free(&mut self, ordinal: Ordinal, bytes: u64) -> Answer {
        let clients = self.clients;
        let taken = clients.exclusively(|| {
            Ok(self.free_bytes(ordinal).and_then(|free| match bytes <= free {
                true => self.hold(ordinal, |held| held + bytes),
                false => Err(Error::OutOfMemory),
            }))
        });
        taken.map_err(|_| Error::Unknown)?
    }

    pub fn give_back(&mut self, ordinal: Ordinal, bytes: u64) {
        _ = self.hold(ordinal, |held| held - bytes);
    }

    fn hold(&mut self, ordinal: Ordinal, change: impl FnOnce(u64) -> u64) -> Answer {
        let (clients, row, device) = (self.clients, self.row, self.device(ordinal)?);
        device.held_bytes = change(device.held_bytes);
        clients
            .set(row, Place { gpu: device.card.index, device: None }, device.held_bytes, false)
            .map_err(|_| Error::Unknown)
    }
}
