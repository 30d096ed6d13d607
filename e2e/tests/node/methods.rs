//! MIG, CDI and MPS.

use serde_json::{Value, json};

use crate::cluster::*;
use crate::limits::{ask, events, machine, start, workload};

fn choose_layout(name: &str) {
    run(&format!("kubectl label --overwrite node {NODE} nvidia.com/mig.config={name}"));
}

pub fn start_cuda_pod(name: &str) {
    let mut container = workload("main", 1, &[]);
    container["stdin"] = json!(true);
    start(name, json!({}), &[], container);
    await_phase(name, "Running");
}

#[test]
fn a_label_partitions_an_h100_for_twenty_one_pods() {
    let values = format!(
        "mig.partition=true,migStrategy=single,replicas=3,memory=limited,simulator.hostDir={}",
        machine()
    );
    let _release = Release::simulating("H100", &values);
    eventually((3, 3), || slots(GPU));
    start_pods(&["in-the-way"]);
    choose_layout("all-1g.10gb");
    eventually((json!("pending"), (3, 0)), || (label("mig.config.state"), slots(GPU)));
    await_phase("in-the-way", "Running");

    run("kubectl delete pod in-the-way");
    eventually((json!("success"), (21, 21)), || (label("mig.config.state"), slots(GPU)));
    assert_eq!(label("gpu.product"), "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb-SHARED");
    let names: Vec<_> = (0..20).map(|number| format!("pod-{number}")).collect();
    start_pods(&Vec::from_iter(names.iter().map(String::as_str)));
    start_cuda_pod("cuda");
    start_pending_pod("twenty-second");
    let devices = std::collections::BTreeSet::from_iter(names.iter().map(|it| visible_devices(it)));
    assert!(devices.len() == 7 && devices.iter().all(|it| it.starts_with("MIG-")), "{devices:?}");
    let memory: u32 = label("gpu.memory").as_str().unwrap().parse().unwrap();
    assert_eq!(ask("cuda", "total\ntake linear 4000"), format!("{} error 2", memory / 3));

    choose_layout("all-1g.5gb");
    eventually(json!("failed"), || label("mig.config.state"));
    await_event("MIGLayoutRefused", "no MIG profile");
    assert_eq!(slots(GPU), (21, 21));
}

#[test]
fn a_mixed_layout_evicts_if_told_and_gives_each_profile_its_resource() {
    let _release =
        Release::simulating("A100-40", "mig.partition=true,mig.evict=true,migStrategy=mixed");
    eventually((1, 1), || slots(GPU));
    start_pods(&["in-the-way"]);
    choose_layout("all-balanced");
    let resources = ["1g.5gb", "2g.10gb", "3g.20gb"].map(|it| format!("nvidia.com/mig-{it}"));
    eventually([(2, 2), (1, 1), (1, 1)], || resources.each_ref().map(|it| slots(it)));
    assert!(events("in-the-way").contains("GPUEvicted"));
    eventually(0, || slots(GPU).1);

    let mut both = pod("both", 0);
    both["spec"]["containers"][0]["resources"]["limits"] = json!({&resources[0]: 2});
    apply(&both).unwrap();
    assert_eq!(visible_devices("both").matches("MIG-").count(), 2);
    assert_eq!(label("mig-3g.20gb.count"), "1");
}

#[test]
fn containerd_applies_the_cdi_spec_named_either_way() {
    for strategy in ["cdi-annotations", "cdi-cri"] {
        let values = format!(
            "deviceListStrategy={strategy},gdsEnabled=true,replicas=4,memory=limited,simulator.hostDir={}",
            machine()
        );
        let _release = Release::simulating("T4", &values);
        eventually((4, 4), || slots(GPU));
        // With no volume and no variable of its own, only the spec can give it a driver.
        let mut bare = pod("bare", 1);
        bare["spec"]["containers"] = json!([{
            "name": "main", "image": "localhost/gpuslice:e2e", "command": ["gpuslice", "workload"], "stdin": true,
            "resources": {"limits": {GPU: 1}},
        }]);
        apply(&bare).unwrap();
        start_pods(&["shell"]);
        await_phase("bare", "Running");
        assert_eq!(ask("bare", "total\ntake linear 100"), "3712 ok", "{strategy}");
        assert_eq!(
            attempt("kubectl exec -i shell -- sh", "echo $GPUSLICE_SIM_GDS").unwrap(),
            "enabled"
        );
    }
}

#[test]
fn mps_clients_keep_their_daemon_through_an_upgrade_and_get_a_new_one_after_a_crash() {
    let release = Release::simulating(
        "T4",
        &format!("strategy=mps,replicas=4,simulator.hostDir={}", machine()),
    );
    eventually((4, 4), || slots(GPU));
    let mode = || {
        serde_json::from_str::<Value>(&release.exec("simctl show -o json")).unwrap()["gpus"][0]["compute_mode"].take()
    };
    let daemon = || {
        std::fs::read_to_string("/run/nvidia/mps/nvidia.com/gpu/pipe/nvidia-cuda-mps-control.pid")
            .unwrap_or_default()
    };

    assert_eq!((mode(), label("gpu.sharing-strategy")), (json!("exclusive-process"), json!("mps")));
    start_cuda_pod("first");
    let is_limited = || ask("first", "take linear 3000\ntake linear 1000") == "ok error 2";
    assert!(is_limited());
    assert_eq!(run("findmnt -no FSTYPE --mountpoint /run/nvidia/mps/shm"), "tmpfs");

    let first = daemon();
    release.upgrade("image.repository=localhost/next/gpuslice");
    assert_eq!(daemon(), first);

    kill_process(&first);
    eventually(true, || ![&first, ""].contains(&&*daemon()));
    eventually(true, is_limited);
    run("kubectl delete pods -n kube-system -l app.kubernetes.io/name=gpuslice-mps");
    await_event("GPUPaused", "mps");
    eventually((4, 4), || slots(GPU));
    start_cuda_pod("second");
    eventually(true, is_limited);

    run("kubectl delete pods --all");
    release.upgrade("strategy=time-slicing,mps.enabled=true");
    eventually((json!("false"), json!("default")), || (label("mps.capable"), mode()));
    assert!(!std::path::Path::new("/run/nvidia/mps/shm").exists());
}
