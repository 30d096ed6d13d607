//! The exported functions. Each trusts its caller's pointers as far as NVML's does.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use gpuslice_sim::models::Model;
use gpuslice_sim::timeline::SAMPLE_PERIOD;
use gpuslice_sim::{CUDA_VERSION, DRIVER_VERSION};

use crate::abi::*;
use crate::driver::{self, with_gpu, with_machine};
use crate::topology::{self, Remote};
use crate::{activity, events};

/// Exports one body under each of its names, since NVML keeps old names beside versioned ones.
macro_rules! export {
    ($($($name:ident)|+: $arguments:tt $body:block)*) => {$($(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name $arguments -> u32 $body
    )+)*};
}

/// A caller's array.
struct Buffer<T> {
    start: *mut T,
    capacity: u32,
}

impl<T> Buffer<T> {
    fn fill(self, items: Vec<T>) -> Answer {
        if items.len() > self.capacity as usize {
            return Err(Error::InsufficientSize);
        }
        if self.start.is_null() && !items.is_empty() {
            return Err(Error::InvalidArgument);
        }
        for (at, item) in items.into_iter().enumerate() {
            // SAFETY: a Buffer is built only from a pointer and the capacity that the C caller
            // gave for it, and `at` is below that capacity.
            unsafe { self.start.add(at).write(item) };
        }
        Ok(())
    }
}

fn put_text(start: *mut u8, capacity: u32, text: Answer<String>) -> u32 {
    code(text.and_then(|text| Buffer { start, capacity }.fill((text + "\0").into_bytes())))
}

/// `count` brings the array's capacity, and takes back the number of items.
fn put_list<T>(count: Option<&mut u32>, start: *mut T, items: Answer<Vec<T>>) -> u32 {
    code(items.and_then(|items| {
        let capacity = std::mem::replace(count.ok_or(Error::InvalidArgument)?, items.len() as u32);
        Buffer { start, capacity }.fill(items)
    }))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: u32) -> *const c_char {
    error_text(code).as_ptr()
}

export! {
    nvmlInit | nvmlInit_v2: () { code(driver::init()) }
    nvmlInitWithFlags: (_flags: u32) { code(driver::init()) }
    nvmlShutdown: () { code(driver::shutdown()) }

    nvmlSystemGetDriverVersion: (text: *mut u8, capacity: u32) {
        put_text(text, capacity, with_machine(|_| Ok(DRIVER_VERSION.into())))
    }
    nvmlSystemGetNVMLVersion: (text: *mut u8, capacity: u32) {
        put_text(text, capacity, Ok(format!("{}.{DRIVER_VERSION}", CUDA_VERSION / 1000)))
    }
    nvmlSystemGetCudaDriverVersion | nvmlSystemGetCudaDriverVersion_v2: (version: Out<i32>) {
        put(version, Ok(CUDA_VERSION))
    }

    nvmlDeviceGetCount | nvmlDeviceGetCount_v2: (count: Out<u32>) {
        put(count, with_machine(|machine| Ok(machine.gpus.len() as u32)))
    }
    nvmlDeviceGetHandleByIndex | nvmlDeviceGetHandleByIndex_v2: (index: u32, device: Out<Handle>) {
        let handle = driver::handle_of(index);
        put(device, with_gpu(handle, |_| Ok(handle)))
    }
    nvmlDeviceGetHandleByUUID: (uuid: *const c_char, device: Out<Handle>) {
        if uuid.is_null() {
            return code(Err(Error::InvalidArgument));
        }
        // SAFETY: the pointer is not null, and NVML's contract is a NUL-terminated string.
        let uuid = unsafe { CStr::from_ptr(uuid) }.to_string_lossy();
        put(device, with_machine(|machine| {
            let found = machine.gpus.iter().find(|gpu| gpu.card.uuid() == uuid).ok_or(Error::NotFound)?;
            let handle = driver::handle_of(found.card.index);
            driver::gpu(machine, handle).map(|_| handle)
        }))
    }

    nvmlDeviceGetUUID: (device: Handle, text: *mut u8, capacity: u32) {
        put_text(text, capacity, with_gpu(device, |gpu| Ok(gpu.card.uuid())))
    }
    nvmlDeviceGetName: (device: Handle, text: *mut u8, capacity: u32) {
        put_text(text, capacity, with_gpu(device, |gpu| Ok(gpu.card.model.product.into())))
    }
    nvmlDeviceGetIndex | nvmlDeviceGetMinorNumber: (device: Handle, number: Out<u32>) {
        put(number, with_gpu(device, |gpu| Ok(gpu.card.index)))
    }
    nvmlDeviceGetPciInfo_v3: (device: Handle, info: Out<PciInfo>) {
        put(info, with_gpu(device, |gpu| Ok(PciInfo::new(gpu.card.pci_bus(), gpu.card.model.pci_device))))
    }
    nvmlDeviceGetCudaComputeCapability: (device: Handle, major: Out<u32>, minor: Out<u32>) {
        let capability = with_gpu(device, |gpu| Ok(gpu.card.model.compute_capability));
        put(major, capability.map(|it| it.0)).max(put(minor, capability.map(|it| it.1)))
    }
    nvmlDeviceGetVirtualizationMode: (device: Handle, mode: Out<u32>) { put(mode, with_gpu(device, |_| Ok(0))) }

    nvmlDeviceGetMemoryInfo: (device: Handle, memory: Out<Memory>) {
        driver::see_clients();
        put(memory, with_gpu(device, driver::memory))
    }
    nvmlDeviceGetMemoryInfo_v2: (device: Handle, memory: Option<&mut MemoryV2>) {
        driver::see_clients();
        code(with_gpu(device, |gpu| {
            let memory = memory.ok_or(Error::InvalidArgument)?;
            if memory.version != MemoryV2::VERSION {
                return Err(Error::ArgumentVersionMismatch);
            }
            let Memory { total, free, .. } = driver::memory(gpu)?;
            [memory.total, memory.reserved, memory.free, memory.used] =
                [total, Model::RESERVED_BYTES, free, gpu.used_bytes()].map(MaybeUninit::new);
            Ok(())
        }))
    }
    nvmlDeviceGetComputeRunningProcesses_v2 | nvmlDeviceGetComputeRunningProcesses_v3:
    (device: Handle, count: Option<&mut u32>, start: *mut Process) {
        put_list(count, start, activity::processes(device, false))
    }
    nvmlDeviceGetComputeRunningProcesses: (device: Handle, count: Option<&mut u32>, start: *mut ProcessV1) {
        let shorten = |Process { pid, used_bytes, .. }| ProcessV1 { pid, used_bytes };
        put_list(count, start, activity::processes(device, false).map(|all| all.into_iter().map(shorten).collect()))
    }
    nvmlDeviceGetGraphicsRunningProcesses_v2 | nvmlDeviceGetGraphicsRunningProcesses_v3:
    (device: Handle, count: Option<&mut u32>, start: *mut Process) {
        put_list(count, start, activity::processes(device, true))
    }
    nvmlDeviceGetProcessUtilization: (device: Handle, start: *mut ProcessSample, count: Option<&mut u32>, since: u64) {
        match count {
            // Asked for a size, the driver gives a capacity and not a count.
            Some(count) if start.is_null() => {
                *count = SAMPLE_CAPACITY;
                code(Err(Error::InsufficientSize))
            }
            count => put_list(count, start, activity::samples(device, since)),
        }
    }

    nvmlDeviceGetUtilizationRates: (device: Handle, rates: Out<[u32; 2]>) {
        put(rates, activity::busy_percent(device).map(|busy| [busy, busy / 3]))
    }
    nvmlDeviceGetEncoderUtilization | nvmlDeviceGetDecoderUtilization: (device: Handle, percent: Out<u32>, period: Out<u32>) {
        put(percent, activity::busy_percent(device).map(|_| 0)).max(put(period, Ok(SAMPLE_PERIOD as u32)))
    }
    nvmlDeviceGetClockInfo: (device: Handle, clock: u32, mhz: Out<u32>) {
        put(mhz, with_gpu(device, |_| [1410, 1410, 1593, 1275].get(clock as usize).copied().ok_or(Error::InvalidArgument)))
    }
    nvmlDeviceGetTemperature: (device: Handle, _sensor: u32, celsius: Out<u32>) { put(celsius, activity::celsius(device)) }
    nvmlDeviceGetPowerUsage: (device: Handle, milliwatts: Out<u32>) { put(milliwatts, activity::milliwatts(device)) }
    nvmlDeviceGetTotalEnergyConsumption: (device: Handle, millijoules: Out<u64>) {
        put(millijoules, activity::millijoules(device))
    }
    nvmlDeviceGetPcieReplayCounter: (device: Handle, count: Out<u32>) { put(count, with_gpu(device, |_| Ok(0))) }
    nvmlDeviceGetRemappedRows: (device: Handle, corrected: Out<u32>, failed: Out<u32>, pending: Out<u32>, failure: Out<u32>) {
        let none = with_gpu(device, |gpu| if gpu.card.model.compute_capability < (8, 0) { Err(Error::NotSupported) } else { Ok(0) });
        [corrected, failed, pending, failure].into_iter().map(|out| put(out, none)).fold(0, u32::max)
    }
    nvmlDeviceGetFieldValues: (device: Handle, count: u32, fields: *mut Field) {
        if fields.is_null() {
            return code(Err(Error::InvalidArgument));
        }
        // SAFETY: the pointer is not null, and NVML's contract is `count` fields with their IDs set.
        let fields = unsafe { std::slice::from_raw_parts_mut(fields, count as usize) };
        code(activity::celsius(device).map(|celsius| fields.iter_mut().for_each(|field| field.answer(celsius))))
    }

    nvmlDeviceGetMigMode: (device: Handle, current: Out<u32>, pending: Out<u32>) {
        let mode = with_gpu(device, |gpu| match gpu.card.model.mig_slices() {
            0 => Err(Error::NotSupported),
            _ => Ok(u32::from(!gpu.card.mig_instances.is_empty())),
        });
        put(current, mode).max(put(pending, mode))
    }
    nvmlDeviceGetMaxMigDeviceCount: (device: Handle, count: Out<u32>) {
        put(count, with_gpu(device, |gpu| Ok(gpu.card.model.mig_slices())))
    }
    nvmlDeviceGetMigDeviceHandleByIndex: (device: Handle, position: u32, instance: Out<Handle>) {
        put(instance, with_gpu(device, |gpu| driver::mig_handle(gpu, position)))
    }
    nvmlDeviceIsMigDeviceHandle: (device: Handle, is_mig: Out<u32>) {
        put(is_mig, with_machine(|_| Ok(driver::is_mig(device).into())))
    }

    nvmlDeviceGetTopologyCommonAncestor: (a: Handle, b: Handle, level: Out<u32>) {
        put(level, topology::common_ancestor(a, b))
    }
    nvmlDeviceGetNvLinkState: (device: Handle, link: u32, active: Out<u32>) {
        put(active, topology::remote(device, link).map(|remote| remote.is_some().into()))
    }
    nvmlDeviceGetNvLinkRemoteDeviceType: (device: Handle, link: u32, kind: Out<u32>) {
        put(kind, topology::remote(device, link).map(|remote| match remote {
            Some(Remote::Gpu(_)) => 0,
            Some(Remote::Switch) => 2,
            None => 0xff,
        }))
    }
    nvmlDeviceGetNvLinkRemotePciInfo | nvmlDeviceGetNvLinkRemotePciInfo_v2:
    (device: Handle, link: u32, info: Out<PciInfo>) {
        put(info, topology::remote(device, link).and_then(|remote| match remote {
            Some(Remote::Gpu(info)) => Ok(info),
            Some(Remote::Switch) => Ok(PciInfo::new(0xf0, 0x22a3)),
            None => Err(Error::NotSupported),
        }))
    }

    nvmlDeviceGetSupportedEventTypes: (device: Handle, kinds: Out<u64>) { put(kinds, with_gpu(device, |_| Ok(XID_EVENT))) }
    nvmlEventSetCreate: (set: Out<Handle>) { put(set, events::create()) }
    nvmlEventSetFree: (set: Handle) { code(events::free(set)) }
    nvmlDeviceRegisterEvents: (device: Handle, kinds: u64, set: Handle) { code(events::register(device, kinds, set)) }
    nvmlEventSetWait | nvmlEventSetWait_v2: (set: Handle, event: Out<Event>, timeout_ms: u32) {
        put(event, events::wait(set, timeout_ms))
    }
}
