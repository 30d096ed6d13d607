//! What users' GPU pods show.

use std::collections::{BTreeMap, BTreeSet};

use gpuslice_config::RESOURCE_PREFIX;
use serde_json::Value;

use super::Finding;
use super::cluster::{Evidence, full_name};
use crate::fleet::{Reply, items, text};
use crate::terminal::first_few;

const PODS_NAMED: usize = 3;

/// The GPU resources that a map of quantities has any of.
fn gpu_names(quantities: &Value) -> impl Iterator<Item = &str> {
    let all = quantities.as_object().into_iter().flatten();
    all.filter(|(name, count)| name.starts_with(RESOURCE_PREFIX) && *count != "0")
        .map(|(name, _)| name.as_str())
}

fn gpu_resources(pod: &Value) -> impl Iterator<Item = &str> {
    let containers =
        items(pod, "/spec/containers").iter().chain(items(pod, "/spec/initContainers"));
    containers.flat_map(|container| gpu_names(&container["resources"]["limits"]))
}

fn some_of(pods: &[&Value]) -> String {
    first_few(&Vec::from_iter(pods.iter().map(|pod| full_name(pod))), PODS_NAMED)
}

fn unschedulable(pod: &Value) -> Option<&Value> {
    items(pod, "/status/conditions").iter().find(|condition| condition["reason"] == "Unschedulable")
}

pub fn stuck(evidence: &Evidence) -> Vec<Finding> {
    let offered: BTreeSet<&str> =
        evidence.nodes.iter().flat_map(|node| gpu_names(&node["status"]["capacity"])).collect();
    let (mut pending, mut failed) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    for pod in &evidence.pods {
        let Some(resource) = gpu_resources(pod).next() else { continue };
        if let Some(condition) = unschedulable(pod) {
            pending
                .entry((
                    resource,
                    text(condition, "/message").contains(&format!("Insufficient {resource}")),
                ))
                .or_default()
                .push(pod);
        } else if pod["status"]["reason"] == "UnexpectedAdmissionError"
            || text(pod, "/status/reason").starts_with("OutOfnvidia")
        {
            failed
                .entry(text(pod, "/status/message").contains("maximum request size"))
                .or_default()
                .push(pod);
        }
    }
    let pending = pending.into_iter().map(|((resource, lacks_slots), pods)| {
        let said = unschedulable(pods[0]).map_or("", |condition| text(condition, "/message"));
        let (why, fix) = if !evidence.nodes.is_empty() && !offered.contains(resource) {
            let others = if offered.is_empty() {
                "nothing".into()
            } else {
                Vec::from_iter(offered.iter().copied()).join(", ")
            };
            (
                format!("no node offers {resource}"),
                format!(
                    "The nodes offer {others}. Change the pods' limits, or the config's names."
                ),
            )
        } else if lacks_slots {
            (
                format!("too few {resource} are free"),
                format!("Raise `replicas`, free the idle holders that `gpuslice top --sort idle` shows, or ask for fewer. The scheduler says: {said}"),
            )
        } else {
            (
                "not for want of slots".into(),
                format!("Change the pod or the nodes to suit the scheduler, which says: {said}"),
            )
        };
        Finding::problem("pods_pending", format!("pending, {why}: {}", some_of(&pods)), fix)
    });
    let failed = failed.into_iter().map(|(asked_for_several, pods)| {
        let (why, fix) = match asked_for_several {
            true => ("they ask for more than one slot", "Ask for 1, or turn off failRequestsGreaterThanOne. The chart's admissionPolicy refuses them sooner."),
            false => (text(pods[0], "/status/message"), "They came while the agent was down or their slot was out of service. Delete them and create them again."),
        };
        Finding::problem("pods_failed", format!("failed at admission ({why}): {}", some_of(&pods)), fix)
    });
    pending.chain(failed).collect()
}

pub fn without_claims(agents: &[Reply<Value>], pods: &[Value]) -> Option<Finding> {
    let gpus =
        agents.iter().flat_map(|agent| &agent.answer).filter(|status| status["api"] == "dra");
    let gpus: Vec<_> = gpus.flat_map(|status| items(status, "/gpus")).collect();
    let waits = |pod: &&Value| {
        unschedulable(pod).is_some_and(|it| text(it, "/message").to_lowercase().contains("claim"))
    };
    let pods: Vec<_> = pods
        .iter()
        .filter(|pod| !items(pod, "/spec/resourceClaims").is_empty())
        .filter(waits)
        .collect();
    let said = text(unschedulable(pods.first().filter(|_| !gpus.is_empty())?)?, "/message");
    let free_mib = |gpu: &&Value| {
        let number = |it: &Value| it.as_u64().unwrap_or(0);
        let claimed: u64 = items(gpu, "/claims").iter().map(|it| number(&it["memory_bytes"])).sum();
        let has_slot = number(&gpu["slots"]["offered"]) > number(&gpu["slots"]["held"]);
        has_slot.then(|| {
            (number(&gpu["memory_per_slot_bytes"]) * number(&gpu["replicas"]))
                .saturating_sub(claimed)
                >> 20
        })
    };
    let room =
        gpus.iter().filter_map(free_mib).max().map_or("No GPU has a free slot".into(), |mib| {
            format!("The most that one GPU has free is {mib} MiB")
        });
    Some(Finding::problem(
        "claims_pending",
        format!("pending, for want of their claims: {}", some_of(&pods)),
        format!("{room}. Check the claims' selectors and amounts. The scheduler says: {said}"),
    ))
}

/// If the agent needs a runtime class to see the GPUs, so do the pods.
pub fn without_runtime(agents: &[Reply<Value>], pods: &[Value]) -> Option<Finding> {
    let class = agents
        .iter()
        .map(|agent| text(&agent.pod, "/spec/runtimeClassName"))
        .find(|class| !class.is_empty())?;
    let lacks_it = |pod: &&Value| {
        gpu_resources(pod).next().is_some() && text(pod, "/spec/runtimeClassName").is_empty()
    };
    let pods: Vec<_> = pods.iter().filter(lacks_it).collect();
    (!pods.is_empty()).then(|| {
        let message = format!(
            "the agent uses the runtime class `{class}`, and these GPU pods use none: {}",
            some_of(&pods)
        );
        Finding::warning(
            "no_runtime",
            message,
            format!(
                "Unless that runtime is the nodes' default, give them `runtimeClassName: {class}`."
            ),
        )
    })
}
