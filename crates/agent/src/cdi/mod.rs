//! Keeps the node's CDI specs in step with its devices. `nvidia-ctk` finds the driver's files.

pub mod claims;
mod spec;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use gpuslice_config::{Cdi, Handover, Imex};
use gpuslice_core::handover::{CDI_VENDOR, IMEX_CLASS};
use gpuslice_core::node::CdiSpecs;
use serde_json::Value;
use tokio::sync::watch;
use tracing::warn;

use crate::inbox::{Inbox, Input};
use crate::{files, programs};
use spec::Roots;

const CLASSES: [&str; 5] = ["gpu", "gdrcopy", "gds", "mofed", IMEX_CLASS];
const PATIENCE: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// The settings, and a count of the times that the devices have been found anew.
type Wanted = Option<(Handover, u64)>;

#[derive(Clone)]
pub struct Generator {
    pub folder: PathBuf,
    pub program: PathBuf,
    /// As the agent sees it.
    pub driver_root: String,
}

pub struct CdiWriter(watch::Sender<Wanted>);

impl CdiWriter {
    pub fn start(generator: Generator, inbox: Inbox) -> Self {
        let (wanted, mut changes) = watch::channel::<Wanted>(None);
        tokio::spawn(async move {
            let mut has_failed = false;
            loop {
                tokio::select! {
                    changed = changes.changed() => if changed.is_err() { return },
                    () = tokio::time::sleep(RETRY_INTERVAL), if has_failed => {}
                }
                // Specs that are no longer wanted stay, since containers that name them may restart.
                let Some((settings, _)) = changes.borrow_and_update().clone() else {
                    has_failed = false;
                    continue;
                };
                let generator = generator.clone();
                let Ok(specs) =
                    tokio::task::spawn_blocking(move || generator.refresh(&settings)).await
                else {
                    return;
                };
                has_failed = specs.problem.is_some();
                inbox.send(Input::Cdi(specs));
            }
        });
        Self(wanted)
    }

    pub fn want(&self, settings: &Handover, surveys: u64) {
        let next = settings.cdi.is_some().then(|| (settings.clone(), surveys));
        self.0.send_if_modified(|wanted| std::mem::replace(wanted, next) != *wanted);
    }
}

impl Generator {
    fn path(&self, class: &str) -> PathBuf {
        self.folder.join(format!("{CDI_VENDOR}-{class}.json"))
    }

    pub fn on_disk(&self) -> CdiSpecs {
        let read = |class| serde_json::from_slice::<Value>(&fs::read(self.path(class)).ok()?).ok();
        let specs: Vec<_> = CLASSES.into_iter().filter_map(read).collect();
        CdiSpecs { names: specs.iter().flat_map(spec::names).collect(), problem: None }
    }

    fn refresh(&self, settings: &Handover) -> CdiSpecs {
        let write = |class, spec: Result<Value>| {
            files::replace(&self.path(class), spec?.to_string().as_bytes())
        };
        let problem =
            write("gpu", self.generate("gpu", settings)).err().map(|error| format!("{error:#}"));
        problem.iter().for_each(|error| warn!(error, "cannot write the CDI spec of the GPUs"));
        let extras = settings.features.iter().map(|class| (*class, self.generate(class, settings)));
        let imex =
            (settings.imex != Imex::Off).then(|| (IMEX_CLASS, Ok(spec::imex(&settings.dev_root))));
        for (class, spec) in extras.chain(imex) {
            // A node without the hardware for one has nothing to put in its spec.
            if let Err(error) = write(class, spec) {
                warn!(class, "containers get no CDI device of this class: {error:#}");
            }
        }
        CdiSpecs { problem, ..self.on_disk() }
    }

    fn generate(&self, class: &str, settings: &Handover) -> Result<Value> {
        let Cdi { hook_path, feature_flags, disabled_hooks, .. } =
            settings.cdi.clone().unwrap_or_default();
        let mounted =
            Some(self.driver_root.trim_end_matches('/')).filter(|it| Path::new(it).is_dir());
        let with_dev = mounted.filter(|it| Path::new(it).join("dev/nvidiactl").exists());
        let roots = Roots {
            driver: (mounted.unwrap_or_default(), &settings.driver_root),
            dev: (with_dev.unwrap_or_default(), &settings.dev_root),
        };
        let mut command = Command::new(&self.program);
        command.args(["cdi", "generate", "--format=json"]).args([
            format!("--mode={}", if class == "gpu" { "nvml" } else { class }),
            format!("--vendor={CDI_VENDOR}"),
            format!("--class={class}"),
            format!("--driver-root={}", mounted.unwrap_or("/")),
            format!("--dev-root={}", with_dev.unwrap_or("/")),
            format!("--nvidia-cdi-hook-path={hook_path}"),
        ]);
        command.args(["--device-name-strategy=index", "--device-name-strategy=uuid"]);
        command.args(feature_flags.iter().map(|flag| format!("--feature-flag={flag}")));
        command.args(disabled_hooks.iter().map(|hook| format!("--disable-hook={hook}")));
        let output = programs::run(&mut command, "", PATIENCE)?;
        // Specs of further classes may follow.
        let first = serde_json::Deserializer::from_str(&output).into_iter::<Value>().next();
        let first = first.and_then(Result::ok).filter(|it| spec::names(it).next().is_some());
        let mut spec = first.context("nvidia-ctk wrote no spec with devices")?;
        roots.move_to_host(&mut spec);
        Ok(spec)
    }
}
