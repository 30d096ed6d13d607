//! The built binary, as users run it: on the simulator, against the kubelet stand-in.
#![cfg(test)]

mod config_changes;
mod doctor;
mod health;
mod kubelet;
mod limits;
mod plan;
mod rig;
mod simulator;
mod standalone;
mod turns;
mod usage;
