//! Dynamic Resource Allocation: what the scheduler is shown, and what a claim's allocation comes to.

pub mod allocation;
pub mod catalog;
pub mod claim;
mod preparation;
mod users;

pub use preparation::ClaimDevice;

pub const DRIVER: &str = "gpu.gpuslice.io";
const MEMORY: &str = "memory";
const SLOTS: &str = "slots";
