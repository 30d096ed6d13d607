//! What the container runtime must be told to give a container its GPUs.

use std::collections::BTreeMap;

use gpuslice_config::Handover;
use gpuslice_ledger::LEDGER_FILE;

use crate::hardware::Gpu;

const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";
const MOUNT_FOLDER: &str = "/var/run/nvidia-container-devices";
/// Where a container finds its tenant's folder.
pub const TENANT_FOLDER: &str = "/run/gpuslice";
/// In that folder: the list of libraries to preload.
pub const PRELOAD_FILE: &str = "preload";
const CONTROL_NODES: [&str; 4] =
    ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Edits {
    pub env: BTreeMap<String, String>,
    pub mounts: Vec<HostPath>,
    /// Made before `mounts`, some of which lie inside them.
    pub read_only_mounts: Vec<HostPath>,
    pub devices: Vec<HostPath>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPath {
    pub on_host: String,
    pub in_container: String,
}

impl Edits {
    /// Only the ledger can be written, and as a mount of its own it cannot be replaced.
    pub fn add_shim(&mut self, folder_on_host: &str) {
        let file = |name: &str, in_container: String| HostPath {
            on_host: format!("{folder_on_host}/{name}"),
            in_container,
        };
        self.read_only_mounts.extend([
            HostPath { on_host: folder_on_host.into(), in_container: TENANT_FOLDER.into() },
            file(PRELOAD_FILE, "/etc/ld.so.preload".into()),
        ]);
        self.mounts.push(file(LEDGER_FILE, format!("{TENANT_FOLDER}/{LEDGER_FILE}")));
    }
}

/// `gpus` holds each GPU once. `exists` says whether the host has a `/dev` path.
pub fn edits(settings: &Handover, gpus: &[&Gpu], exists: &dyn Fn(&str) -> bool) -> Edits {
    let mut edits = Edits::default();
    let names = gpus
        .iter()
        .map(|gpu| if settings.by_index { gpu.index.to_string() } else { gpu.uuid.clone() });
    let visible = if settings.volume_mounts {
        let mount = |name| HostPath {
            on_host: "/dev/null".into(),
            in_container: format!("{MOUNT_FOLDER}/{name}"),
        };
        edits.mounts.extend(names.map(mount));
        MOUNT_FOLDER.into()
    } else {
        names.collect::<Vec<_>>().join(",")
    };
    edits.env.insert(VISIBLE_DEVICES.into(), visible);
    edits
        .env
        .extend(settings.features.iter().map(|feature| (feature.to_string(), "enabled".into())));
    if settings.pass_device_specs {
        let control = CONTROL_NODES.into_iter().filter(|path| exists(path)).map(String::from);
        let cards =
            gpus.iter().filter_map(|gpu| gpu.minor).map(|minor| format!("/dev/nvidia{minor}"));
        let node =
            |path| HostPath { on_host: format!("{}{path}", settings.dev_root), in_container: path };
        edits.devices.extend(control.chain(cards).map(node));
    }
    edits
}
