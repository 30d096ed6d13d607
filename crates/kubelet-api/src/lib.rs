//! The kubelet's gRPC interfaces, and where it keeps them.

use std::path::Path;

use tonic::transport::{Channel, Endpoint, Error};

pub mod device_plugin {
    tonic::include_proto!("v1beta1");

    pub const VERSION: &str = "v1beta1";
    pub const HEALTHY: &str = "Healthy";
    pub const UNHEALTHY: &str = "Unhealthy";
}

pub mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}

pub mod plugin_registration {
    tonic::include_proto!("pluginregistration");
}

pub mod pod_resources {
    tonic::include_proto!("v1");
}

/// Under the kubelet's folder.
pub const PLUGIN_FOLDER: &str = "device-plugins";
/// Under the kubelet's folder.
pub const POD_RESOURCES_SOCKET: &str = "pod-resources/kubelet.sock";
/// In the plugin folder.
pub const REGISTRATION_SOCKET: &str = "kubelet.sock";
/// In the plugin folder.
pub const CHECKPOINT: &str = "kubelet_internal_checkpoint";

/// Opens a gRPC channel to a Unix socket.
pub async fn connect(socket: &Path) -> Result<Channel, Error> {
    Endpoint::from_shared(format!("unix:{}", socket.display()))?.connect().await
}
