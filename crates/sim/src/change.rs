//! What can happen to a machine, and its line in the journal.

use std::fmt;
use std::str::FromStr;

use crate::machine::Process;
use crate::mig::ComputeMode;

/// `device` is a MIG device's index on its GPU, and `instance` a GPU instance's ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Xid {
        gpu: u32,
        xid: u64,
    },
    /// It names IDs, which may be read after the device has gone.
    MigXid {
        gpu: u32,
        xid: u64,
        instance: u32,
        compute_instance: u32,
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
    MigProcess {
        gpu: u32,
        device: u32,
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
    ComputeMode {
        gpu: u32,
        device: Option<u32>,
        mode: ComputeMode,
    },
    /// Unless it is `active`, the mode is only pending.
    MigMode {
        gpu: u32,
        enabled: bool,
        active: bool,
    },
    CreateInstance {
        gpu: u32,
        profile: u32,
        start: u32,
    },
    DestroyInstance {
        gpu: u32,
        instance: u32,
    },
    CreateDevice {
        gpu: u32,
        instance: u32,
        slices: u32,
        start: u32,
    },
    DestroyDevice {
        gpu: u32,
        device: u32,
    },
    NeedReset {
        gpu: u32,
    },
    /// After so many calls that create or destroy an instance, the next kills its caller.
    FailAfter {
        calls: Option<u32>,
    },
}

impl Change {
    pub fn gpu(self) -> Option<u32> {
        match self {
            Self::Xid { gpu, .. }
            | Self::MigXid { gpu, .. }
            | Self::Lose { gpu }
            | Self::Reset { gpu }
            | Self::Process { gpu, .. }
            | Self::MigProcess { gpu, .. }
            | Self::ComputeMode { gpu, .. }
            | Self::MigMode { gpu, .. }
            | Self::CreateInstance { gpu, .. }
            | Self::DestroyInstance { gpu, .. }
            | Self::CreateDevice { gpu, .. }
            | Self::DestroyDevice { gpu, .. }
            | Self::NeedReset { gpu } => Some(gpu),
            Self::Exit { .. }
            | Self::Hang
            | Self::Unhang
            | Self::ReloadDriver
            | Self::Reboot
            | Self::FailAfter { .. } => None,
        }
    }

    /// The MIG device, the PID and the process, if it puts one on a GPU.
    pub(crate) fn process(self) -> Option<(Option<u32>, u32, Process)> {
        match self {
            Self::Process { pid, process, .. } => Some((None, pid, process)),
            Self::MigProcess { device, pid, process, .. } => Some((Some(device), pid, process)),
            _ => None,
        }
    }
}

const NONE: &str = "-";

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let optional = |number: Option<u32>| number.map_or(NONE.into(), |it| it.to_string());
        let words =
            |it: Process| format!("{} {} {}", it.memory_bytes, it.busy_percent, it.graphics);
        match *self {
            Self::Xid { gpu, xid } => write!(f, "xid {gpu} {xid}"),
            Self::MigXid { gpu, xid, instance, compute_instance } => {
                write!(f, "xid {gpu} {xid} {instance} {compute_instance}")
            }
            Self::Lose { gpu } => write!(f, "lose {gpu}"),
            Self::Reset { gpu } => write!(f, "reset {gpu}"),
            Self::Process { gpu, pid, process } => {
                write!(f, "process {gpu} {NONE} {pid} {}", words(process))
            }
            Self::MigProcess { gpu, device, pid, process } => {
                write!(f, "process {gpu} {device} {pid} {}", words(process))
            }
            Self::Exit { pid } => write!(f, "exit {pid}"),
            Self::Hang => f.write_str("hang"),
            Self::Unhang => f.write_str("unhang"),
            Self::ReloadDriver => f.write_str("reload-driver"),
            Self::Reboot => f.write_str("reboot"),
            Self::ComputeMode { gpu, device, mode } => {
                write!(f, "compute-mode {gpu} {} {}", optional(device), mode.name())
            }
            Self::MigMode { gpu, enabled, active } => write!(f, "mig {gpu} {enabled} {active}"),
            Self::CreateInstance { gpu, profile, start } => {
                write!(f, "create-instance {gpu} {profile} {start}")
            }
            Self::DestroyInstance { gpu, instance } => {
                write!(f, "destroy-instance {gpu} {instance}")
            }
            Self::CreateDevice { gpu, instance, slices, start } => {
                write!(f, "create-device {gpu} {instance} {slices} {start}")
            }
            Self::DestroyDevice { gpu, device } => write!(f, "destroy-device {gpu} {device}"),
            Self::NeedReset { gpu } => write!(f, "need-reset {gpu}"),
            Self::FailAfter { calls } => write!(f, "fail-after {}", optional(calls)),
        }
    }
}

impl FromStr for Change {
    type Err = Box<dyn std::error::Error + Send + Sync>;

    fn from_str(line: &str) -> Result<Self, Self::Err> {
        let optional = |word: &str| (word != NONE).then(|| word.parse()).transpose();
        let unknown = || format!("the journal holds an unknown change, {line:?}");
        Ok(match line.split(' ').collect::<Vec<_>>()[..] {
            ["xid", gpu, xid] => Self::Xid { gpu: gpu.parse()?, xid: xid.parse()? },
            ["xid", gpu, xid, instance, compute_instance] => Self::MigXid {
                gpu: gpu.parse()?,
                xid: xid.parse()?,
                instance: instance.parse()?,
                compute_instance: compute_instance.parse()?,
            },
            ["lose", gpu] => Self::Lose { gpu: gpu.parse()? },
            ["reset", gpu] => Self::Reset { gpu: gpu.parse()? },
            ["process", gpu, device, pid, bytes, busy, graphics] => {
                let (gpu, pid) = (gpu.parse()?, pid.parse()?);
                let process = Process {
                    memory_bytes: bytes.parse()?,
                    busy_percent: busy.parse()?,
                    graphics: graphics.parse()?,
                };
                match optional(device)? {
                    None => Self::Process { gpu, pid, process },
                    Some(device) => Self::MigProcess { gpu, device, pid, process },
                }
            }
            ["exit", pid] => Self::Exit { pid: pid.parse()? },
            ["hang"] => Self::Hang,
            ["unhang"] => Self::Unhang,
            ["reload-driver"] => Self::ReloadDriver,
            ["reboot"] => Self::Reboot,
            ["compute-mode", gpu, device, mode] => Self::ComputeMode {
                gpu: gpu.parse()?,
                device: optional(device)?,
                mode: ComputeMode::ALL
                    .into_iter()
                    .find(|it| it.name() == mode)
                    .ok_or_else(unknown)?,
            },
            ["mig", gpu, enabled, active] => Self::MigMode {
                gpu: gpu.parse()?,
                enabled: enabled.parse()?,
                active: active.parse()?,
            },
            ["create-instance", gpu, profile, start] => Self::CreateInstance {
                gpu: gpu.parse()?,
                profile: profile.parse()?,
                start: start.parse()?,
            },
            ["destroy-instance", gpu, instance] => {
                Self::DestroyInstance { gpu: gpu.parse()?, instance: instance.parse()? }
            }
            ["create-device", gpu, instance, slices, start] => Self::CreateDevice {
                gpu: gpu.parse()?,
                instance: instance.parse()?,
                slices: slices.parse()?,
                start: start.parse()?,
            },
            ["destroy-device", gpu, device] => {
                Self::DestroyDevice { gpu: gpu.parse()?, device: device.parse()? }
            }
            ["need-reset", gpu] => Self::NeedReset { gpu: gpu.parse()? },
            ["fail-after", calls] => Self::FailAfter { calls: optional(calls)? },
            _ => return Err(unknown().into()),
        })
    }
}
