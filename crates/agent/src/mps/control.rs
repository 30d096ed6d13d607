//! One resource's `nvidia-cuda-mps-control`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpuslice_config::{RESOURCE_PREFIX, printable, quote};
use gpuslice_core::mps::{Daemon, PIPE_VARIABLE, pipe_folder};

use rustix::process::{Pid, Signal, kill_process};

use crate::{files, programs};

pub const PROGRAM: &str = "nvidia-cuda-mps-control";
const LOG_VARIABLE: &str = "CUDA_MPS_LOG_DIRECTORY";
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
        let mut command = programs::command(&self.program);
        command.env(PIPE_VARIABLE, &self.pipe).env(LOG_VARIABLE, self.folder.join("log"));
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

    /// Kills this daemon's processes whose program's name begins so. They are known by the log
    /// folder in their environment, since a PID file may be stale and clients share the pipe.
    pub fn kill(&self, program: &str) {
        let mark = format!("{LOG_VARIABLE}={}", self.folder.join("log").display());
        for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
            let read = |name| {
                String::from_utf8_lossy(&fs::read(process.path().join(name)).unwrap_or_default())
                    .into_owned()
            };
            let is_named = || {
                read("cmdline")
                    .split('\0')
                    .next()
                    .and_then(|it| it.rsplit('/').next())
                    .is_some_and(|it| it.starts_with(program))
            };
            if let Some(pid) =
                process.file_name().to_str().and_then(|it| Pid::from_raw(it.parse().ok()?))
                && is_named()
                && read("environ").split('\0').any(|it| it == mark)
            {
                _ = kill_process(pid, Signal::KILL);
            }
        }
    }

    /// Once its clients have left: whatever did not heed `quit` goes too.
    pub fn clear_away(&self) {
        self.kill("nvidia-cuda-mps-");
        _ = fs::remove_dir_all(&self.folder);
    }
}
