//! What is known about a node's GPUs and driver.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::health::Probe;

pub const MIB: u64 = 1 << 20;

/// Whatever the driver would not say is `None`. Stored in the state file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    pub index: u32,
    pub uuid: String,
    pub product: String,
    pub memory: Option<Memory>,
    /// The `N` of `/dev/nvidiaN`.
    pub minor: Option<u32>,
    #[serde(skip)]
    pub pci_address: Option<String>,
    pub numa_node: Option<u32>,
    pub pci_class: Option<u32>,
    pub compute_capability: Option<(u32, u32)>,
    pub mig: Mig,
    pub clique: Option<String>,
    /// By the other GPU's UUID.
    #[serde(skip)]
    pub links: BTreeMap<String, Link>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    pub total_bytes: u64,
    /// Kept by the driver for itself.
    pub reserved_bytes: u64,
}

impl Memory {
    pub fn bytes_per_slot(self, replicas: u32) -> u64 {
        self.total_bytes.saturating_sub(self.reserved_bytes) / u64::from(replicas.max(1))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mig {
    #[default]
    Unsupported,
    Disabled,
    Enabled {
        instances: u32,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub pci: PciPath,
    pub nvlinks: u32,
}

/// The nearest thing that two GPUs have in common, from far to near.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PciPath {
    #[default]
    Unknown,
    System,
    Cpu,
    HostBridge,
    Switches,
    Switch,
    Board,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    pub driver_version: Option<String>,
    /// As NVML gives it: 12080 is 12.8.
    pub cuda_version: Option<u32>,
    /// Set in a guest with a virtual GPU.
    pub vgpu: Option<VirtualGpu>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VirtualGpu {
    pub host_driver_version: Option<String>,
    pub host_driver_branch: Option<String>,
}

/// One look at the whole machine.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub host: Host,
    pub gpus: Vec<Gpu>,
    /// The indices that the driver counts but cannot identify.
    pub unreadable: BTreeMap<u32, Probe>,
}
