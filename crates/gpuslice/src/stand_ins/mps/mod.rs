//! `nvidia-cuda-mps-control`: the daemon with `-d` or `-f`, and else its front end.

mod daemon;
mod state;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, bail, ensure};
use gpuslice_sim::FOLDER_VARIABLE;
use gpuslice_sim::mps::{SOCKET, pipe_folder};
use gpuslice_sim::visibility::environment;

use crate::terminal::complain;

pub const NAME: &str = "nvidia-cuda-mps-control";
/// Begins the daemon's answer to a command that it refuses.
const REFUSED: char = '!';

pub fn run() -> ExitCode {
    let flags: Vec<_> = std::env::args_os().skip(1).collect();
    let outcome = super::machine_folder().and_then(|machine| match &flags[..] {
        [] => front_end(&pipe_folder(&machine, &environment()).join(SOCKET)),
        [flag] if flag == "-d" => detach(&machine),
        [flag] if flag == "-f" => daemon::run(&machine),
        _ => bail!("Usage: {NAME} [-d | -f]"),
    });
    outcome
        .inspect_err(|error| complain(&format!("{error:#}")))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Returns once the daemon listens, which its first line of output says.
fn detach(machine: &Path) -> Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg0(NAME).arg("-f").env(FOLDER_VARIABLE, machine).process_group(0);
    let mut daemon =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let output = daemon.stdout.take().context("there is no pipe")?;
    if BufReader::new(output).read_line(&mut String::new())? == 0 {
        bail!("{}", String::from_utf8_lossy(&daemon.wait_with_output()?.stderr).trim());
    }
    Ok(())
}

fn front_end(socket: &Path) -> Result<()> {
    let connect =
        || UnixStream::connect(socket).ok().context("Cannot find MPS control daemon process");
    connect()?;
    let mut refusals = Vec::new();
    for line in io::stdin().lines() {
        let (mut daemon, mut answer) = (connect()?, String::new());
        writeln!(daemon, "{}", line?.replace('\0', "?"))?;
        daemon.read_to_string(&mut answer)?;
        match answer.strip_prefix(REFUSED) {
            Some(refusal) => refusals.push(refusal.to_owned()),
            None => io::stdout().write_all(answer.as_bytes())?,
        }
    }
    ensure!(refusals.is_empty(), refusals.join("\n"));
    Ok(())
}
