//! `gpuslice check-gpu`: the limits, tried on whatever driver this machine has.

pub mod frameworks;
pub mod limits;

/// A failure is an error.
pub enum Outcome {
    Passed(String),
    Skipped(String),
}
