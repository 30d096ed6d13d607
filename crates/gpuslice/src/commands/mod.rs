pub mod agent;
pub mod clear_fault;
pub mod demo;
pub mod driver;
pub mod plan;
pub mod schema;
pub mod sim;
pub mod simctl;

#[derive(clap::Args)]
pub struct StateDir {
    /// Where the agent keeps faults and the last good config
    #[arg(long, value_name = "DIR", default_value = "/var/lib/gpuslice", global = true)]
    state_dir: std::path::PathBuf,
}
