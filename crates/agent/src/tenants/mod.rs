//! The one thread that touches the tenants' folders, so that no disk and no tenant holds up the loop.

mod books;
mod folders;

use std::sync::mpsc;
use std::time::{Duration, Instant};

use gpuslice_core::tenancy::audit::Reading;
use gpuslice_core::tenancy::record::Record;
use gpuslice_core::tenancy::register::Preparation;
use gpuslice_ledger::settings::Overhead;
use tokio::sync::oneshot;
use tracing::warn;

use crate::inbox::{Inbox, Input};
pub use folders::Folders;

/// Half the time between samples.
const PROMPT: Duration = Duration::from_millis(450);

pub enum Order {
    /// The answer is the shim's file name, if the tenant has one.
    Prepare(Preparation, oneshot::Sender<Result<Option<String>, String>>),
    /// Turns a tenant's limits on or off.
    Enforce(String, Record, bool),
    SetOverhead(String, usize, Overhead),
    Remove(String),
    /// Each folder with its number of devices.
    Read(Vec<(String, usize)>, Instant),
}

pub struct Warden(mpsc::Sender<Order>);

impl Warden {
    pub fn spawn(folders: Folders, inbox: Inbox) -> std::io::Result<Self> {
        let (sender, orders) = mpsc::channel();
        let work = move || orders.into_iter().for_each(|order| carry_out(order, &folders, &inbox));
        std::thread::Builder::new().name("tenants".into()).spawn(work)?;
        Ok(Self(sender))
    }

    pub fn order(&self, order: Order) {
        _ = self.0.send(order);
    }

    /// The order is sent at once; awaiting the result waits for the folder.
    pub fn prepare(
        &self,
        preparation: Preparation,
    ) -> impl Future<Output = Result<Option<String>, String>> + use<> {
        let (reply, outcome) = oneshot::channel();
        self.order(Order::Prepare(preparation, reply));
        async { outcome.await.unwrap_or(Err("the agent is stopping".into())) }
    }
}

fn carry_out(order: Order, folders: &Folders, inbox: &Inbox) {
    let outcome = match order {
        Order::Prepare(preparation, reply) => {
            let prepared = folders.prepare(&preparation);
            _ = reply
                .send(prepared.as_ref().map(Clone::clone).map_err(|error| format!("{error:#}")));
            prepared.map(drop)
        }
        Order::Enforce(folder, record, enforcing) => folders.enforce(&folder, &record, enforcing),
        Order::SetOverhead(folder, device, overhead) => {
            folders.set_overhead(&folder, device, overhead)
        }
        Order::Remove(folder) => folders.remove(&folder),
        Order::Read(wanted, asked_at) => {
            let read = |(folder, devices): (String, usize)| {
                books::read(&folders.ledger(&folder), devices).map(|books| (folder, books))
            };
            let books = wanted.into_iter().filter_map(read).collect();
            inbox.send(Input::Ledgers(Reading { books, is_prompt: asked_at.elapsed() < PROMPT }));
            Ok(())
        }
    };
    if let Err(error) = outcome {
        warn!("{error:#}");
    }
}
