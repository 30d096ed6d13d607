//! Keeps the state file up to date without letting the disk hold up the kubelet.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use gpuslice_core::node::Remembered;
use gpuslice_core::notice::Notice;
use tokio::sync::watch;

use crate::inbox::{Inbox, Input};
use crate::state_folder::{OpenError, StateFolder};

/// A change is normally on disk before anyone is told of it, but never at more cost than this.
const PATIENCE: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub struct Keeper {
    wanted: watch::Sender<Remembered>,
    /// The last state that the writer has saved or failed to save.
    tried: watch::Receiver<Remembered>,
}

impl Keeper {
    /// Without a usable folder there is no keeper: serving GPUs matters more than remembering.
    pub fn start(path: &Path, inbox: &Inbox) -> Result<(Option<Self>, Remembered)> {
        let warn = |message: String| {
            inbox.send(Input::Notice(Notice::warning("StateUnavailable", message)))
        };
        let forgetful = |cause: String| {
            warn(format!("{cause}. Faults and the last good config will not survive a restart"));
            Ok((None, Remembered::default()))
        };
        let folder = match StateFolder::open(path) {
            Ok(folder) => folder,
            Err(error @ OpenError::InUse(_)) => return Err(error.into()),
            Err(error) => return forgetful(error.to_string()),
        };
        let remembered = match folder.load() {
            Ok(remembered) => remembered,
            Err(error) => {
                let Ok(aside) = folder.set_aside() else { return forgetful(format!("{error:#}")) };
                warn(format!(
                    "{error:#}. It is kept as {}, and the agent starts afresh",
                    aside.display()
                ));
                Remembered::default()
            }
        };
        let (wanted, changes) = watch::channel(remembered.clone());
        let (attempts, tried) = watch::channel(remembered.clone());
        tokio::spawn(write_changes(Arc::new(folder), changes, attempts, inbox.clone()));
        Ok((Some(Self { wanted, tried }), remembered))
    }

    pub async fn keep(&mut self, remembered: Remembered) {
        if *self.wanted.borrow() != remembered {
            self.wanted.send_replace(remembered.clone());
            _ = tokio::time::timeout(PATIENCE, self.tried.wait_for(|tried| *tried == remembered))
                .await;
        }
    }
}

async fn write_changes(
    folder: Arc<StateFolder>,
    mut changes: watch::Receiver<Remembered>,
    attempts: watch::Sender<Remembered>,
    inbox: Inbox,
) {
    let mut failing = false;
    loop {
        tokio::select! {
            changed = changes.changed() => if changed.is_err() { return },
            () = tokio::time::sleep(RETRY_INTERVAL), if failing => {}
        }
        let remembered = changes.borrow_and_update().clone();
        let (folder, copy) = (folder.clone(), remembered.clone());
        let saved = tokio::task::spawn_blocking(move || folder.save(&copy))
            .await
            .unwrap_or_else(|cause| Err(cause.into()));
        if let (Err(error), false) = (&saved, failing) {
            inbox.send(Input::Notice(Notice::warning("StateUnavailable", format!("{error:#}"))));
        }
        failing = saved.is_err();
        attempts.send_replace(remembered);
    }
}
