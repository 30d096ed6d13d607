//! The loop's dealings with DRA's claims.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use gpuslice_config::Api;
use gpuslice_core::dra::Verdict;
use gpuslice_core::dra::claim::ClaimRef;
use gpuslice_core::notice::Notice;

use super::Agent;
use crate::cdi::claims::ClaimSpec;
use crate::dra::{DraDriver, Preparing, Progress};
use crate::tenants::Order;

/// The kubelet tries again more often than this.
const REFUSAL_SHOWN_FOR: Duration = Duration::from_secs(180);

pub struct Claims {
    /// Under the device plugin too, until earlier claims have been unprepared.
    pub driver: Option<DraDriver>,
    pub cdi_folder: PathBuf,
    pub has_every_pod: bool,
    /// The latest reason and its time, by the claim's name.
    pub refusals: BTreeMap<String, (String, Duration)>,
}

impl Agent {
    /// Returns whether there may be something new to publish.
    pub(super) fn prepare_claim(
        &mut self,
        Preparing { claim, allocation, has_spec, may_wait, reply }: Preparing,
    ) -> bool {
        let is_set_up = self.node.config().plan().is_some() && self.node.is_settled();
        let lacks_pod =
            allocation.is_some() && self.meter.directory.uses_of(&claim).next().is_none();
        if may_wait && (!is_set_up || lacks_pod) {
            _ = reply.send(Progress::Wait);
            return false;
        }
        let register = &mut self.tenancy.register;
        let (preparation, outdated) = match register.prepare_claim(
            &self.node,
            &self.meter.directory,
            &claim,
            allocation.as_ref(),
        ) {
            Verdict::Prepare(preparation, outdated) => (preparation, outdated),
            Verdict::Unknown => return reply.send(Progress::NeedsAllocation).is_err(),
            Verdict::Refuse(reason) => return reply.send(Progress::Done(Err(reason))).is_err(),
        };
        outdated.into_iter().for_each(|folder| self.remove_tenant(folder));
        self.claims.refusals.remove(&claim.to_string());
        self.observe_claims();
        let folder = self.tenancy.folder_on_host(&preparation.folder);
        let devices = self.node.claim_devices(&preparation.record, &folder, &self.exists());
        let is_whole = has_spec && allocation.is_none();
        let written = (!is_whole).then(|| self.prepare(*preparation));
        tokio::spawn(async move {
            let written = match written {
                Some(written) => written.await.map(drop),
                None => Ok(()),
            };
            _ = reply.send(Progress::Done(written.and(devices)));
        });
        true
    }

    pub(super) fn claim_refused(&mut self, claim: &ClaimRef, reason: String) {
        let earlier =
            self.claims.refusals.insert(claim.to_string(), (reason.clone(), self.clock.elapsed()));
        if earlier.is_none_or(|(earlier, _)| earlier != reason) {
            self.announce(Notice::warning(
                "ClaimRefused",
                format!("The claim {claim} is not prepared: {reason}"),
            ));
        }
    }

    pub(super) fn unprepare_claim(&mut self, claim: &ClaimRef) {
        self.claims.refusals.remove(&claim.to_string());
        if self.tenancy.register.forget(&claim.key()) {
            self.remove_tenant(claim.key());
        }
    }

    pub(super) fn remove_tenant(&mut self, folder: String) {
        if self.claims.driver.is_some() {
            ClaimSpec::new(&self.claims.cdi_folder, folder.clone()).remove();
        }
        self.tenancy.warden.order(Order::Remove(folder));
    }

    /// Returns whether the claims changed.
    pub(super) fn observe_claims(&mut self) -> bool {
        if self.claims.driver.is_none() {
            return false;
        }
        let (register, now) = (&mut self.tenancy.register, self.clock.elapsed());
        register.observe_claims(&mut self.meter.directory, self.claims.has_every_pod, now);
        self.claims.refusals.retain(|_, (_, at)| now < *at + REFUSAL_SHOWN_FOR);
        self.node.claims_changed(register.claims().cloned().collect())
    }

    /// Not at once after the last claim has gone, so that the kubelet gets its answer.
    pub(super) fn stop_idle_dra(&mut self) {
        if self.node.config().api() != Api::Dra && self.tenancy.register.claims().next().is_none() {
            drop(self.claims.driver.take().map(DraDriver::stop));
        }
    }

    pub(super) fn dra_problems(&self) -> Vec<String> {
        let problems = [
            self.claims.driver.as_ref().and_then(DraDriver::problem),
            self.cluster.as_ref().and_then(|cluster| cluster.slice_problem()),
        ];
        let is_serving = self.node.config().api() == Api::Dra && !self.node.gpus().is_empty();
        problems.into_iter().flatten().filter(|_| is_serving).collect()
    }
}
