//! Builds the simulator's library for the binary to embed. Stable Cargo cannot depend on a cdylib.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for input in ["../sim", "../sim-nvml", "../../Cargo.toml"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let (target, folder) =
        (env::var("TARGET")?, PathBuf::from(env::var("OUT_DIR")?).join("embedded"));
    let built = Command::new(env::var("CARGO")?)
        .args(["build", "--package=gpuslice-sim-nvml", "--release", "--target", &target])
        .arg("--target-dir")
        .arg(&folder)
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        // Set under clippy, which would lint the library a second time.
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !built.success() {
        return Err("the simulator's library did not build".into());
    }
    let library = folder.join(target).join("release/libgpuslice_sim_nvml.so");
    println!("cargo::rustc-env=SIMULATED_NVML={}", library.display());
    Ok(())
}
