//! The machine on disk: an append-only journal, and the files a kernel would show.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use crate::clients::{self, Clients};
use crate::machine::{Change, Machine, Process};
use crate::models::Model;
use crate::proc_entry::ProcEntry;
use crate::shared_engine::{self, SharedEngine};
use crate::spec::{Spec, format_uuid};

const JOURNAL: &str = "journal";
/// Followed by the SPEC, on the journal's first line.
const HEADER: &str = "gpuslice-sim 2 ";
/// Every process that has the driver open holds a shared lock on this.
const CLIENTS: &str = "clients";

pub struct Folder {
    path: PathBuf,
    spec: Spec,
    machine: Machine,
    journal: BufReader<File>,
    partial_line: String,
    /// Whether each PID is a real process, so that made-up ones cost nothing to keep.
    real: HashMap<u32, bool>,
    engines: HashMap<u32, SharedEngine>,
}

impl Folder {
    /// Opens the machine in `path`, building it first if there is none.
    pub fn create(path: &Path, spec: &Spec) -> io::Result<Self> {
        fs::create_dir_all(path)?;
        let building = File::open(path)?;
        building.lock()?;
        if !path.join(JOURNAL).exists() {
            if fs::read_dir(path)?.next().is_some() {
                return Err(io::Error::other("it holds other files; give a new or empty folder"));
            }
            write_hardware(path, spec)?;
            write(&path.join(JOURNAL), format!("{HEADER}{spec}\n"))?;
        }
        clients::create(path)?;
        spec.cards.iter().try_for_each(|card| shared_engine::create(path, card.index))?;
        let folder = Self::open(path)?;
        if folder.spec.cards != spec.cards {
            return Err(io::Error::other(format!(
                "it holds a machine with {}; give another folder",
                folder.spec
            )));
        }
        Ok(folder)
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let mut journal = BufReader::new(File::open(path.join(JOURNAL))?);
        let mut header = String::new();
        journal.read_line(&mut header)?;
        let spec = header
            .strip_prefix(HEADER)
            .ok_or_else(|| io::Error::other("its journal is of an unknown format"))?;
        let spec: Spec = spec.parse().map_err(io::Error::other)?;
        Ok(Self {
            path: path.into(),
            machine: Machine::new(&spec),
            spec,
            journal,
            partial_line: String::new(),
            real: HashMap::new(),
            engines: HashMap::new(),
        })
    }

    /// The machine as it is now.
    pub fn machine(&mut self) -> io::Result<&Machine> {
        while self.journal.read_line(&mut self.partial_line)? > 0
            && self.partial_line.ends_with('\n')
        {
            let line = std::mem::take(&mut self.partial_line);
            self.real.clear();
            let (at, change) = line.trim_end().split_once(' ').unwrap_or_default();
            self.machine.apply(
                change.parse().map_err(io::Error::other)?,
                at.parse().map_err(io::Error::other)?,
            );
        }
        Ok(&self.machine)
    }

    /// What runs the work of a GPU's CUDA clients.
    pub fn engine(&mut self, gpu: u32) -> io::Result<&SharedEngine> {
        Ok(match self.engines.entry(gpu) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(place) => place.insert(SharedEngine::open(&self.path, gpu)?),
        })
    }

    /// Brings the machine's CUDA clients up to date.
    pub fn see_clients(&mut self) -> io::Result<()> {
        let seen = Clients::of(&self.path)?.list(self.machine.gpus.len())?;
        for (gpu, clients) in self.machine.gpus.iter_mut().zip(seen) {
            let new =
                clients.iter().filter(|it| gpu.clients.iter().all(|known| known.pid != it.pid));
            new.filter_map(|it| it.pid).for_each(|pid| ProcEntry::of(&self.path, pid).link());
            gpu.clients = clients;
        }
        Ok(())
    }

    /// Keeps the GPUs from being reset for as long as the result lives.
    pub fn hold_driver(&self) -> io::Result<File> {
        let clients = File::open(self.path.join(CLIENTS))?;
        clients.lock_shared()?;
        Ok(clients)
    }

    /// Puts a process on a GPU, or changes it. With `cgroup`, or if no such PID is running, the
    /// process is made up; otherwise it is the real one, and leaves the GPU when it ends.
    pub fn run(
        &mut self,
        gpu: u32,
        pid: u32,
        process: Process,
        cgroup: Option<&str>,
    ) -> io::Result<()> {
        let change = Change::Process { gpu, pid, process };
        check(self.machine()?, change).map_err(io::Error::other)?;
        if !self.machine.gpus.iter().any(|gpu| gpu.processes.contains_key(&pid)) {
            ProcEntry::of(&self.path, pid).create(cgroup)?;
        }
        self.change(change)
    }

    /// Takes the real processes that have ended off the GPUs, as the driver does when they exit.
    pub fn reap(&mut self) -> io::Result<()> {
        self.machine()?;
        let pids = self.machine.gpus.iter().flat_map(|gpu| gpu.processes.keys().copied());
        let mut is_real =
            |pid| *self.real.entry(pid).or_insert_with(|| ProcEntry::of(&self.path, pid).is_real());
        let ended: Vec<u32> = pids
            .filter(|pid| is_real(*pid) && ProcEntry::of(&self.path, *pid).has_ended())
            .collect();
        ended.into_iter().try_for_each(|pid| self.change(Change::Exit { pid }))
    }

    pub fn change(&mut self, change: Change) -> io::Result<()> {
        _ = self.see_clients();
        check(self.machine()?, change).map_err(io::Error::other)?;
        let clients = File::open(self.path.join(CLIENTS))?;
        if matches!(change, Change::Reset { .. } | Change::ReloadDriver | Change::Reboot) {
            clients.try_lock().map_err(|_| {
                io::Error::other("the GPUs are in use: a process has NVML or CUDA open")
            })?;
        }
        if matches!(change, Change::ReloadDriver | Change::Reboot) {
            (0..self.spec.cards.len() as u32)
                .for_each(|gpu| _ = self.engine(gpu).map(|it| it.set_slice_setting(0)));
        }
        match change {
            Change::ReloadDriver => load_driver(&self.path)?,
            Change::Reboot => boot(&self.path)?,
            Change::Exit { pid } => ProcEntry::of(&self.path, pid).remove(),
            _ => {}
        }
        OpenOptions::new()
            .append(true)
            .open(self.path.join(JOURNAL))?
            .write_all(format!("{} {change}\n", crate::now()).as_bytes())
    }
}

fn check(machine: &Machine, change: Change) -> Result<(), String> {
    let Some(index) = change.gpu() else { return Ok(()) };
    let count = machine.gpus.len();
    let gpu = machine
        .gpus
        .get(index as usize)
        .ok_or(format!("there is no GPU {index}; the machine has {count}"))?;
    if let (Change::Process { pid, process, .. }, Some(total)) =
        (change, gpu.card.model.memory_bytes())
    {
        let others = gpu.used_bytes() - gpu.processes.get(&pid).map_or(0, |it| it.memory_bytes);
        let free = (total - Model::RESERVED_BYTES).saturating_sub(others);
        if process.memory_bytes > free {
            return Err(format!("GPU {index} has only {} MiB free", free >> 20));
        }
    }
    Ok(())
}

fn write(path: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, content)
}

fn write_hardware(root: &Path, spec: &Spec) -> io::Result<()> {
    for card in &spec.cards {
        let device = root.join(format!("sys/bus/pci/devices/0000:{:02x}:00.0", card.pci_bus()));
        write(&device.join("vendor"), "0x10de\n")?;
        write(&device.join("class"), "0x030200\n")?;
        write(&device.join("numa_node"), format!("{}\n", card.numa_node))?;
        write(&root.join(format!("dev/nvidia{}", card.index)), "")?;
    }
    for empty in ["dev/nvidiactl", "dev/nvidia-uvm", "dev/nvidia-uvm-tools", CLIENTS] {
        write(&root.join(empty), "")?;
    }
    write(&root.join("sys/class/dmi/id/product_name"), "gpuslice simulator\n")?;
    boot(root)
}

fn boot(root: &Path) -> io::Result<()> {
    write(&root.join("proc/sys/kernel/random/boot_id"), random_uuid() + "\n")?;
    load_driver(root)
}

/// As in sysfs, each load gives the module's folder an inode that it has not had before.
fn load_driver(root: &Path) -> io::Result<()> {
    let module = root.join("sys/module/nvidia");
    if module.exists() {
        fs::rename(&module, module.with_file_name(format!(".unloaded-{}", random_uuid())))?;
    }
    write(&module.join("version"), format!("{}\n", crate::DRIVER_VERSION))
}

fn random_uuid() -> String {
    let random = || u128::from(RandomState::new().hash_one(0));
    format_uuid(random() << 64 | random())
}
