//! The hardware SPEC, through to the devices that `gpuslice plan` makes of it.

use std::collections::BTreeSet;

use gpuslice_sim::spec::Spec;

pub fn check(bytes: &[u8]) {
    let Ok(spec) = String::from_utf8_lossy(bytes).parse::<Spec>() else { return };
    assert!((1..=64).contains(&spec.cards.len()));
    // A machine's folder keeps this text, and every process reads it back.
    assert_eq!(spec.to_string().parse().as_ref(), Ok(&spec));
    for card in &spec.cards {
        let mut taken = BTreeSet::new();
        let mut slices =
            card.mig_instances.iter().flat_map(|it| it.start..it.start + it.profile.size);
        assert!(slices.all(|slice| taken.insert(slice)), "instances overlap");
    }
    let devices = super::preview::devices(&spec, None).unwrap();
    assert_eq!(BTreeSet::from_iter(devices.iter().map(|it| &it.uuid)).len(), devices.len());
}
