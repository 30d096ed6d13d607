//! Reads a ResourceClaim's allocation, which the kubelet does not pass on.

use gpuslice_core::dra::allocation::Allocation;
use gpuslice_core::dra::claim::ClaimRef;
use kube::Client;
use kube::core::Request;
use serde_json::Value;
use tokio::sync::watch;

/// Holds the client once there is one.
#[derive(Clone)]
pub struct ClaimReader(pub(super) watch::Receiver<Option<Client>>);

impl ClaimReader {
    /// None if the claim is gone, replaced by another of its name, or no longer allocated.
    pub async fn allocation(
        &self,
        ClaimRef { namespace, name, uid }: &ClaimRef,
    ) -> Result<Option<Allocation>, String> {
        let client = self.0.borrow().clone().ok_or("the agent has no API client yet")?;
        let request =
            Request::new(format!("/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims"))
                .get(name, &Default::default())
                .map_err(|error| error.to_string())?;
        let answer = async {
            match client.request::<Value>(request).await {
                Err(kube::Error::Api(status)) if status.code == 404 => Ok(Value::Null),
                answer => answer,
            }
        };
        let claim =
            super::call(answer).await.map_err(|error| format!("it cannot be read: {error}"))?;
        let devices = claim
            .pointer("/status/allocation/devices")
            .filter(|_| claim["metadata"]["uid"] == *uid);
        let allocation = devices.map(|it| serde_json::from_value(it.clone())).transpose();
        allocation.map_err(|error| format!("its allocation cannot be read: {error}"))
    }
}
