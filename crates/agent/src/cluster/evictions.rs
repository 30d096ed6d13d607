//! Evicts pods through the Eviction API, which honours their disruption budgets.

use gpuslice_core::notice::{Notice, PodRef};
use kube::Client;
use kube::core::Request;
use serde_json::json;
use tokio::sync::mpsc;

use crate::inbox::{Inbox, Input};

/// Each pod comes with the reason. One that is refused comes again if the reason lasts.
pub async fn evict_all(client: Client, mut queue: mpsc::Receiver<(PodRef, String)>, inbox: Inbox) {
    while let Some((pod, reason)) = queue.recv().await {
        let notice = match evict(&client, &pod).await {
            Ok(()) => Notice::warning("GPUEvicted", format!("Evicted. {reason}")),
            Err(error) => Notice::warning(
                "GPUEvictionFailed",
                format!("Cannot be evicted ({error}). {reason}"),
            ),
        };
        inbox.send(Input::Notice(Notice { pod: Some(pod), ..notice }));
    }
}

async fn evict(client: &Client, PodRef { namespace, name, uid }: &PodRef) -> Result<(), String> {
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": namespace, "name": name},
        // A later pod of the same name has done nothing.
        "deleteOptions": {"preconditions": {"uid": uid}},
    });
    let request = Request::new(format!("/api/v1/namespaces/{namespace}/pods"))
        .create_subresource(
            "eviction",
            name,
            &Default::default(),
            eviction.to_string().into_bytes(),
        )
        .map_err(|error| error.to_string())?;
    super::call(client.request_text(request)).await.map(drop)
}
