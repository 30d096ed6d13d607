//! What a pod's annotations ask for, and whether it may have that.

use gpuslice_config::{Limits, memory_bytes, quote};

use crate::hardware::MIB;
use crate::notice::PodRef;

pub const MEMORY_ANNOTATION: &str = "gpuslice.io/memory";
pub const SHIM_ANNOTATION: &str = "gpuslice.io/shim";

/// The annotations as they are written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wishes {
    pub pod: PodRef,
    pub memory: Option<String>,
    pub shim: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    pub memory_bytes: Option<u64>,
    pub opts_out: bool,
}

impl Wishes {
    /// `share` is the least that the container's slots give on any GPU.
    pub fn terms(&self, limits: &Limits, share: u64) -> Result<Terms, String> {
        let memory = self.memory.as_deref().map(|text| lowered(MEMORY_ANNOTATION, text, share));
        let opts_out = match self.shim.as_deref().map(str::trim) {
            None | Some("true") => false,
            Some("false") if limits.opt_out_namespaces.contains(&self.pod.namespace) => true,
            Some("false") => {
                return Err(format!(
                    "{SHIM_ANNOTATION} cannot be \"false\" here: the namespace {} is not in the node's gpuslice.optOutNamespaces",
                    quote(&self.pod.namespace)
                ));
            }
            Some(other) => {
                return Err(format!(
                    "{SHIM_ANNOTATION} cannot be {}: write \"true\" or \"false\"",
                    quote(other)
                ));
            }
        };
        Ok(Terms { memory_bytes: memory.transpose()?, opts_out })
    }
}

/// A budget asked for as `setting`, which can only be less than the slots give.
pub fn lowered(setting: &str, text: &str, share: u64) -> Result<u64, String> {
    let refusal = |advice| format!("{setting} cannot be {}: {advice}", quote(text));
    match memory_bytes(text).map_err(refusal)? {
        bytes if bytes <= share => Ok(bytes),
        _ => Err(refusal(format!(
            "its slots give {}Mi on a GPU; ask for less memory or more slots",
            share / MIB
        ))),
    }
}
