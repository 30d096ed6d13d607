//! GPU time between tenants: whose turn it is, and who ran and waited. Times are microseconds.

pub mod arbiter;
pub mod replay;

/// Names a tenant on one GPU.
pub type Id = u64;
