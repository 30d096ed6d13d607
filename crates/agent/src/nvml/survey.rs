//! Asks NVML what the GPUs are and whether they answer. Only a GPU's UUID is essential.

use std::collections::BTreeMap;

use gpuslice_core::hardware::{Gpu, Host, Link, Mig, PciPath, Survey};
use gpuslice_core::health::Probe;

use super::ffi::{Device, EXCLUSIVE_PROCESS, Error, Nvml, code};
use super::instances::{self, MigDevice};
use crate::machine::Machine;

const MOST_NVLINKS: u32 = 36;
const REMOTE_IS_SWITCH: u32 = 2;
const VGPU_GUEST: u32 = 2;

/// What is cheap to ask again. When it differs from last time, a new survey is due.
#[derive(Default, PartialEq)]
pub struct Roll<'a> {
    pub present: Vec<Present<'a>>,
    unreadable: BTreeMap<u32, Error>,
    has_imex_channel: bool,
}

#[derive(PartialEq)]
pub struct Present<'a> {
    pub device: Device<'a>,
    pub uuid: String,
    index: u32,
    /// Now, and after a reset. None without MIG.
    pub mig_mode: Option<(bool, bool)>,
    pub instances: Vec<MigDevice<'a>>,
    pub is_exclusive: bool,
    /// A fabric may come up after the agent does.
    clique: Option<String>,
}

impl Present<'_> {
    pub fn is_in_mig_mode(&self) -> bool {
        self.mig_mode.is_some_and(|(is_on, _)| is_on)
    }

    fn mig(&self) -> Mig {
        match self.mig_mode {
            Some((true, _)) => Mig::Enabled { instances: self.instances.len() as u32 },
            Some((false, _)) => Mig::Disabled,
            None => Mig::Unsupported,
        }
    }
}

impl<'a> Roll<'a> {
    pub fn call(nvml: &'a Nvml, has_imex_channel: bool) -> Result<Self, Error> {
        let mut roll = Self { has_imex_channel, ..Self::default() };
        for index in 0..nvml.device_count()? {
            match nvml.device(index).and_then(|device| Ok((device, nvml.uuid(device)?))) {
                Ok((device, uuid)) => {
                    let mig_mode = nvml.mig_mode(device).ok();
                    let is_on = mig_mode.is_some_and(|(is_on, _)| is_on);
                    roll.present.push(Present {
                        device,
                        uuid,
                        index,
                        mig_mode,
                        instances: if is_on {
                            instances::call_roll(nvml, device)
                        } else {
                            Vec::new()
                        },
                        is_exclusive: nvml.compute_mode(device) == Ok(EXCLUSIVE_PROCESS),
                        clique: clique(nvml, device),
                    });
                }
                Err(error)
                    if matches!(error.code, code::UNINITIALIZED | code::DRIVER_NOT_LOADED) =>
                {
                    return Err(error);
                }
                Err(error) => _ = roll.unreadable.insert(index, error),
            }
        }
        Ok(roll)
    }

    pub fn probe(&self, nvml: &Nvml) -> Vec<(String, Probe)> {
        // The UUID may come from a cache; the memory query goes to the GPU.
        let probe = |device| match nvml.memory(device) {
            Err(Error {
                code: code::NOT_SUPPORTED | code::FUNCTION_NOT_FOUND | code::NO_PERMISSION,
                ..
            })
            | Ok(_) => Probe::Good,
            Err(error) => verdict(&error),
        };
        let mut probes = Vec::new();
        for gpu in &self.present {
            let whole = probe(gpu.device);
            // An instance that has just been destroyed is not lost, and a GPU's fault is its own.
            let of_instance =
                |it: &MigDevice<'a>| match (whole == Probe::Good).then(|| probe(it.device)) {
                    Some(Probe::Failing(reason) | Probe::Lost(reason)) => {
                        (it.uuid.clone(), Probe::Failing(reason))
                    }
                    _ => (it.uuid.clone(), Probe::Good),
                };
            probes.extend(gpu.instances.iter().map(of_instance));
            probes.push((gpu.uuid.clone(), whole));
        }
        probes
    }

    pub fn survey(&self, nvml: &Nvml, machine: &Machine) -> Survey {
        let wirings: Vec<_> = self.present.iter().map(|gpu| Wiring::of(nvml, gpu)).collect();
        let describe = |wiring: &Wiring| {
            let (Present { device, uuid, index, clique, is_exclusive, .. }, address) =
                (wiring.gpu, wiring.address.as_deref());
            let others = wirings.iter().filter(|other| other.gpu.uuid != *uuid);
            let gpu = Gpu {
                index: *index,
                uuid: uuid.clone(),
                product: nvml.name(*device).unwrap_or_else(|_| "unknown".into()),
                memory: nvml.memory(*device).ok(),
                minor: nvml.minor(*device).ok(),
                pci_address: wiring.address.clone(),
                numa_node: address.and_then(|address| machine.numa_node(address)),
                pci_class: address.and_then(|address| machine.pci_class(address)),
                compute_capability: nvml.compute_capability(*device).ok(),
                mig: wiring.gpu.mig(),
                pci_id: nvml.pci_id(*device).ok(),
                is_exclusive: *is_exclusive,
                geometry: None,
                brand: nvml.brand(*device),
                pcie_root: address.and_then(|address| machine.pcie_root(address)),
                instance: None,
                clique: clique.clone(),
                links: others
                    .map(|other| (other.gpu.uuid.clone(), wiring.link_to(nvml, other)))
                    .collect(),
            };
            instances::with_instances(nvml, machine, wiring.gpu, gpu)
        };
        let virtual_gpu =
            wirings.iter().find(|it| nvml.virtualization_mode(it.gpu.device) == Ok(VGPU_GUEST));
        Survey {
            host: Host {
                driver_version: nvml.driver_version().ok(),
                has_imex_channel: self.has_imex_channel,
                cuda_version: nvml.cuda_version().ok().map(i32::unsigned_abs),
                vgpu: virtual_gpu
                    .map(|it| machine.virtual_gpu(it.address.as_deref().unwrap_or_default())),
            },
            gpus: wirings.iter().flat_map(describe).collect(),
            unreadable: self
                .unreadable
                .iter()
                .map(|(index, error)| (*index, verdict(error)))
                .collect(),
        }
    }
}

fn verdict(error: &Error) -> Probe {
    match error.code {
        code::GPU_IS_LOST | code::RESET_REQUIRED | code::IRQ_ISSUE | code::INSUFFICIENT_POWER => {
            Probe::Lost(error.to_string())
        }
        _ => Probe::Failing(error.to_string()),
    }
}

fn clique(nvml: &Nvml, device: Device) -> Option<String> {
    let (cluster, clique) =
        nvml.fabric(device).ok().flatten().filter(|(cluster, _)| *cluster != 0)?;
    let hex = format!("{cluster:032x}");
    Some(format!(
        "{}.{clique}",
        [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
    ))
}

struct Wiring<'a> {
    gpu: &'a Present<'a>,
    address: Option<String>,
    switch_links: u32,
    /// The far end of each other link.
    remotes: Vec<String>,
}

impl<'a> Wiring<'a> {
    fn of(nvml: &Nvml, gpu: &'a Present<'a>) -> Self {
        let device = gpu.device;
        let mut wiring = Self {
            gpu,
            address: nvml.pci_address(device).ok(),
            switch_links: 0,
            remotes: Vec::new(),
        };
        for link in
            (0..MOST_NVLINKS).filter(|link| nvml.nvlink_is_active(device, *link) == Ok(true))
        {
            match nvml.nvlink_remote_kind(device, link) {
                Ok(REMOTE_IS_SWITCH) => wiring.switch_links += 1,
                _ => wiring.remotes.extend(nvml.nvlink_remote_address(device, link)),
            }
        }
        wiring
    }

    fn link_to(&self, nvml: &Nvml, other: &Wiring) -> Link {
        let direct =
            self.remotes.iter().filter(|remote| Some(*remote) == other.address.as_ref()).count()
                as u32;
        let pci = match nvml.common_ancestor(self.gpu.device, other.gpu.device) {
            Ok(0) => PciPath::Board,
            Ok(10) => PciPath::Switch,
            Ok(20) => PciPath::Switches,
            Ok(30) => PciPath::HostBridge,
            Ok(40) => PciPath::Cpu,
            Ok(50) => PciPath::System,
            _ => PciPath::Unknown,
        };
        Link { pci, nvlinks: direct + self.switch_links.min(other.switch_links) }
    }
}
