//! The MPS control daemon's files, socket and life.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result};
use gpuslice_sim::folder::Folder;
use gpuslice_sim::mps::{JOIN, SOCKET, Terms, pipe_folder};
use gpuslice_sim::visibility::{enumerated, environment, granted};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch::Sender;

use super::state::State;
use super::{NAME, REFUSED};
use crate::terminal::say;

const LONGEST_COMMAND: u64 = 4096;

pub fn run(machine: &Path) -> Result<()> {
    let variables = environment();
    let mut folder = Folder::open(machine).context("No devices were found")?;
    let devices = enumerated(granted(folder.machine()?, &variables), &variables);
    let devices = devices.iter().map(|it| (it.uuid(), None)).collect();
    let defaults = Terms { thread_percent: 100.0, devices }.lowered(&variables);
    let logs = variables.get("CUDA_MPS_LOG_DIRECTORY");
    let log = logs.map_or(machine.join("var/log/nvidia-mps"), PathBuf::from).join("control.log");

    let pipes = pipe_folder(machine, &variables);
    fs::create_dir_all(&pipes).with_context(|| format!("Cannot create {}", pipes.display()))?;
    let lock = File::create(pipes.join("control_lock"))?;
    lock.try_lock().ok().context("An instance of this daemon is already running")?;
    let (socket, pid_file) = (pipes.join(SOCKET), pipes.join(format!("{NAME}.pid")));
    fs::write(&pid_file, format!("{}\n", std::process::id()))?;

    let runtime = crate::commands::runtime()?;
    let outcome = runtime.block_on(serve(&socket, State::new(std::process::id(), defaults), &log));
    _ = (fs::remove_file(socket), fs::remove_file(pid_file));
    note(&log, "Exit");
    // Whoever sent `quit` hears of the end when the runtime goes, and may start another at once.
    drop(lock);
    outcome
}

/// A missing log folder loses the log and nothing else.
fn note(log: &Path, text: &str) {
    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let line = format!(
        "[{} Control {}] {text}",
        time.replace('T', " ").trim_end_matches('Z'),
        std::process::id()
    );
    _ = OpenOptions::new()
        .create(true)
        .append(true)
        .open(log)
        .and_then(|mut it| writeln!(it, "{line}"));
    _ = say(&line);
}

async fn serve(socket: &Path, state: State, log: &Path) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // A daemon that was killed leaves its socket behind.
    _ = fs::remove_file(socket);
    let listener = UnixListener::bind(socket)
        .with_context(|| format!("Cannot listen on {}", socket.display()))?;
    fs::set_permissions(socket, Permissions::from_mode(0o666))?;
    note(log, &format!("Starting control daemon using socket {}", socket.display()));
    let (state, mut changes) = tokio::sync::watch::channel(state);
    while !state.borrow().is_done() {
        let deadline = state.borrow().deadline;
        tokio::select! {
            caller = listener.accept() => drop(tokio::spawn(attend(caller?.0, state.clone(), log.to_owned()))),
            _ = changes.changed() => {}
            () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => break,
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    Ok(())
}

/// A connection carries one command, or lasts as long as one client.
async fn attend(mut caller: UnixStream, state: Sender<State>, log: PathBuf) -> io::Result<()> {
    let mut line = String::new();
    BufReader::new((&mut caller).take(LONGEST_COMMAND)).read_line(&mut line).await?;
    let line = line.trim_end();
    if line == JOIN {
        let pid = caller.peer_cred()?.pid().unwrap_or(0).unsigned_abs();
        let mut terms = None;
        state.send_modify(|it| terms = it.join(pid));
        if let Some(terms) = terms {
            note(&log, &format!("NEW CLIENT {pid}"));
            _ = caller.write_all(format!("{terms}\n").as_bytes()).await;
            _ = caller.read_u8().await;
            state.send_modify(|it| it.leave(pid));
        }
        return Ok(());
    }
    if !line.is_empty() {
        note(&log, &format!("Cmd:{line}"));
    }
    let mut outcome = Ok(Vec::new());
    state.send_modify(|it| outcome = it.obey(line, Instant::now()));
    let answer = match outcome {
        // `quit` returns when the daemon has gone.
        Ok(_) if line.trim_start().starts_with("quit") => std::future::pending().await,
        Ok(lines) => lines.into_iter().map(|line| line + "\n").collect(),
        Err(why) => format!("{REFUSED}{why}"),
    };
    caller.write_all(answer.as_bytes()).await
}
