use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use crate::rig::*;

#[test]
fn sim_exits_as_its_command_does() {
    let status = |script: &str| gpuslice("sim --gpus T4 -- sh -c").arg(script).status().unwrap();
    assert_eq!(status("exit 7").code(), Some(7));
    assert_eq!(status("kill -TERM $$").signal(), Some(15));
    assert_eq!(
        gpuslice("sim --gpus T4 -- no-such-program").output().unwrap().status.code(),
        Some(127)
    );
}

#[tokio::test]
async fn processes_under_sim_share_one_machine_that_is_removed_afterwards() {
    let script = r#"echo $GPUSLICE_SIM_DIR; "$0" simctl process 1 42 100; "$0" simctl lose 0; "$0" simctl show"#;
    let output = outcome(gpuslice("sim --gpus 2xT4 -- sh -c").args([script, BINARY])).unwrap();
    let [folder, _, first, second] = output.lines().collect::<Vec<_>>()[..] else {
        panic!("{output}")
    };
    assert!(first.ends_with("lost") && second.ends_with("42 (100 MiB)"), "{output}");
    eventually("the machine to be removed", || (!Path::new(folder).exists()).then_some(())).await;
}

#[test]
fn impossible_changes_and_folders_are_refused() {
    let simctl = |words: &str| {
        outcome(gpuslice("sim --gpus T4 --").args([BINARY, "simctl"]).args(words.split(' ')))
    };
    assert!(simctl("xid 1 79").unwrap_err().contains("no GPU 1"));
    assert!(simctl("process 0 42 15000").unwrap_err().contains("14848 MiB free"));
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("mine"), "").unwrap();
    let error =
        outcome(gpuslice("sim --gpus T4 --dir . -- true").current_dir(&folder)).unwrap_err();
    assert!(error.contains("other files"), "{error}");
}

#[test]
fn the_demo_admits_more_pods_than_gpus_and_says_that_it_is_simulated() {
    let output = outcome(&mut gpuslice("demo")).unwrap();
    assert_eq!(output.lines().filter(|line| line.ends_with("admitted")).count(), 7, "{output}");
    assert!(
        [
            "simulated",
            "pending",
            "0 of 4",
            "default/training-1/main",
            "7800 MiB",
            "no slot",
            "refused after 3584 MiB",
            "carries on",
            "service, latency"
        ]
        .iter()
        .all(|words| output.contains(words)),
        "{output}"
    );
}
