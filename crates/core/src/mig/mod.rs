//! MIG: what a GPU can be cut into, what a layout wants of it, and when to cut.

pub mod geometry;
pub mod layout;
pub mod partitioner;
