//! The config, typed and with its defaults filled in.

use std::fmt;

pub const RESOURCE_PREFIX: &str = "nvidia.com/";
pub const DEFAULT_RESOURCE: &str = "nvidia.com/gpu";
pub const SHARED_SUFFIX: &str = ".shared";
pub const LONGEST_RESOURCE_NAME: usize = 63;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    pub driver: Driver,
    pub mig_strategy: MigStrategy,
    pub mig_strategy_line: Option<usize>,
    pub gpu_patterns: Vec<Pattern>,
    pub time_slicing: TimeSlicing,
    pub placement: Placement,
    /// Each container's share of memory is its budget, whether or not that is enforced.
    pub reports_memory_budgets: bool,
    pub limits: Limits,
    pub time: Time,
    pub handover: Handover,
    pub labelling: Labelling,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Driver {
    pub fail_on_init_error: bool,
    /// Where the host's driver root is mounted for the agent.
    pub container_root: String,
}

impl Default for Driver {
    fn default() -> Self {
        Self { fail_on_init_error: true, container_root: "/driver-root".into() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MigStrategy {
    #[default]
    None,
    Single,
    Mixed,
}

impl MigStrategy {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Single => "single",
            Self::Mixed => "mixed",
        }
    }
}

/// Gives GPUs a resource name by their product name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub pattern: String,
    pub name: String,
    pub line: Option<usize>,
}

/// With no rules, nothing is shared.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TimeSlicing {
    pub rename_by_default: bool,
    pub fail_requests_greater_than_one: bool,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub name: String,
    pub rename: Option<String>,
    pub devices: Devices,
    pub replicas: u32,
    pub line: Option<usize>,
    pub replicas_line: Option<usize>,
}

impl Rule {
    /// The name under which this rule's devices are offered.
    pub fn offered_as(&self, rename_by_default: bool) -> String {
        match &self.rename {
            Some(rename) => rename.clone(),
            None if rename_by_default && self.replicas > 1 => {
                format!("{}{SHARED_SUFFIX}", self.name)
            }
            None => self.name.clone(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Devices {
    All,
    First(u32),
    Listed(Vec<DeviceRef>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceRef {
    Index(u32),
    Uuid(String),
    Mig(String),
}

impl fmt::Display for DeviceRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => index.fmt(f),
            Self::Uuid(id) | Self::Mig(id) => id.fmt(f),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    pub are_enforced: bool,
    pub line: Option<usize>,
    /// Evict a pod that stays over its budget, or runs without the shim.
    pub evicts: bool,
    /// For GPUs that cannot be asked.
    pub device_memory_bytes: Option<u64>,
    pub opt_out_namespaces: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Time {
    pub mode: TimeMode,
    pub latency_namespaces: Vec<String>,
    /// From 0 to 3, as `nvidia-smi compute-policy` takes it. None leaves the driver's alone.
    pub slice: Option<u8>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TimeMode {
    #[default]
    Driver,
    Measured,
    Fair,
}

impl Config {
    /// Whether tenants of shared GPUs get the shim.
    pub fn needs_shim(&self) -> bool {
        self.limits.are_enforced || self.time.mode != TimeMode::Driver
    }

    /// Whether they have anything to keep to, or to be timed by.
    pub fn watches_tenants(&self) -> bool {
        self.reports_memory_budgets || self.needs_shim()
    }
}

/// Which slots to prefer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// Fill the fullest GPU first, rather than the emptiest.
    pub packed: bool,
    /// Keep one container's slots on one GPU, rather than on as many as possible.
    pub same_gpu: bool,
}

/// How the container runtime is told about a container's GPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Handover {
    /// As mounts, rather than in `NVIDIA_VISIBLE_DEVICES`.
    pub volume_mounts: bool,
    pub by_index: bool,
    pub pass_device_specs: bool,
    /// The host folder that holds `dev`, without a trailing slash.
    pub dev_root: String,
    /// Variables to set to `enabled`.
    pub features: Vec<&'static str>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Labelling {
    pub no_timestamp: bool,
    pub machine_type_file: Option<String>,
}
