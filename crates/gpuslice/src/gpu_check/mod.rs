//! `gpuslice check-gpu`: the limits and the shares, tried on whatever driver this machine has.

pub mod frameworks;
pub mod limits;
pub mod shares;
pub mod trial;

/// A failure is an error.
pub enum Outcome {
    Passed(String),
    Skipped(String),
}
