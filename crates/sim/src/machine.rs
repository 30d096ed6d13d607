//! The machine's state: its hardware, with every change so far applied in order.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use crate::clients::Client;
use crate::spec::{Card, Spec};
use crate::timeline::Timeline;

/// A process's use of one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Process {
    pub memory_bytes: u64,
    /// The share of the time in which it has work ready.
    pub busy_percent: u8,
    /// Listed as a graphics process, and not as a compute one.
    pub graphics: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Xid {
        gpu: u32,
        xid: u64,
    },
    /// The GPU falls off the bus.
    Lose {
        gpu: u32,
    },
    Reset {
        gpu: u32,
    },
    Process {
        gpu: u32,
        pid: u32,
        process: Process,
    },
    Exit {
        pid: u32,
    },
    /// Driver calls block until `Unhang`.
    Hang,
    Unhang,
    ReloadDriver,
    Reboot,
}

impl Change {
    pub fn gpu(self) -> Option<u32> {
        match self {
            Self::Xid { gpu, .. }
            | Self::Lose { gpu }
            | Self::Reset { gpu }
            | Self::Process { gpu, .. } => Some(gpu),
            _ => None,
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Xid { gpu, xid } => write!(f, "xid {gpu} {xid}"),
            Self::Lose { gpu } => write!(f, "lose {gpu}"),
            Self::Reset { gpu } => write!(f, "reset {gpu}"),
            Self::Process {
                gpu,
                pid,
                process: Process { memory_bytes, busy_percent, graphics },
            } => {
                write!(f, "process {gpu} {pid} {memory_bytes} {busy_percent} {graphics}")
            }
            Self::Exit { pid } => write!(f, "exit {pid}"),
            Self::Hang => f.write_str("hang"),
            Self::Unhang => f.write_str("unhang"),
            Self::ReloadDriver => f.write_str("reload-driver"),
            Self::Reboot => f.write_str("reboot"),
        }
    }
}

impl FromStr for Change {
    type Err = Box<dyn std::error::Error + Send + Sync>;

    fn from_str(line: &str) -> Result<Self, Self::Err> {
        Ok(match line.split(' ').collect::<Vec<_>>()[..] {
            ["xid", gpu, xid] => Self::Xid { gpu: gpu.parse()?, xid: xid.parse()? },
            ["lose", gpu] => Self::Lose { gpu: gpu.parse()? },
            ["reset", gpu] => Self::Reset { gpu: gpu.parse()? },
            ["process", gpu, pid, bytes, busy, graphics] => {
                let process = Process {
                    memory_bytes: bytes.parse()?,
                    busy_percent: busy.parse()?,
                    graphics: graphics.parse()?,
                };
                Self::Process { gpu: gpu.parse()?, pid: pid.parse()?, process }
            }
            ["exit", pid] => Self::Exit { pid: pid.parse()? },
            ["hang"] => Self::Hang,
            ["unhang"] => Self::Unhang,
            ["reload-driver"] => Self::ReloadDriver,
            ["reboot"] => Self::Reboot,
            _ => return Err(format!("the journal holds an unknown change, {line:?}").into()),
        })
    }
}

#[derive(Clone, Debug)]
pub struct Gpu {
    pub card: Card,
    pub lost: bool,
    /// By host PID.
    pub processes: BTreeMap<u32, Process>,
    /// The processes that use it through CUDA, as last seen.
    pub clients: Vec<Client>,
    pub timeline: Timeline,
}

impl Gpu {
    pub fn used_bytes(&self) -> u64 {
        let of_clients = self.clients.iter().map(|client| client.memory_bytes);
        self.processes
            .values()
            .map(|it| it.memory_bytes)
            .chain(of_clients)
            .fold(0, u64::saturating_add)
    }

    fn reset(&mut self, at: u64) {
        self.lost = false;
        std::mem::take(&mut self.processes)
            .into_keys()
            .for_each(|pid| self.timeline.set(pid, 0, at));
    }
}

#[derive(Clone, Debug)]
pub struct Machine {
    pub gpus: Vec<Gpu>,
    pub hung: bool,
    /// Event sets read on from where they last stopped.
    pub history: Vec<Change>,
}

impl Machine {
    pub fn new(spec: &Spec) -> Self {
        let gpus = spec.cards.iter().map(|card| Gpu {
            card: card.clone(),
            lost: false,
            processes: BTreeMap::new(),
            clients: Vec::new(),
            timeline: Timeline::default(),
        });
        Self { gpus: gpus.collect(), hung: false, history: Vec::new() }
    }

    pub fn apply(&mut self, change: Change, at: u64) {
        self.history.push(change);
        match (change, change.gpu().and_then(|index| self.gpus.get_mut(index as usize))) {
            (Change::Lose { .. }, Some(gpu)) => gpu.lost = true,
            (Change::Reset { .. }, Some(gpu)) => gpu.reset(at),
            (Change::Process { pid, process, .. }, Some(gpu)) => {
                gpu.processes.insert(pid, process);
                gpu.timeline.set(pid, process.busy_percent, at);
            }
            (Change::Exit { pid }, _) => {
                for gpu in &mut self.gpus {
                    gpu.processes.remove(&pid);
                    gpu.timeline.set(pid, 0, at);
                }
            }
            (Change::Hang | Change::Unhang, _) => self.hung = change == Change::Hang,
            (Change::ReloadDriver | Change::Reboot, _) => {
                self.hung = false;
                self.gpus.iter_mut().for_each(|gpu| gpu.reset(at));
            }
            _ => {}
        }
    }
}
