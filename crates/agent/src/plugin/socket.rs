//! A socket file that the agent owns for as long as nobody has replaced it.

use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use tokio::net::{UnixListener, UnixStream};

/// Tells a file from a later one of the same name, which may reuse its inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity(u64, SystemTime);

impl Identity {
    pub fn of(path: &Path) -> Option<Self> {
        let metadata = fs::metadata(path).ok()?;
        Some(Self(std::os::unix::fs::MetadataExt::ino(&metadata), metadata.modified().ok()?))
    }
}

pub struct OwnSocket {
    path: PathBuf,
    identity: Option<Identity>,
}

impl OwnSocket {
    /// Replaces a dead socket but never a live one: two plugins that took turns at one resource
    /// would each hand out the same GPUs.
    pub async fn claim(path: &Path) -> io::Result<(Self, UnixListener)> {
        match UnixStream::connect(path).await {
            Ok(_) => {
                return Err(io::Error::other(
                    "another device plugin is serving it; remove that plugin from this node",
                ));
            }
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => {
                _ = fs::remove_file(path)
            }
            Err(_) => path.parent().map_or(Ok(()), fs::create_dir_all)?,
        }
        let listener = UnixListener::bind(path)?;
        Ok((Self { path: path.into(), identity: Identity::of(path) }, listener))
    }

    pub fn is_in_place(&self) -> bool {
        self.identity.is_some() && Identity::of(&self.path) == self.identity
    }
}

impl Drop for OwnSocket {
    fn drop(&mut self) {
        if self.is_in_place() {
            _ = fs::remove_file(&self.path);
        }
    }
}
