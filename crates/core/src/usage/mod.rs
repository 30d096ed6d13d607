//! Who uses each GPU, and how much: from the driver's samples of processes to containers' accounts.

mod account;
pub mod directory;
pub mod meter;
pub mod origin;
pub mod report;
pub mod sampling;
