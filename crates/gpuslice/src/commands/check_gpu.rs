use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::gpu_check::shares::Modes;
use crate::gpu_check::{Outcome, frameworks, limits};
use crate::terminal::say;
use crate::workstation::{Setup, Workstation, hardware_kind};

/// No tenant is started after this, so that even with a hung driver it ends within five minutes.
const LONGEST_CHECK: Duration = Duration::from_secs(265);

const USUAL_TRIAL: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    /// The GPU's index; it needs about 10 GiB free
    #[arg(long, default_value_t = 0, value_name = "INDEX")]
    gpu: u32,
    /// The interpreter in which to look for PyTorch, JAX, CuPy and Triton [default: python3]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// Run only this part
    #[arg(long, value_name = "PART", value_parser = ["time", "frameworks", "memory"])]
    only: Option<String>,
    /// How long each trial of GPU time lasts; longer ones are steadier, and take past five minutes [default: 3s]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    trial: Option<Duration>,
}

pub fn run(Args { gpu, python, only, trial }: Args) -> Result<ExitCode> {
    let began = Instant::now();
    let folder = tempfile::Builder::new().prefix("gpuslice-check-").tempdir();
    let folder = folder.context("cannot make a temporary folder")?;
    let start = |name, setup| {
        let mut machine = Workstation::start(&folder.path().join(name), None, gpu, setup)?;
        machine.deadline = trial.is_none().then(|| began + LONGEST_CHECK);
        anyhow::Ok(machine)
    };
    let (mut machine, kind) = (start("limited", Setup::Limited)?, hardware_kind());
    say(&format!(
        "{kind}: {}, with a budget of {} MiB\n",
        machine.description, machine.budget_mib
    ))?;

    let mut counts = [0; 3];
    let mut show = |name: &str, outcome: Result<Outcome>| {
        let (place, word, detail) = match outcome {
            Ok(Outcome::Passed(detail)) => (0, "ok  ", detail),
            Err(error) => (1, "FAIL", format!("{error:#}")),
            Ok(Outcome::Skipped(reason)) => (2, "skip", reason),
        };
        counts[place] += 1;
        say(format!("{word}  {name}: {detail}").trim_end_matches([':', ' ']))
    };
    let includes = |part| only.as_ref().is_none_or(|only| only == part);
    if includes("time") {
        let [driver, measured, fair] =
            ["driver", "measured", "fair"].map(|mode| start(mode, Setup::Time(mode)));
        let length = trial.unwrap_or(USUAL_TRIAL);
        Modes { driver: driver?, measured: measured?, fair: fair?, length }.check(&mut show)?;
    }
    for name in frameworks::CASES.into_iter().filter(|_| includes("frameworks")) {
        show(
            name,
            frameworks::check(
                &machine,
                python.as_deref(),
                name,
                if trial.is_some() { Instant::now() } else { began },
            ),
        )?;
    }
    for (name, check) in limits::CHECKS.into_iter().filter(|_| includes("memory")) {
        show(name, check(&mut machine))?;
    }
    let ([passed, failed, skipped], seconds) = (counts, began.elapsed().as_secs());
    say(&format!(
        "\n{kind}: {passed} passed, {failed} failed and {skipped} skipped in {seconds} s"
    ))?;
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
