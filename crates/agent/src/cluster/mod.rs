//! The API server: this Node's labels, pods and slices, Events and evictions. The agent works without one.

mod claims;
mod events;
mod evictions;
mod node_labels;
mod pods;
mod slices;

use std::time::Duration;

use gpuslice_config::Api;
use gpuslice_core::labels::{LabelChanges, Labels};
use gpuslice_core::notice::{Notice, PodRef};
use kube::{Client, Config};
use serde_json::Value;
use tokio::sync::{mpsc, watch};
use tracing::{info, warn};

use crate::inbox::Inbox;
pub use claims::ClaimReader;

/// Every container on a node may pass the idle limit at once.
const MOST_QUEUED_EVENTS: usize = 1024;
const CALL_PATIENCE: Duration = Duration::from_secs(10);
const CONNECT_RETRY: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WantedLabels {
    /// None leaves feature discovery's labels as they are.
    pub labels: Option<Labels>,
    pub optional: LabelChanges,
    pub with_timestamp: bool,
}

pub struct Cluster {
    labels: watch::Sender<Option<WantedLabels>>,
    notices: mpsc::Sender<Notice>,
    evictions: mpsc::Sender<(PodRef, String)>,
    devices: watch::Sender<Option<Vec<Value>>>,
    slice_problem: watch::Receiver<Option<String>>,
    pub claims: ClaimReader,
}

impl Cluster {
    /// None without a cluster. `~/.kube/config` is never tried: an agent started by hand must not
    /// label a node in whatever cluster that happens to name.
    /// `slices` is the agent's API, if it has ResourceSlices to keep or to take away.
    pub fn start(
        node_name: Option<&str>,
        profile_label: &str,
        slices: Option<Api>,
        inbox: Inbox,
    ) -> Option<Self> {
        let is_set = |variable| std::env::var_os(variable).is_some_and(|value| !value.is_empty());
        let from_file = is_set("KUBECONFIG");
        let Some(node) = node_name.filter(|_| from_file || is_set("KUBERNETES_SERVICE_HOST"))
        else {
            info!("no labels or Events: they need NODE_NAME, and KUBECONFIG or a service account");
            return None;
        };
        let (node, profile_label) = (node.to_owned(), profile_label.to_owned());
        let (labels, wanted) = watch::channel(None);
        let (notices, queue) = mpsc::channel(MOST_QUEUED_EVENTS);
        let (evictions, evicted) = mpsc::channel(MOST_QUEUED_EVENTS);
        let ((devices, catalog), (clients, reader)) = (watch::channel(None), watch::channel(None));
        let (problem, slice_problem) =
            watch::channel(Some("the ResourceSlices are not published yet".into()));
        tokio::spawn(async move {
            let client = loop {
                match connect(from_file).await {
                    Ok(client) => break client,
                    Err(error) => warn!(
                        error = crate::explain(error.as_ref()),
                        "cannot set up the API client"
                    ),
                }
                tokio::time::sleep(CONNECT_RETRY).await;
            };
            clients.send_replace(Some(client.clone()));
            let publisher = slices.map(|api| slices::Publisher {
                client: client.clone(),
                node: &node,
                offers_devices: api == Api::Dra,
                problem,
                inbox: inbox.clone(),
            });
            tokio::join!(
                futures_util::future::OptionFuture::from(publisher.map(|it| it.follow(catalog))),
                node_labels::follow(client.clone(), &node, &profile_label, wanted, inbox.clone()),
                pods::follow(client.clone(), &node, inbox.clone()),
                evictions::evict_all(client.clone(), evicted, inbox),
                events::post_all(client, &node, queue),
            );
        });
        Some(Self {
            labels,
            notices,
            evictions,
            devices,
            slice_problem,
            claims: ClaimReader(reader),
        })
    }

    /// None leaves the slices as they are.
    pub fn offer(&self, devices: Option<Vec<Value>>) {
        self.devices.send_if_modified(|it| std::mem::replace(it, devices) != *it);
    }

    pub fn slice_problem(&self) -> Option<String> {
        self.slice_problem.borrow().clone()
    }

    pub fn label(&self, wanted: WantedLabels) {
        if self.labels.borrow().as_ref() != Some(&wanted) {
            self.labels.send_replace(Some(wanted));
        }
    }

    pub fn evict(&self, pod: PodRef, reason: String) {
        _ = self.evictions.try_send((pod, reason));
    }

    /// Dropped if the queue is full; every notice is in the log too.
    pub fn post(&self, notice: Notice) {
        _ = self.notices.try_send(notice);
    }
}

async fn connect(from_file: bool) -> anyhow::Result<Client> {
    let config = if from_file {
        Config::from_kubeconfig(&Default::default()).await?
    } else {
        Config::incluster()?
    };
    Ok(Client::try_from(config)?)
}

async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, String> {
    let answer = tokio::time::timeout(CALL_PATIENCE, request)
        .await
        .map_err(|_| "the API server did not answer")?;
    answer.map_err(|error| crate::explain(&error))
}
