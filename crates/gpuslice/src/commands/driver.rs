use anyhow::Result;
use gpuslice_agent::control::{Request, ask};

use super::StateDir;
use crate::terminal::say;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    state: StateDir,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Close NVML; slots stay on offer, but health is not watched
    Release,
    /// Open NVML again and probe the GPUs
    Resume,
}

pub fn run(Args { action, state }: Args) -> Result<()> {
    let request = match action {
        Action::Release => Request::Release,
        Action::Resume => Request::Resume,
    };
    Ok(say(&ask(&state.state_dir, &request)?)?)
}
