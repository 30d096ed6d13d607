//! The device plugin's gRPC methods, which only translate.

use std::sync::Arc;
use std::time::Instant;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use gpuslice_core::handover::{Edits, HostPath};
use gpuslice_core::node::{Advertised, Refusal};
use gpuslice_kubelet_api::device_plugin::device_plugin_server::DevicePlugin;
use gpuslice_kubelet_api::device_plugin::*;
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tonic::{Request, Response, Status};
use tracing::{info, warn};

use crate::inbox::{Inbox, Input};
use crate::metrics::calls::{ALLOCATE, PREFER};

pub const OPTIONS: Options =
    Options { pre_start_required: false, preferred_allocation_available: true };

pub type Devices = Arc<Vec<Advertised>>;

pub struct Service {
    pub resource: String,
    pub devices: watch::Receiver<Devices>,
    /// Each open stream holds a receiver of this, so that they can be counted, and ends when it
    /// turns true.
    pub closing: watch::Sender<bool>,
    pub inbox: Inbox,
}

type Reply<T> = Result<Response<T>, Status>;

/// Reports a call's time however the call ends.
struct Timer<'a>(&'static str, Instant, &'a Inbox);

impl<'a> Timer<'a> {
    fn start(method: &'static str, inbox: &'a Inbox) -> Self {
        Self(method, Instant::now(), inbox)
    }
}

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        let Self(method, began, inbox) = self;
        inbox.send(Input::CallTimed(method, began.elapsed()));
    }
}

fn stopping() -> Status {
    Status::unavailable("the agent is stopping")
}

#[tonic::async_trait]
impl DevicePlugin for Service {
    type ListAndWatchStream = BoxStream<'static, Result<DeviceList, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Empty>) -> Reply<Options> {
        Ok(Response::new(OPTIONS))
    }

    async fn list_and_watch(&self, _: Request<Empty>) -> Reply<Self::ListAndWatchStream> {
        let mut closing = self.closing.subscribe();
        let lists = WatchStream::new(self.devices.clone()).map(|devices| Ok(device_list(&devices)));
        Ok(Response::new(
            lists.take_until(async move { _ = closing.wait_for(|closing| *closing).await }).boxed(),
        ))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<PreferredRequest>,
    ) -> Reply<PreferredResponse> {
        let _timer = Timer::start(PREFER, &self.inbox);
        let choices = request.into_inner().containers;
        let preferred =
            self.inbox.ask(|reply| Input::Prefer(choices, reply)).await.ok_or_else(stopping)?;
        Ok(Response::new(PreferredResponse {
            containers: preferred.into_iter().map(|ids| DeviceIds { ids }).collect(),
        }))
    }

    async fn allocate(&self, request: Request<AllocateRequest>) -> Reply<AllocateResponse> {
        let _timer = Timer::start(ALLOCATE, &self.inbox);
        let ids: Vec<Vec<String>> =
            request.into_inner().containers.into_iter().map(|container| container.ids).collect();
        let (resource, containers) = (self.resource.clone(), ids.clone());
        match self
            .inbox
            .ask(|reply| Input::Allocate { resource, containers, reply })
            .await
            .ok_or_else(stopping)?
        {
            Ok(edits) => {
                info!(resource = self.resource, ids = ids.concat().join(","), "granted");
                Ok(Response::new(AllocateResponse {
                    containers: edits.into_iter().map(container_edits).collect(),
                }))
            }
            Err(refusal) => {
                warn!(resource = self.resource, %refusal, "refused");
                let message = format!("request for {} refused: {refusal}", self.resource);
                Err(match refusal {
                    Refusal::Unknown(_) | Refusal::MoreThanOne(_) => {
                        Status::invalid_argument(message)
                    }
                    _ => Status::failed_precondition(message),
                })
            }
        }
    }

    async fn pre_start_container(&self, _: Request<DeviceIds>) -> Reply<Empty> {
        Ok(Response::new(Empty {}))
    }
}

fn device_list(devices: &[Advertised]) -> DeviceList {
    let device = |device: &Advertised| Device {
        id: device.id.clone(),
        health: if device.healthy { HEALTHY } else { UNHEALTHY }.into(),
        topology: device
            .numa_node
            .map(|node| Topology { nodes: vec![NumaNode { id: node.into() }] }),
    };
    DeviceList { devices: devices.iter().map(device).collect() }
}

fn container_edits(Edits { env, mounts, devices }: Edits) -> ContainerEdits {
    let mount = |it: HostPath| Mount {
        container_path: it.in_container,
        host_path: it.on_host,
        read_only: false,
    };
    let node = |it: HostPath| DeviceNode {
        container_path: it.in_container,
        host_path: it.on_host,
        permissions: "rw".into(),
    };
    ContainerEdits {
        env,
        mounts: mounts.into_iter().map(mount).collect(),
        devices: devices.into_iter().map(node).collect(),
    }
}

#[cfg(test)]
mod tests {
    use gpuslice_core::plan::device_list_bytes;
    use prost::Message;

    use super::*;

    #[test]
    fn the_plan_knows_the_exact_size_of_the_largest_list() {
        let uuid = "GPU-00000000-0000-0000-0000-000000000000";
        for replicas in [2, 10, 11, 1234] {
            let slot = |replica| Advertised {
                id: format!("{uuid}::{replica}"),
                healthy: false,
                numa_node: Some(1),
            };
            let list = device_list(&(0..replicas).map(slot).collect::<Vec<_>>());
            assert_eq!(list.encoded_len() as u64, device_list_bytes(uuid, replicas));
        }
    }
}
