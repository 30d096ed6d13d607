//! Making MIG layouts. With no cluster there is no label, so the tests edit the default layout.

use rustix::process::Signal;
use serde_json::Value;

use crate::rig::*;

const MIXED: &str = "flags: {migStrategy: mixed}";
const FLAGS: &str = "--mig-config-file layouts --mig-config wanted";
const SMALL: &str = "nvidia.com/mig-1g.10gb";

/// One entry for each GPU: its instances, or none for MIG off.
fn want(node: &Node, gpus: &[Option<&str>]) {
    let selection = |(index, instances): (usize, &Option<&str>)| {
        let (is_on, instances) = (instances.is_some(), instances.unwrap_or_default());
        format!("{{devices: [{index}], mig-enabled: {is_on}, mig-devices: {{{instances}}}}}")
    };
    let selections = Vec::from_iter(gpus.iter().enumerate().map(selection)).join(", ");
    node.write("layouts", &format!("version: v1\nmig-configs: {{wanted: [{selections}]}}"));
}

async fn await_reason(node: &Node, reason: &str, words: &str) -> Value {
    node.status_when(|it| {
        it["mig"]["reason"] == reason && it["mig"]["message"].to_string().contains(words)
    })
    .await
}

async fn partitioning(gpus: &'static str, wanted: &[Option<&str>]) -> Node {
    let mut node = Node::without_agent(gpus, MIXED);
    want(&node, wanted);
    node.start(FLAGS);
    await_reason(&node, "MIGLayoutApplied", "").await;
    node
}

#[tokio::test]
async fn only_the_gpu_that_changes_is_withheld_and_it_waits_for_its_pod() {
    let node = partitioning("H100,H100:7g.80gb", &[None, Some("7g.80gb: 1")]).await;
    node.await_slots(GPU, 1, 1).await;
    node.admit("whole", 1).await;
    want(&node, &[Some("1g.10gb: 4, 3g.40gb: 1"), Some("7g.80gb: 1")]);
    node.await_slots(GPU, 1, 0).await;
    node.await_slots("nvidia.com/mig-7g.80gb", 1, 1).await;
    let status =
        await_reason(&node, "MIGLayoutPending", "GPU 0 changes once its pods have left").await;
    assert_eq!(status["labels"]["nvidia.com/mig.config.state"], "pending");
    assert_eq!(node.machine()["mig_changes"], 0);

    node.kubelet.finish("whole");
    node.await_slots(SMALL, 4, 4).await;
    node.await_slots(GPU, 0, 0).await;
    await_reason(&node, "MIGLayoutApplied", "").await;
    // The mode, and then five GPU instances with a compute instance each: nothing on GPU 1.
    assert_eq!(node.machine()["mig_changes"], 11);

    want(&node, &[None, None]);
    node.await_slots(GPU, 2, 2).await;
}

#[tokio::test]
async fn a_layout_that_one_gpu_cannot_take_changes_none() {
    let node = partitioning("H100,T4", &[None, None]).await;
    for (wanted, words) in [
        ([Some("1g.10gb: 7"), Some("")], "does not support MIG"),
        ([Some("4g.40gb: 1, 2g.20gb: 2"), None], "no room"),
        ([Some("1g.10gb: seven"), None], "how many"),
    ] {
        want(&node, &wanted);
        let status = await_reason(&node, "MIGLayoutRefused", words).await;
        assert_eq!(status["labels"]["nvidia.com/mig.config.state"], "failed");
        assert_eq!(status["resources"][GPU]["offered"], 2);
    }
    assert_eq!(node.machine()["mig_changes"], 0);
}

#[tokio::test]
async fn a_layout_that_the_config_would_not_offer_is_refused() {
    let node = partitioning("2xH100", &[None, None]).await;
    let mps = format!("flags: {{migStrategy: single, mpsRoot: {}}}\n", node.path("mps").display())
        + &sharing(2).replace("timeSlicing", "mps");
    node.edit("version: v1");
    node.status_when(|it| it["labels"]["nvidia.com/mig.strategy"].is_null()).await;
    want(&node, &[Some("1g.10gb: 7"), None]);
    for (config, words) in [
        ("version: v1", "offers none"),
        ("flags: {migStrategy: single}", "needs one profile"),
        (&mps, "MPS"),
    ] {
        node.edit(config);
        await_reason(&node, "MIGLayoutRefused", words).await;
    }
    assert_eq!(node.machine()["mig_changes"], 0);
}

#[tokio::test]
async fn a_lost_gpu_keeps_no_other_from_its_layout_or_from_service() {
    let mut node = partitioning("2xH100", &[None, None]).await;
    node.await_slots(GPU, 2, 2).await;
    node.stop(Signal::TERM).await;
    node.simctl("lose 1").unwrap();
    node.edit("flags: {migStrategy: single}");
    want(&node, &[Some("1g.10gb: 7"); 2]);
    node.start(FLAGS);
    node.await_slots(GPU, 8, 7).await;
    await_reason(&node, "MIGLayoutFailed", "GPU 1: it does not answer").await;
}

#[tokio::test]
async fn a_crash_halfway_is_resumed_and_a_reboot_brings_back_the_same_instances() {
    let mut node = partitioning("H100", &[None]).await;
    node.await_slots(GPU, 1, 1).await;
    node.simctl("fail-after 5").unwrap();
    want(&node, &[Some("1g.10gb: 7")]);
    node.kubelet.wait_until(|it| it.plugins.is_empty()).await.unwrap();
    node.stop(Signal::KILL).await;
    assert_eq!(node.machine()["gpus"][0]["instances"].as_array().unwrap().len(), 2);
    node.start(FLAGS);
    node.await_slots(SMALL, 7, 7).await;

    let (grant, _) = node.kubelet.admit("survivor", SMALL, 1).await.unwrap();
    node.stop(Signal::KILL).await;
    node.simctl("reboot").unwrap();
    assert_eq!(node.machine()["gpus"][0]["mig_mode"], false);
    node.start(FLAGS);
    node.await_slots(SMALL, 7, 7).await;
    assert!(node.kubelet.records().devices(SMALL).iter().any(|it| it.id == grant.ids[0]));
}

#[tokio::test]
async fn a_stray_process_is_waited_for_and_a_needed_reset_is_said() {
    let node = partitioning("A100-80:7g.80gb", &[Some("7g.80gb: 1")]).await;
    node.simctl("process 0 4000001 100 --instance 0").unwrap();
    node.simctl("need-reset 0").unwrap();
    want(&node, &[None]);
    await_reason(&node, "MIGLayoutPending", "a process that holds no slot").await;
    assert_eq!(node.machine()["mig_changes"], 0);

    node.simctl("exit 4000001").unwrap();
    await_reason(&node, "MIGResetNeeded", "nvidia-smi --gpu-reset -i 0").await;
    node.control("driver release").unwrap();
    node.simctl("reset 0").unwrap();
    node.control("driver resume").unwrap();
    node.await_slots(GPU, 1, 1).await;
    await_reason(&node, "MIGLayoutApplied", "").await;
}
