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
    pub async fn allocation(
        &self,
        ClaimRef { namespace, name, uid }: &ClaimRef,
    ) -> Result<Allocation, String> {
        let client = self.0.borrow().clone().ok_or("the agent has no API client yet")?;
        let request =
            Request::new(format!("/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims"))
                .get(name, &Default::default())
                .map_err(|error| error.to_string())?;
        let mut claim: Value = super::call(client.request(request))
            .await
            .map_err(|error| format!("it cannot be read: {error}"))?;
        if claim["metadata"]["uid"] != *uid {
            return Err("it has been replaced by another of its name".into());
        }
        let devices =
            claim.pointer_mut("/status/allocation/devices").ok_or("it is not allocated")?;
        serde_json::from_value(devices.take())
            .map_err(|error| format!("its allocation cannot be read: {error}"))
    }
}
