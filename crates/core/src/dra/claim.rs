//! A claim that has been prepared, as its tenant's record keeps it.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClaimRef {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    #[serde(flatten)]
    pub id: ClaimRef,
    pub parts: Vec<Part>,
}

/// One allocated device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    pub request: String,
    pub pool: String,
    pub device: String,
    /// The UUID.
    pub gpu: String,
    /// None for an administrator's access, which takes up no room.
    pub form: Option<Form>,
    pub slots: u32,
    pub memory_bytes: Option<u64>,
}

/// How a GPU is shown to the scheduler, which cannot add up claims of different forms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Form {
    Whole,
    /// One device, whose capacities claims consume.
    Shared,
    /// A device for each slot.
    Slots {
        replicas: u32,
    },
}

/// A container's use of a claim in its own namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClaimUse {
    pub container: String,
    pub claim: String,
    /// None for all of the claim's.
    pub request: Option<String>,
}

impl ClaimRef {
    /// Names its tenant's folder and its CDI spec, so this must never change.
    pub fn key(&self) -> String {
        crate::tenancy::record::stable_hash(format!("claim {}", self.uid).as_bytes())
    }
}

impl std::fmt::Display for ClaimRef {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

impl Part {
    /// A request may be named with or without its subrequest.
    pub fn answers(&self, request: &str) -> bool {
        self.request == request || self.request.split('/').next() == Some(request)
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.form, Some(Form::Shared | Form::Slots { .. }))
    }
}
