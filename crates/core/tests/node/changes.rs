use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const RENAMED: &str =
    "sharing: {timeSlicing: {renameByDefault: true, resources: [{name: gpu, replicas: 2}]}}";

#[test]
fn an_unwanted_slot_turns_unhealthy_before_it_leaves_the_list() {
    let mut rig = Rig::new(1, &sharing(3));
    rig.edit(&sharing(2));
    assert_eq!(rig.listed(GPU, false), ["G0::2"]);
    rig.pass(2);
    assert!(rig.listed(GPU, false).is_empty());
    assert_eq!(rig.allocate(GPU, &["G0::2"]), Err(Refusal::Unknown("G0::2".into())));
}

#[test]
fn holders_of_retired_slots_count_against_the_new_limit() {
    let mut rig = Rig::new(1, &sharing(4));
    rig.admit(4);
    rig.edit(&sharing(2));
    for (finished, free) in [("G0::0", 0), ("G0::1", 0), ("G0::2", 1), ("G0::3", 2)] {
        rig.finish(finished);
        assert_eq!(rig.free(GPU).len(), free, "after {finished}");
    }
}

#[test]
fn a_gpu_changes_name_or_turns_exclusive_only_once_it_is_empty() {
    for (config, resource, slots) in
        [("version: v1", GPU, 1), (RENAMED, "nvidia.com/gpu.shared", 2)]
    {
        let mut rig = Rig::new(2, &sharing(4));
        rig.admit(1);
        rig.edit(config);
        rig.pass(5);
        assert!(rig.free(resource).iter().all(|id| id.starts_with("G1")));
        assert!(rig.listed(GPU, false).contains(&"G0::0".to_owned()));
        rig.finish("G0::0");
        assert_eq!(rig.free(resource).len(), 2 * slots);
    }
}

#[test]
fn an_admission_in_flight_is_honoured_and_counted() {
    let mut rig = Rig::new(1, &sharing(4));
    rig.edit("version: v1");
    assert_eq!(rig.allocate(GPU, &["G0"]), Err(Refusal::NotOffered("G0".into())));
    assert!(rig.allocate(GPU, &["G0::3"]).is_ok());
    rig.pass(10);
    assert!(rig.free(GPU).is_empty());
}

#[test]
fn a_kubelet_that_says_nothing_frees_nothing() {
    let mut rig = Rig::new(1, &sharing(4));
    rig.admit(1);
    rig.edit("version: v1");
    let later = Duration::from_secs(3600);
    rig.node.kubelet_observed(Observation { began_at: later, listed: None, checkpointed: None });
    rig.node.advance(later);
    assert!(rig.free(GPU).is_empty());
}

#[test]
fn a_bad_config_keeps_the_last_good_one_across_restarts() {
    for bad in ["", "shareing: {}", &sharing(90_000_000)] {
        let mut rig = Rig::new(1, &sharing(4));
        rig.edit(bad);
        assert!(rig.notices()["ConfigRefused"].contains("last good"));
        let survey = Survey { gpus: gpus(1), ..Survey::default() };
        assert_eq!(Rig::start(survey, "first", bad, rig.node.remembered()).free(GPU).len(), 4);
        assert!(Rig::new(1, bad).node.advertised().is_empty());
    }
}

#[test]
fn sharing_never_goes_off_unannounced() {
    for (config, reason) in
        [("version: v1", "SharingOff"), (&sharing(4).replace("gpu", "gpus"), "SharingUnmatched")]
    {
        let mut rig = Rig::new(1, &sharing(4));
        rig.edit(config);
        rig.pass(2);
        assert_eq!(rig.free(GPU), ["G0"]);
        assert!(rig.notices().contains_key(reason));
    }
}

#[derive(Clone, Debug)]
enum Step {
    Edit { replicas: u32, rename: bool },
    Admit(prop::sample::Index),
    Finish(prop::sample::Index),
    Pass(u64),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        1 => (1..5u32, any::<bool>()).prop_map(|(replicas, rename)| Step::Edit { replicas, rename }),
        4 => any::<prop::sample::Index>().prop_map(Step::Admit),
        2 => any::<prop::sample::Index>().prop_map(Step::Finish),
        2 => (1..4u64).prop_map(Step::Pass),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_order_of_events_over_commits_or_drops_a_slot_in_use(steps in prop::collection::vec(step(), 0..60)) {
        let mut rig = Rig::new(2, &sharing(4));
        let mut limit = 4;
        let slots = |rig: &Rig, keep: fn(bool) -> bool| -> BTreeSet<Slot> {
            let lists = rig.node.advertised().into_iter();
            lists.flat_map(|(name, list)| list.into_iter().filter(|it| keep(it.healthy)).map(move |it| Slot::parse(name, &it.id))).collect()
        };
        for step in steps {
            let healthy = slots(&rig, |healthy| healthy);
            let free: Vec<_> = healthy.difference(&rig.held).cloned().collect();
            match &step {
                Step::Edit { replicas, rename } => {
                    limit = *replicas as usize;
                    rig.edit(&RENAMED.replace("true", &rename.to_string()).replace('2', &replicas.to_string()));
                }
                Step::Admit(pick) if !free.is_empty() => {
                    let slot = pick.get(&free);
                    prop_assert!(rig.allocate(&slot.resource, &[&slot.to_string()]).is_ok());
                    let together: Vec<_> = rig.held.iter().filter(|it| it.gpu == slot.gpu).collect();
                    prop_assert!(together.len() <= limit);
                    prop_assert!(together.iter().all(|it| it.resource == slot.resource && it.replica.is_some() == (limit > 1)));
                }
                Step::Finish(pick) if !rig.held.is_empty() => {
                    let held: Vec<_> = rig.held.iter().cloned().collect();
                    rig.held.remove(pick.get(&held));
                }
                Step::Pass(seconds) => rig.pass(*seconds),
                _ => {}
            }
            let listed = slots(&rig, |_| true);
            prop_assert!(rig.held.is_subset(&listed));
            prop_assert!(matches!(step, Step::Pass(_)) || healthy.is_subset(&listed));
        }
        rig.held.clear();
        rig.pass(6);
        prop_assert_eq!(slots(&rig, |healthy| healthy).len(), 2 * limit);
        prop_assert!(slots(&rig, |healthy| !healthy).is_empty());
    }
}
