//! Gives libFuzzer the target that `FUZZ_TARGET` names. `fuzz/run` builds and runs this.
#![no_main]
// A panic is how a target reports a finding.
#![allow(clippy::expect_used, clippy::unwrap_used)]

#[path = "../../crates/gpuslice/tests/inputs/targets/mod.rs"]
mod targets;

use std::sync::LazyLock;

static TARGET: LazyLock<targets::Target> =
    LazyLock::new(|| targets::named(&std::env::var("FUZZ_TARGET").unwrap_or_default()));

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
