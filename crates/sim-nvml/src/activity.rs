//! What a GPU is doing. Heat and power are made up from how busy it is.

use gpuslice_sim::machine::Gpu;
use gpuslice_sim::now;
use gpuslice_sim::timeline::SAMPLE_PERIOD;

use crate::abi::{Answer, Error, Handle, NO_INSTANCE, NOT_AVAILABLE, Process, ProcessSample};
use crate::driver::{self, with_gpu};

const IDLE_WATTS: u32 = 30;

pub fn processes(device: Handle, graphics: bool) -> Answer<Vec<Process>> {
    driver::reap();
    if !graphics {
        driver::see_clients();
    }
    with_gpu(device, |gpu| {
        let describe = |(pid, bytes)| Process {
            pid,
            used_bytes: gpu.card.model.memory_bytes().map_or(NOT_AVAILABLE, |_| bytes),
            gpu_instance: NO_INSTANCE,
            compute_instance: NO_INSTANCE,
        };
        let placed = gpu.processes.iter().filter(|(_, process)| process.graphics == graphics);
        let clients = gpu.clients.iter().filter(|_| !graphics);
        let clients = clients.filter_map(|client| Some((client.pid?, client.memory_bytes)));
        Ok(placed.map(|(pid, it)| (*pid, it.memory_bytes)).chain(clients).map(describe).collect())
    })
}

/// The driver takes no samples of a GPU in MIG mode.
fn with_sampled<T>(device: Handle, call: impl FnOnce(&Gpu) -> T) -> Answer<T> {
    with_gpu(device, |gpu| {
        gpu.card.mig_instances.is_empty().then(|| call(gpu)).ok_or(Error::NotSupported)
    })
}

pub fn samples(device: Handle, since: u64) -> Answer<Vec<ProcessSample>> {
    let (mut averages, index) =
        with_sampled(device, |gpu| (gpu.timeline.averages(since, now()), gpu.card.index))?;
    averages.extend(driver::client_averages(index, since));
    let samples = averages.iter().map(|average| ProcessSample {
        pid: average.pid,
        timestamp: average.at,
        sm: average.percent,
        memory: average.percent / 3,
        encoder: 0,
        decoder: 0,
    });
    if averages.is_empty() { Err(Error::NotFound) } else { Ok(samples.collect()) }
}

pub fn busy_percent(device: Handle) -> Answer<u32> {
    let (placed, index) =
        with_sampled(device, |gpu| (gpu.timeline.busy_percent(now()), gpu.card.index))?;
    let of_clients = driver::client_averages(index, now() - SAMPLE_PERIOD);
    Ok(of_clients.iter().fold(placed, |sum, average| sum + average.percent).min(100))
}

pub fn celsius(device: Handle) -> Answer<u32> {
    with_gpu(device, |gpu| Ok(32 + gpu.timeline.busy_percent(now()) / 3))
}

pub fn milliwatts(device: Handle) -> Answer<u32> {
    with_gpu(device, |gpu| Ok(1000 * IDLE_WATTS + 400 * gpu.timeline.busy_percent(now())))
}

/// As if the GPU had idled since midnight on 1 January 1970.
pub fn millijoules(device: Handle) -> Answer<u64> {
    with_gpu(device, |_| Ok(u64::from(IDLE_WATTS) * (now() / 1000)))
}
