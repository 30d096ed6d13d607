//! One resource's `nvidia-cuda-mps-control`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpuslice_config::{RESOURCE_PREFIX, printable, quote};
use gpuslice_core::mps::{Daemon, PIPE_VARIABLE, pipe_folder};

use crate::{files, programs};

pub const PROGRAM: &str = "nvidia-cuda-mps-control";
const PATIENCE: Duration = Duration::from_secs(10);
const PROBE: &str = "get_default_active_thread_percentage";

pub struct Control {
    program: PathBuf,
    folder: PathBuf,
    pipe: PathBuf,
}

impl Control {
    pub fn new(program: &Path, root: &Path, resource: &str) -> Result<Self> {
        let is_plain = |name: &str| name.starts_with(char::is_alphanumeric) && !name.contains('/');
        ensure!(
            resource.strip_prefix(RESOURCE_PREFIX).is_some_and(is_plain),
            "{} is not a resource",
            quote(resource)
        );
        Ok(Self {
            program: program.into(),
            folder: root.join(resource),
            pipe: root.join(pipe_folder(resource)),
        })
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command
            .env(PIPE_VARIABLE, &self.pipe)
            .env("CUDA_MPS_LOG_DIRECTORY", self.folder.join("log"));
        command
    }

    fn tell(&self, line: &str) -> Result<String> {
        programs::run(&mut self.command(), &format!("{line}\n"), PATIENCE)
    }

    pub fn probe(&self) -> Result<()> {
        self.tell(PROBE).map(drop)
    }

    /// The pipe folder is never replaced, since clients have it mounted.
    pub fn start(&self, daemon: &Daemon) -> Result<()> {
        for folder in [&self.pipe, &self.folder.join("log")] {
            fs::create_dir_all(folder)
                .with_context(|| format!("cannot make {}", folder.display()))?;
        }
        files::label_for_containers(&self.pipe);
        let gpus = Vec::from_iter(daemon.gpus.keys().map(String::as_str)).join(",");
        programs::run(self.command().arg("-d").env("CUDA_VISIBLE_DEVICES", gpus), "", PATIENCE)
            .map(drop)
    }

    pub fn set_limits(&self, daemon: &Daemon) -> Result<()> {
        for (gpu, division) in &daemon.gpus {
            if let Some(mib) = division.memory_mib(daemon.ceiling()) {
                // It has nothing to say unless it objects, and may then still exit with success.
                let said =
                    self.tell(&format!("set_default_device_pinned_mem_limit {gpu} {mib}M"))?;
                ensure!(
                    !said.to_lowercase().contains("invalid"),
                    "the memory limit of {gpu} is refused: {}",
                    printable(&said)
                );
            }
        }
        let threads = daemon
            .gpus
            .values()
            .map(|it| it.thread_percentage(daemon.ceiling()))
            .max()
            .unwrap_or(100);
        self.tell(&format!("set_default_active_thread_percentage {threads}"))?;
        let said = self.tell(PROBE)?;
        ensure!(
            said.trim().parse() == Ok(f64::from(threads)),
            "the thread limit is {}, not {threads}",
            quote(said.trim())
        );
        Ok(())
    }

    pub fn stop(&self) -> Result<()> {
        if self.probe().is_ok() { self.tell("quit").map(drop) } else { Ok(()) }
    }

    pub fn remove_folders(&self) {
        _ = fs::remove_dir_all(&self.folder);
    }
}
