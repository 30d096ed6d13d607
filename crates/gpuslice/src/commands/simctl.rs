use std::path::PathBuf;

use anyhow::{Context, Result};
use gpuslice_core::hardware::MIB;
use gpuslice_sim::FOLDER_VARIABLE;
use gpuslice_sim::folder::Folder;
use gpuslice_sim::machine::{Change, Gpu, Process};

use crate::terminal::{say, say_json, table};

#[derive(clap::Args)]
pub struct Args {
    /// The machine's folder; already set under `gpuslice sim`
    #[arg(long, env = FOLDER_VARIABLE, global = true)]
    dir: Option<PathBuf>,
    #[command(subcommand)]
    action: Action,
}

/// GPUs are given by index.
#[derive(clap::Subcommand)]
enum Action {
    /// List the GPUs and their processes
    Show,
    /// Raise an XID
    Xid { gpu: u32, xid: u64 },
    /// Make a GPU fall off the bus
    Lose { gpu: u32 },
    /// Reset a GPU; like a real reset, fails while a process has NVML open
    Reset { gpu: u32 },
    /// Put a process on a GPU, or change it
    Process {
        gpu: u32,
        /// A running process leaves the GPU when it ends; any other PID is made up
        pid: u32,
        memory_mib: u32,
        /// The share of the time in which it has work ready
        #[arg(long, value_name = "PERCENT", default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=100))]
        busy: u8,
        /// List it as a graphics process
        #[arg(long)]
        graphics: bool,
        /// Make the process up, with this as its /proc/PID/cgroup
        #[arg(long, value_name = "TEXT")]
        cgroup: Option<String>,
    },
    /// Print, as JSON, the GPU seconds that each process really got
    Record,
    /// Take a process off every GPU
    Exit { pid: u32 },
    /// Make every driver call block
    Hang,
    /// Let driver calls return again
    Unhang,
    /// Unload and load the driver; fails while a process has NVML open
    ReloadDriver,
    /// Give the machine a new boot ID; fails while a process has NVML open
    Reboot,
}

pub fn run(Args { dir, action }: Args) -> Result<()> {
    let dir =
        dir.context("run this under `gpuslice sim`, or give the machine's folder with --dir")?;
    let mut folder = Folder::open(&dir)
        .with_context(|| format!("no simulated machine is in {}", dir.display()))?;
    let change = match action {
        Action::Show => {
            folder.see_clients()?;
            return Ok(say(&table(
                ["GPU", "UUID", "MODEL", "STATE", "PROCESSES"],
                folder.machine()?.gpus.iter().map(row),
            ))?);
        }
        Action::Xid { gpu, xid } => Change::Xid { gpu, xid },
        Action::Lose { gpu } => Change::Lose { gpu },
        Action::Reset { gpu } => Change::Reset { gpu },
        Action::Process { gpu, pid, memory_mib, busy, graphics, cgroup } => {
            let process =
                Process { memory_bytes: u64::from(memory_mib) * MIB, busy_percent: busy, graphics };
            return Ok(folder.run(gpu, pid, process, cgroup.as_deref())?);
        }
        Action::Record => {
            let now = gpuslice_sim::now();
            let mut seconds: Vec<_> =
                folder.machine()?.gpus.iter().map(|gpu| gpu.timeline.record(now)).collect();
            let mut slices = Vec::new();
            for (gpu, seconds) in (0..).zip(&mut seconds) {
                seconds.extend(folder.engine(gpu)?.record());
                slices.push(folder.engine(gpu)?.timing().slice as f64 / 1e9);
            }
            return Ok(say_json(
                &serde_json::json!({"unix_seconds": now as f64 / 1e6, "gpu_seconds": seconds, "slice_seconds": slices}),
            )?);
        }
        Action::Exit { pid } => Change::Exit { pid },
        Action::Hang => Change::Hang,
        Action::Unhang => Change::Unhang,
        Action::ReloadDriver => Change::ReloadDriver,
        Action::Reboot => Change::Reboot,
    };
    Ok(folder.change(change)?)
}

fn row(Gpu { card, lost, processes, clients, .. }: &Gpu) -> [String; 5] {
    let placed = processes.iter().map(|(pid, it)| (*pid, it.memory_bytes));
    let clients = clients.iter().filter_map(|it| Some((it.pid?, it.memory_bytes)));
    let processes: Vec<_> =
        placed.chain(clients).map(|(pid, bytes)| format!("{pid} ({} MiB)", bytes / MIB)).collect();
    let state = if *lost { "lost" } else { "ok" };
    [
        card.index.to_string(),
        card.uuid(),
        card.model.product.into(),
        state.into(),
        processes.join(", "),
    ]
}
