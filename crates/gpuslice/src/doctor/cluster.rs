//! What only the cluster's objects show.

use std::collections::{BTreeMap, BTreeSet};

use gpuslice_config::RESOURCE_PREFIX;
use serde_json::Value;

use super::Finding;
use crate::fleet::{Reply, items, text};

const PODS_NAMED: usize = 3;

#[derive(Default)]
pub struct Evidence {
    pub nodes: Vec<Value>,
    pub daemon_sets: Vec<Value>,
    pub pods: Vec<Value>,
    /// The namespaces that have a ConfigMap of each name that an agent mounts, if they can be listed.
    pub config_maps: BTreeMap<String, Option<Vec<String>>>,
}

pub fn config_map(agent: &Value) -> Option<&str> {
    items(agent, "/spec/volumes")
        .iter()
        .find(|volume| volume["name"] == "config")?
        .pointer("/configMap/name")?
        .as_str()
}

pub fn of_cluster(agents: &[Reply<Value>], evidence: &Evidence) -> Vec<Finding> {
    let mut findings = Vec::new();
    if agents.is_empty() {
        let fix = "Install the chart. If it is installed, check its DaemonSet's Events, nodeSelector, tolerations and runtimeClassName.";
        findings.push(Finding::problem("no_agent", "no gpuslice agent has a pod", fix));
    }
    findings.extend(misplaced_config_maps(agents, evidence));
    findings.extend(evidence.daemon_sets.iter().filter_map(other_plugin));
    findings.extend(agents.iter().flat_map(|agent| wrong_capacity(agent, &evidence.nodes)));
    findings.extend(stuck_pods(evidence));
    findings.extend(pods_without_runtime(agents, &evidence.pods));
    findings
}

fn misplaced_config_maps(agents: &[Reply<Value>], evidence: &Evidence) -> Vec<Finding> {
    let mounted = agents.iter().filter_map(|agent| {
        Some((config_map(&agent.pod)?, text(&agent.pod, "/metadata/namespace")))
    });
    let finding = |(name, home): (&str, &str)| match evidence.config_maps.get(name)?.as_deref()? {
        found if found.iter().any(|namespace| namespace == home) => None,
        [] => Some(Finding::problem(
            "no_config",
            format!("there is no ConfigMap `{name}`"),
            format!("Create it in {home}, or correct config.name."),
        )),
        found => Some(Finding::problem(
            "config_map_elsewhere",
            format!(
                "the ConfigMap `{name}` is in {}, but the agent runs in {home}",
                found.join(", ")
            ),
            format!("Create it in {home}, or install the chart in its namespace."),
        )),
    };
    mounted.collect::<BTreeSet<_>>().into_iter().filter_map(finding).collect()
}

fn other_plugin(set: &Value) -> Option<Finding> {
    // NVIDIA's image also holds feature discovery and the MPS daemon.
    let is_plugin = |container: &Value| {
        let program = container
            .pointer("/command/0")
            .and_then(Value::as_str)
            .unwrap_or("nvidia-device-plugin");
        text(container, "/name").contains("nvidia-device-plugin")
            || (text(container, "/image").contains("k8s-device-plugin")
                && program.ends_with("nvidia-device-plugin"))
    };
    let nodes = set["status"]["currentNumberScheduled"].as_u64().filter(|nodes| *nodes > 0)?;
    items(set, "/spec/template/spec/containers").iter().any(is_plugin).then(|| {
        let message = format!(
            "NVIDIA's device plugin runs on {nodes} nodes, as the DaemonSet {}",
            full_name(set)
        );
        Finding::warning(
            "other_plugin",
            message,
            "Remove it from every node that gpuslice should serve.",
        )
    })
}

/// Catches a plugin under any socket name that has taken the registration.
fn wrong_capacity(agent: &Reply<Value>, nodes: &[Value]) -> Vec<Finding> {
    let node = nodes.iter().find(|node| text(node, "/metadata/name") == agent.place);
    let Some((node, status)) =
        node.zip(agent.answer.as_ref().ok().filter(|status| status["ready"] == true))
    else {
        return Vec::new();
    };
    let finding = |(resource, slots): (&String, &Value)| {
        let listed: u64 = ["offered", "withheld", "draining", "faulty"]
            .iter()
            .filter_map(|state| slots[state].as_u64())
            .sum();
        let shown = node["status"]["capacity"][resource].as_str().unwrap_or("0");
        (shown != listed.to_string()).then(|| Finding {
            nodes: vec![agent.place.clone()],
            ..Finding::warning(
                "wrong_capacity",
                format!("the agent lists {listed} {resource}, but the Node shows {shown}"),
                "The Node lags by up to 10 seconds. If this lasts, another plugin serves the same resource; remove it.",
            )
        })
    };
    status["resources"].as_object().into_iter().flatten().filter_map(finding).collect()
}

fn full_name(object: &Value) -> String {
    format!("{}/{}", text(object, "/metadata/namespace"), text(object, "/metadata/name"))
}

fn gpu_resources(pod: &Value) -> impl Iterator<Item = &str> {
    let containers =
        items(pod, "/spec/containers").iter().chain(items(pod, "/spec/initContainers"));
    let limits =
        containers.filter_map(|container| container["resources"]["limits"].as_object()).flatten();
    limits
        .filter(|(name, count)| name.starts_with(RESOURCE_PREFIX) && *count != "0")
        .map(|(name, _)| name.as_str())
}

fn some_of(pods: &[&Value]) -> String {
    let named: Vec<_> = pods.iter().take(PODS_NAMED).map(|pod| full_name(pod)).collect();
    let more = pods.len().checked_sub(PODS_NAMED).filter(|more| *more > 0);
    named.join(", ") + &more.map(|more| format!(" and {more} more")).unwrap_or_default()
}

fn stuck_pods(evidence: &Evidence) -> Vec<Finding> {
    let capacities =
        evidence.nodes.iter().filter_map(|node| node["status"]["capacity"].as_object()).flatten();
    let offered: BTreeSet<&str> = capacities
        .filter(|(name, count)| name.starts_with(RESOURCE_PREFIX) && *count != "0")
        .map(|(name, _)| name.as_str())
        .collect();
    let (mut pending, mut failed) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    for pod in &evidence.pods {
        let Some(resource) = gpu_resources(pod).next() else { continue };
        let unschedulable =
            items(pod, "/status/conditions").iter().find(|it| it["reason"] == "Unschedulable");
        if let Some(condition) = unschedulable {
            pending
                .entry((resource, text(condition, "/message").contains(resource)))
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
                "Raise `replicas`, or free the idle holders that `gpuslice top --sort idle` shows."
                    .into(),
            )
        } else {
            (
                "not for want of slots".into(),
                "See `kubectl describe pod` for the scheduler's reason.".into(),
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

/// If the agent needs a runtime class to see the GPUs, so do the pods.
fn pods_without_runtime(agents: &[Reply<Value>], pods: &[Value]) -> Option<Finding> {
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn gpu_pod(resource: &str, status: Value) -> Value {
        json!({"spec": {"containers": [{"resources": {"limits": {resource: "1"}}}]}, "status": status})
    }

    #[test]
    fn a_sound_cluster_has_no_findings_and_each_fault_has_its_own() {
        let status = json!({"ready": true, "resources": {"nvidia.com/gpu.shared": {"offered": 4}}});
        let agents = [Reply {
            place: "n".into(),
            pod: json!({"spec": {"runtimeClassName": "nvidia"}}),
            answer: Ok(status),
        }];
        let node = |count: &str| json!({"metadata": {"name": "n"}, "status": {"capacity": {"nvidia.com/gpu.shared": count}}});
        assert!(
            of_cluster(&agents, &Evidence { nodes: vec![node("4")], ..Evidence::default() })
                .is_empty()
        );

        let set = |command: &str| {
            let spec = json!({"containers": [{"image": "k8s-device-plugin:v0.20.0", "command": [command]}]});
            json!({"spec": {"template": {"spec": spec}}, "status": {"currentNumberScheduled": 1}})
        };
        let evidence = Evidence {
            nodes: vec![node("1")],
            daemon_sets: vec![set("nvidia-device-plugin"), set("gpu-feature-discovery")],
            pods: vec![gpu_pod(
                "nvidia.com/gpu",
                json!({"conditions": [{"reason": "Unschedulable"}]}),
            )],
            ..Evidence::default()
        };
        let findings = of_cluster(&agents, &evidence);
        assert_eq!(
            Vec::from_iter(findings.iter().map(|it| it.check)),
            ["other_plugin", "wrong_capacity", "pods_pending", "no_runtime"]
        );
        assert!(findings[2].fix.contains("offer nvidia.com/gpu.shared"));
    }
}
