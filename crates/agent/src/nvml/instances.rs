//! Asks NVML how a GPU is partitioned.

use gpuslice_core::hardware::{Gpu, Instance};
use gpuslice_core::mig::geometry::{Geometry, Profile, profile_name};

use super::ffi::{Device, Nvml};
use super::survey::Present;
use crate::machine::Machine;

#[derive(PartialEq)]
pub struct MigDevice<'a> {
    pub device: Device<'a>,
    pub uuid: String,
    index: u32,
    pub gpu_instance_id: u32,
    pub compute_instance_id: u32,
}

pub fn call_roll<'a>(nvml: &'a Nvml, gpu: Device) -> Vec<MigDevice<'a>> {
    let identify = |(index, device)| {
        let (gpu_instance_id, compute_instance_id) = nvml.instance_ids(device).ok()?;
        Some(MigDevice {
            device,
            uuid: nvml.uuid(device).ok()?,
            index,
            gpu_instance_id,
            compute_instance_id,
        })
    };
    nvml.mig_devices(gpu).unwrap_or_default().into_iter().filter_map(identify).collect()
}

/// The GPU with its geometry, and then its instances.
pub fn with_instances(nvml: &Nvml, machine: &Machine, present: &Present, gpu: Gpu) -> Vec<Gpu> {
    let Some((is_on, is_on_after_reset)) = present.mig_mode else { return vec![gpu] };
    let profiles = nvml.mig_profiles(present.device);
    let pieces = if is_on { nvml.gpu_instances(present.device, &profiles) } else { Ok(Vec::new()) };
    let describe = |it: &MigDevice| {
        let attributes = nvml.attributes(it.device).ok()?;
        let piece = pieces.iter().flatten().find(|(_, id, _)| *id == it.gpu_instance_id);
        // Without privilege the driver does not name the profile, but its size and engines tell.
        let is_its = |profile: &&Profile| match (piece, profile.attributes) {
            (Some((.., piece)), _) => profile.id == piece.profile_id,
            (None, own) => {
                (own.gpu_slices, own.memory_mib, own.engines)
                    == (attributes.gpu_slices, attributes.memory_mib, attributes.engines)
            }
        };
        let plain = || Profile {
            id: 0,
            name: profile_name(
                attributes.gpu_slices,
                attributes.memory_mib,
                gpu.memory.map_or(0, |it| it.total_bytes),
            ),
            most: 0,
            attributes,
            placements: Vec::new(),
        };
        let profile = profiles.iter().find(is_its).cloned().unwrap_or_else(plain);
        let minors =
            |minor| machine.mig_capabilities(minor, it.gpu_instance_id, it.compute_instance_id);
        let instance = Instance {
            index: it.index,
            gpu_instance_id: it.gpu_instance_id,
            profile: profile.instance_name(attributes.compute_slices),
            attributes,
            capability_minors: gpu.minor.map(minors).unwrap_or_default(),
            ..Instance::default()
        };
        Some(gpu.instance_of(it.uuid.clone(), nvml.memory(it.device).ok(), instance))
    };
    let instances: Vec<_> = present.instances.iter().filter_map(describe).collect();
    let pieces = pieces.map(|all| all.into_iter().map(|(.., piece)| piece).collect());
    let geometry =
        Geometry { is_on_after_reset, profiles, pieces: pieces.map_err(|it| it.to_string()) };
    [vec![Gpu { geometry: Some(geometry), ..gpu }], instances].concat()
}
