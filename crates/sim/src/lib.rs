//! A simulated machine with NVIDIA GPUs. It lives in a folder, so every process sees the same one.

pub mod folder;
pub mod machine;
pub mod models;
pub mod spec;

/// The variable that names the machine's folder.
pub const FOLDER_VARIABLE: &str = "GPUSLICE_SIM_DIR";
pub const DRIVER_VERSION: &str = "580.65.06";
pub const CUDA_VERSION: i32 = 13000;
