//! Starts the adapters, runs the event loop, and cleans up after it.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpuslice_config::{Api, Raw};
use gpuslice_core::node::Node;
use gpuslice_core::tenancy::register::Register;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tracing::{info, warn};

use crate::cdi::{CdiWriter, Generator};
use crate::cluster::Cluster;
use crate::dra::{self, DraDriver};
use crate::driver_state::DriverState;
use crate::event_loop::claims::Claims;
use crate::event_loop::hardware::Hands;
use crate::event_loop::tenancy::{Tenancy, roots_of};
use crate::event_loop::{Agent, Awaited};
use crate::inbox::{Inbox, Input};
use crate::keeper::Keeper;
use crate::machine::Machine;
use crate::mps::{self, MpsLink};
use crate::nvml::{Command, Driver};
use crate::plugin::Plugins;
use crate::tenants::{Folders, Warden};
use crate::time_slices::TimeSlices;
use crate::{Options, config_watch, control, http, kubelet_records, programs, runs, succession};

/// Only a node's first agent waits; later ones remember the label.
const PROFILE_LABEL_PATIENCE: Duration = Duration::from_secs(3);

pub async fn run(options: Options) -> Result<()> {
    // Read before signals are caught, so that one can end a read that never returns.
    let config = options.config_file.clone().map(|path| (Raw::read(&path), path));
    let layouts = options.layouts_file.clone().map(|path| (Raw::read(&path), path));
    let (inbox, mut inputs) = Inbox::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::quit()] {
        let (mut signals, inbox) = (signal(kind)?, inbox.clone());
        tokio::spawn(async move { signals.recv().await.inspect(|()| inbox.send(Input::Stop)) });
    }
    let mut hangups = signal(SignalKind::hangup())?;
    info!(version = env!("CARGO_PKG_VERSION"), "starting");

    let serve_http = || http::serve(&options.listen, options.dcgm_metrics, inbox.clone());
    if options.takes_over {
        serve_http().await?;
        if !succession::stand_by(&options, config.as_ref().map(|(raw, _)| raw), &mut inputs).await?
        {
            return Ok(());
        }
    }
    let clock = Instant::now();
    let (keeper, mut remembered) = Keeper::start(&options.state_dir, &inbox)?;
    if !options.takes_over {
        serve_http().await?;
    }
    let folders = Folders::new(&options.state_dir, options.shim, options.standalone);
    // Pods' folders and commands' are each left alone by the other kind of agent.
    let records =
        folders.load().into_iter().filter(|(_, it)| it.run.is_some() == options.standalone);
    let register = Register::new(records);
    let api = options.overrides.api;
    let serves_claims = api == Api::Dra || register.claims().next().is_some();
    let in_cluster_as = options.node_name.as_deref().filter(|_| !options.standalone);
    let cluster = Cluster::start(
        in_cluster_as,
        &options.profile_label,
        serves_claims.then_some(api),
        inbox.clone(),
    );
    ensure!(
        api != Api::Dra || cluster.is_some(),
        "`--api dra` needs a cluster: set NODE_NAME, and KUBECONFIG unless this is a pod, and leave out --standalone"
    );
    let dra = serves_claims.then(|| {
        let folders = dra::Folders {
            kubelet: options.kubelet_dir.clone(),
            kubelet_on_host: options.host_kubelet_dir,
            device_plugins: options.plugin_folder.clone(),
        };
        let reader = cluster.as_ref().map(|cluster| cluster.claims.clone());
        DraDriver::start(
            folders,
            dra::Service { reader, cdi_folder: options.cdi_dir.clone(), inbox: inbox.clone() },
        )
    });
    // With no cluster, nothing could ever change a remembered label.
    remembered.profile_label.take_if(|_| cluster.is_none());
    let mut node = Node::new(options.overrides, options.selection, options.checks, remembered);
    if let Some((raw, path)) = config {
        node.config_read(raw.clone());
        tokio::spawn(config_watch::follow(
            path,
            raw,
            signal(SignalKind::hangup())?,
            inbox.clone(),
            Input::Config,
        ));
    }
    let partitions = options.partitioning.is_some();
    node.partition_with(options.partitioning);
    if cluster.is_none() {
        node.layout_label_seen(String::new());
    }
    if let Some((raw, path)) = layouts {
        node.layouts_read(raw.clone());
        tokio::spawn(config_watch::follow(
            path,
            raw,
            signal(SignalKind::hangup())?,
            inbox.clone(),
            Input::Layouts,
        ));
    }

    let roots = watch::Sender::new(roots_of(&register));

    let machine = Machine { root: options.machine_root };
    let config = node.config().before_hardware();
    let driver_root = config.driver.container_root;
    let generator = Generator {
        folder: options.cdi_dir.clone(),
        program: options.nvidia_ctk.unwrap_or(programs::locate(driver_root.as_ref(), "nvidia-ctk")),
        driver_root: driver_root.clone(),
    };
    // Read now, so that an upgrade does not take the slots back for a moment.
    node.cdi_specs_seen(generator.on_disk());
    node.mps_supervised(mps::supervision(&config.mps_root));
    let time_slices = TimeSlices::start(&options.state_dir, driver_root.as_ref(), inbox.clone());
    let under_driver =
        Some(Path::new(&driver_root).join("dev")).filter(|it| it.join("nvidiactl").exists());
    let host_dev = options.host_dev_dir.or(under_driver).unwrap_or(machine.root.join("dev"));
    let driver = Driver::spawn(
        machine.clone(),
        driver_root.into(),
        partitions.then_some(host_dev),
        roots.subscribe(),
        inbox.clone(),
    )?;
    if keeper.is_some()
        && let Err(error) = control::serve(&options.state_dir, driver.clone(), inbox.clone())
    {
        warn!(%error, "there is no control socket, so `clear-fault` and `driver` cannot reach the agent");
    }
    let hands = Hands {
        driver: driver.clone(),
        time_slices,
        mps: MpsLink::start(inbox.clone()),
        cdi: CdiWriter::start(generator, inbox.clone()),
        surveys: 0,
    };
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            info!("SIGHUP: reading the config and probing the GPUs");
            drop(driver.command(Command::Probe));
        }
    });
    let plugins = if options.standalone {
        let place = options.state_dir.display();
        ensure!(
            keeper.is_some(),
            "cannot use the state folder {place}; give another with --state-dir"
        );
        runs::serve(&options.state_dir, inbox.clone())
            .with_context(|| format!("cannot open a socket in {place}"))?;
        None
    } else {
        let folder = options.plugin_folder;
        tokio::spawn(kubelet_records::follow(
            options.kubelet_dir,
            folder.clone(),
            clock,
            inbox.clone(),
        ));
        Some(Plugins::new(folder, options.registration_socket, inbox.clone()))
    };

    let lacks_profile_label =
        node.config().has_profiles() && node.config().selection.label.is_none();
    let needs_label = cluster.is_some() && (lacks_profile_label || node.lacks_layout_label());
    let host_pids = Machine::has_host_pids();
    if !host_pids {
        warn!(
            "this pod has its own PID namespace, so GPU use is not shown by container; set hostPID"
        );
    }
    let mut agent = Agent {
        node,
        node_name: options.node_name,
        owner: options.owner,
        machine,
        idle_without_gpus: options.idle_without_gpus,
        driver: DriverState::Starting,
        plugins,
        hands,
        claims: Claims::new(dra, options.cdi_dir, inbox.clone()),
        tenancy: Tenancy {
            register,
            auditor: Default::default(),
            warden: Warden::spawn(folders, inbox)?,
            host_state_dir: options.host_state_dir,
            roots: options.standalone.then_some(roots),
            modes: None,
            is_reading: false,
        },
        cluster,
        keeper,
        awaited: Awaited {
            holders: true,
            by_systemd: true,
            profile_label_until: needs_label.then_some(PROFILE_LABEL_PATIENCE),
        },
        labels: Default::default(),
        meter: Default::default(),
        idle_after: options.idle_after,
        host_pids,
        calls: Default::default(),
        clock,
    };
    let outcome = agent.run(inputs).await;
    // Labels stay, so that an upgrade does not disturb pods that select on them.
    if let Some(plugins) = agent.plugins {
        plugins.stop().await;
    }
    if let Some(driver) = agent.claims.driver {
        _ = driver.stop().await;
    }
    agent.hands.time_slices.restore().await;
    if agent.keeper.is_some() {
        for socket in [control::SOCKET, runs::SOCKET] {
            _ = std::fs::remove_file(options.state_dir.join(socket));
        }
    }
    info!("stopped");
    outcome
}
