//! The checks that run in Python, each as a tenant of its own.

use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use gpuslice_stand_in::Running;

use super::Outcome;
use crate::workstation::Workstation;

const SCRIPT: &str = include_str!("frameworks.py");
pub const CASES: [&str; 8] = [
    "pytorch",
    "pytorch-expandable-segments",
    "pytorch-async-allocator",
    "pytorch-graphs",
    "pytorch-dataloader",
    "jax",
    "cupy",
    "triton",
];
const NOT_INSTALLED: i32 = 77;
const NO_PYTHON: i32 = 127;
const LONGEST_CASE: Duration = Duration::from_secs(90);
/// From the start of the whole check, to leave time for the rest.
const DEADLINE: Duration = Duration::from_secs(225);

pub fn check(
    machine: &Workstation,
    python: Option<&Path>,
    case: &str,
    began: Instant,
) -> Result<Outcome> {
    let (script, output) = (machine.folder.join("frameworks.py"), machine.folder.join("output"));
    fs::write(&script, SCRIPT)?;
    let (mut command, log) = (machine.run()?, File::create(&output)?);
    command
        .arg(python.unwrap_or("python3".as_ref()))
        .arg(script)
        .args([case, &machine.budget_mib.to_string()]);
    let mut running =
        Running(command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn()?);
    let deadline = (Instant::now() + LONGEST_CASE).min(began + DEADLINE);
    let status = loop {
        match running.0.try_wait()? {
            Some(status) => break status,
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(20)),
            None => bail!("it did not end in time"),
        }
    };
    let said = String::from_utf8_lossy(&fs::read(output)?).trim().to_owned();
    let last_line = said.lines().last().unwrap_or_default().to_owned();
    match status.code() {
        Some(0) => Ok(Outcome::Passed(last_line)),
        Some(code) if code == NOT_INSTALLED || (code == NO_PYTHON && python.is_none()) => {
            Ok(Outcome::Skipped(last_line.replace("error: ", "")))
        }
        _ => bail!("{status}\n{said}"),
    }
}
