use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use gpuslice_agent::{Listen, Options};
use gpuslice_core::health::Checks;
use gpuslice_kubelet_api::{PLUGIN_FOLDER, REGISTRATION_SOCKET};

use super::StateDir;
use crate::config_flags::ConfigFlags;

pub const MACHINE_ROOT_VARIABLE: &str = "GPUSLICE_MACHINE_ROOT";
const SHIM: &[u8] = include_bytes!(env!("SHIM"));
const KUBELET_DIR: &str = "/var/lib/kubelet";

#[derive(clap::Args)]
pub struct Args {
    /// A config, a whole ConfigMap, or a folder of profiles; followed as it changes
    #[arg(long, env = "CONFIG_FILE", value_name = "PATH")]
    config_file: Option<OsString>,
    /// The kubelet's folder [default: /var/lib/kubelet]
    #[arg(long, value_name = "DIR")]
    kubelet_dir: Option<PathBuf>,
    /// Where to register, if not in the kubelet's folder; empty skips registration
    #[arg(long, env = "KUBELET_SOCKET", value_name = "PATH")]
    kubelet_socket: Option<OsString>,
    #[command(flatten)]
    state: StateDir,
    /// The state folder's path on the host, if the agent is in a container [default: the same]
    #[arg(long, value_name = "DIR")]
    host_state_dir: Option<PathBuf>,
    /// Where to serve /metrics, /healthz, /readyz and /v1/status: PORT or IP:PORT
    #[arg(long, default_value = "9400", value_name = "ADDRESS")]
    listen: Listen,
    /// The Node to label and post Events about
    #[arg(long, env = "NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,
    /// The node label that names the profile
    #[arg(
        long,
        env = "NODE_LABEL",
        default_value = "nvidia.com/device-plugin.config",
        value_name = "KEY"
    )]
    node_label: String,
    /// On a node with no driver and no NVIDIA GPU, stay ready and do nothing
    #[arg(long)]
    idle_without_gpus: bool,
    /// Post an Event on a pod whose container has run no GPU work for this long; 0 for never
    #[arg(long, default_value = "1h", value_name = "DURATION", value_parser = humantime::parse_duration)]
    idle_after: Duration,
    /// Leave out the DCGM_FI_DEV_* metrics, beside a real dcgm-exporter
    #[arg(long)]
    no_dcgm_metrics: bool,
    /// The folder that holds the machine's sys, proc and dev
    #[arg(long, env = MACHINE_ROOT_VARIABLE, default_value = "/", value_name = "DIR")]
    machine_root: PathBuf,
    /// error, warn, info or debug
    #[arg(long, default_value = "info", value_name = "LEVEL")]
    log_level: tracing::Level,
    /// The kubelet API to serve; dra is not supported yet
    #[arg(long, default_value = "device-plugin", value_parser = ["device-plugin", "dra"])]
    api: String,
    /// Serve `gpuslice run` on this machine, with no Kubernetes
    #[arg(long)]
    standalone: bool,
    #[command(flatten)]
    config: ConfigFlags,
}

pub fn run(args: Args) -> Result<()> {
    ensure!(args.api == "device-plugin", "`--api dra` is not supported yet");
    let (overrides, selection) = args.config.resolve()?;
    let logs = tracing_subscriber::fmt().json().flatten_event(true).with_target(false);
    logs.with_max_level(args.log_level)
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .init();

    let variable = |name| std::env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
    let (checks, warnings) =
        Checks::parse(&variable("DP_DISABLE_HEALTHCHECKS"), &variable("DP_ENABLE_HEALTHCHECKS"));
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));

    // The kubelet looks for a plugin's socket beside its own, so a socket given alone places both.
    let socket_folder = args.kubelet_socket.as_deref().map(Path::new).and_then(Path::parent);
    let kubelet_dir = args
        .kubelet_dir
        .or_else(|| Some(socket_folder?.parent()?.into()))
        .unwrap_or(KUBELET_DIR.into());
    let plugin_folder = socket_folder.map_or_else(|| kubelet_dir.join(PLUGIN_FOLDER), Into::into);
    let socket =
        args.kubelet_socket.unwrap_or_else(|| plugin_folder.join(REGISTRATION_SOCKET).into());
    let host_state_dir =
        std::path::absolute(args.host_state_dir.as_ref().unwrap_or(&args.state.state_dir))?;
    gpuslice_agent::run(Options {
        config_file: args.config_file.filter(|path| !path.is_empty()).map(Into::into),
        overrides,
        selection,
        checks,
        kubelet_dir,
        plugin_folder,
        registration_socket: (!socket.is_empty()).then(|| socket.into()),
        state_dir: args.state.state_dir,
        host_state_dir: host_state_dir.to_string_lossy().into(),
        shim: SHIM,
        standalone: args.standalone,
        listen: args.listen,
        machine_root: args.machine_root,
        idle_without_gpus: args.idle_without_gpus,
        node_name: args.node_name.filter(|name| !name.is_empty()),
        profile_label: args.node_label,
        idle_after: Some(args.idle_after).filter(|limit| !limit.is_zero()),
        dcgm_metrics: !args.no_dcgm_metrics,
    })
}
