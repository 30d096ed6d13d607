//! What the container runtime must be told to give a container its GPUs.

use std::collections::BTreeMap;

use gpuslice_config::Handover;

use crate::hardware::Gpu;

const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";
const MOUNT_FOLDER: &str = "/var/run/nvidia-container-devices";
const CONTROL_NODES: [&str; 4] =
    ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Edits {
    pub env: BTreeMap<String, String>,
    pub mounts: Vec<HostPath>,
    pub devices: Vec<HostPath>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPath {
    pub on_host: String,
    pub in_container: String,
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
