//! Which resource, and how many slots, a config gives each device.

mod naming;

use std::collections::{BTreeMap, BTreeSet};

use gpuslice_config::{
    Api, Config, DeviceRef, Devices, Diagnostic, Method, Overrides, Profile, Report, Requests,
    Rule, closest, quote,
};

use crate::hardware::Gpu;
pub use naming::mig_name;

/// The largest gRPC message that the kubelet accepts.
const LARGEST_DEVICE_LIST: u64 = 4 << 20;
/// A listed device less its ID: field tags, lengths, `Unhealthy` and one NUMA node.
pub const LIST_BYTES_PER_DEVICE: u64 = 21;
const MOST_ADVISABLE_SLOTS: u32 = 48;
/// These drive a workstation's screen.
const DISPLAY_MODELS: [&str; 2] = ["DGX Display", "NVIDIA DGX Display"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    pub resource: String,
    pub replicas: u32,
    /// Whether the sharing rule changed the resource's name.
    pub renamed: bool,
    /// None if it is not shared.
    pub method: Option<Method>,
    /// Whether a container that asks for several slots is refused.
    pub only_one: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub config: Config,
    /// By GPU UUID. A GPU that is absent is not offered.
    pub offers: BTreeMap<String, Offer>,
    pub report: Report,
    /// Set when there are sharing rules and none matches. One config often covers unlike nodes,
    /// so the agent goes on; `gpuslice plan` was told the hardware, so it refuses.
    pub unmatched: Vec<Diagnostic>,
    /// The GPUs that are left out because their memory is to be limited and is not known. The agent
    /// goes on with the others, and `gpuslice plan` refuses.
    pub unbudgeted: Vec<Diagnostic>,
    /// Set if the GPUs are partitioned in a way that the config cannot offer. It is among the errors.
    pub has_clash: bool,
}

impl Plan {
    /// `changing` holds the GPUs that are about to be partitioned, or do not answer.
    pub fn new(
        profile: &Profile,
        overrides: &Overrides,
        gpus: &[Gpu],
        changing: &BTreeSet<String>,
    ) -> Self {
        let parsed = gpuslice_config::parse(profile, overrides);
        let mut plan = Self::for_config(parsed.config, gpus);
        if let Some(clash) = naming::clash(&plan.config, gpus, changing) {
            (plan.offers, plan.has_clash) = (BTreeMap::new(), true);
            plan.report.error(clash);
        }
        if !parsed.has_every_rule {
            plan.unmatched.clear();
        }
        plan.report.merge(parsed.report);
        plan
    }

    fn for_config(config: Config, gpus: &[Gpu]) -> Self {
        let mut report = Report::default();
        let named = naming::named(&config, gpus, &mut report);
        let rules = &config.rules;
        let mut rule_of = BTreeMap::new();
        let mut unmatched = Vec::new();
        for rule in rules {
            let matched = matching(rule, &named, gpus, &mut report);
            if matched.is_empty() {
                unmatched.push(matches_nothing(rule, &named));
            }
            for gpu in matched {
                if let Some(earlier) = rule_of.insert(gpu.uuid.as_str(), rule) {
                    refuse_overlap(earlier, rule, gpu, &mut report);
                }
            }
        }
        if unmatched.len() < rules.len() {
            unmatched.drain(..).for_each(|warning| report.warn(warning));
        }

        let offer = |(gpu, name): &(&Gpu, String)| {
            let rule = rule_of.get(gpu.uuid.as_str());
            let resource = rule.map_or(name.clone(), |rule| rule.offered_as());
            let sharing = rule.filter(|rule| rule.replicas > 1);
            let offer = Offer {
                renamed: resource != *name,
                resource,
                replicas: sharing.map_or(1, |rule| rule.replicas),
                method: sharing.map(|rule| rule.method),
                only_one: sharing.is_some_and(|rule| match rule.requests {
                    Requests::Any => false,
                    Requests::One => true,
                    Requests::OneAmongDevices => named.len() > 1,
                }),
            };
            (gpu.uuid.clone(), offer)
        };
        let offers = named.iter().map(offer).collect();
        check_sizes(&offers, &rule_of, &mut report);
        check_mps(gpus, &offers, &rule_of, &mut report);
        let mut plan = Self { config, offers, report, unmatched, ..Self::default() };
        plan.leave_out_unbudgeted(gpus);
        plan
    }

    fn leave_out_unbudgeted(&mut self, gpus: &[Gpu]) {
        for gpu in gpus.iter().filter(|_| self.config.limits.are_enforced) {
            let is_shared = self.offers.get(&gpu.uuid).is_some_and(|offer| offer.replicas > 1);
            if is_shared && self.usable_bytes(gpu).is_none() {
                self.offers.remove(&gpu.uuid);
                let message = format!(
                    "GPU {} ({}) does not say how much memory it has, so that cannot be limited",
                    gpu.index,
                    quote(&gpu.product)
                );
                let help = "give the total to divide as `gpuslice.deviceMemory`, such as 96Gi";
                self.unbudgeted.push(Diagnostic::new(self.config.limits.line, message, help));
            }
        }
        if !self.shares_anything() {
            self.unbudgeted.drain(..).for_each(|error| self.report.error(error));
        }
    }

    /// The memory that a GPU's slots divide.
    pub fn usable_bytes(&self, gpu: &Gpu) -> Option<u64> {
        gpu.usable_bytes().or(self.config.limits.device_memory_bytes)
    }

    /// What so many of a GPU's `replicas` slots give.
    pub fn budget(&self, gpu: &Gpu, slots: u32, replicas: u32) -> Option<u64> {
        let whole = u128::from(self.usable_bytes(gpu)?) * u128::from(slots.min(replicas));
        whole.checked_div(replicas.into())?.try_into().ok()
    }

    /// Whether containers of this resource get the shim.
    pub fn injects_into(&self, resource: &str) -> bool {
        let mut offers = self.offers.values();
        self.config.needs_shim() && offers.any(|it| it.resource == resource && it.replicas > 1)
    }

    /// What the kubelet knows an offer's slots by.
    pub fn listed_as<'a>(&self, offer: &'a Offer) -> &'a str {
        if self.config.api == Api::Dra { crate::dra::DRIVER } else { &offer.resource }
    }

    /// Slots by resource name.
    pub fn resources(&self) -> BTreeMap<&str, u64> {
        let mut totals = BTreeMap::new();
        for offer in self.offers.values() {
            *totals.entry(self.listed_as(offer)).or_default() += u64::from(offer.replicas);
        }
        totals
    }

    pub fn shares_anything(&self) -> bool {
        self.offers.values().any(|offer| offer.replicas > 1)
    }
}

pub fn is_display(gpu: &Gpu) -> bool {
    DISPLAY_MODELS.contains(&gpu.product.as_str())
}

fn matching<'a>(
    rule: &Rule,
    named: &[(&'a Gpu, String)],
    all: &[Gpu],
    report: &mut Report,
) -> Vec<&'a Gpu> {
    let candidates = named.iter().filter(|(_, name)| *name == rule.name).map(|(gpu, _)| *gpu);
    let listed = match &rule.devices {
        Devices::All => return candidates.collect(),
        Devices::First(count) => {
            // A GPU too broken to identify keeps its place, or the rule would pass to a neighbour.
            let unidentified_before = |gpu: &Gpu| {
                (0..gpu.index).filter(|index| all.iter().all(|it| it.index != *index)).count()
            };
            let first = candidates
                .enumerate()
                .filter(|(place, gpu)| place + unidentified_before(gpu) < *count as usize);
            return first.map(|(_, gpu)| gpu).collect();
        }
        Devices::Listed(listed) => listed,
    };
    let is = |device: &DeviceRef, gpu: &Gpu| match device {
        DeviceRef::Index(index) => *index == gpu.index,
        DeviceRef::Uuid(uuid) => uuid.eq_ignore_ascii_case(gpu.card()),
        DeviceRef::Mig(id) => id.eq_ignore_ascii_case(&gpu.uuid) || *id == gpu.place(),
    };
    let matched: Vec<_> =
        candidates.filter(|gpu| listed.iter().any(|device| is(device, gpu))).collect();
    if !matched.is_empty() {
        for absent in listed.iter().filter(|device| !matched.iter().any(|gpu| is(device, gpu))) {
            let message = format!("`devices` lists {absent}, which is not a `{}` here", rule.name);
            report.warn(Diagnostic::new(
                rule.line,
                message,
                "ignore this if it is meant for other nodes",
            ));
        }
    }
    matched
}

fn matches_nothing(rule: &Rule, named: &[(&Gpu, String)]) -> Diagnostic {
    let mut present = BTreeMap::<&str, Vec<String>>::new();
    for (gpu, name) in named {
        let kind = gpu.instance.as_ref().map_or(&gpu.product, |instance| &instance.profile);
        present.entry(name).or_default().push(format!("{} ({})", gpu.place(), quote(kind)));
    }
    let listing: Vec<_> =
        present.iter().map(|(name, gpus)| format!("`{name}` on GPU {}", gpus.join(", "))).collect();
    let here = if listing.is_empty() { "no GPU to offer".to_owned() } else { listing.join("; ") };
    let help = match closest(&rule.name, present.keys().copied()) {
        Some(near) if near == rule.name => format!("check `devices`: this node has {here}"),
        Some(near) => format!("did you mean `{near}`?"),
        None => format!("this node has {here}"),
    };
    Diagnostic::new(
        rule.line,
        format!("the sharing rule for `{}` matches no device", rule.name),
        help,
    )
}

fn refuse_overlap(earlier: &Rule, later: &Rule, gpu: &Gpu, report: &mut Report) {
    // A rule for every device overlaps on any hardware, which reading the config has reported.
    if earlier.devices != Devices::All && later.devices != Devices::All {
        let other =
            earlier.line.map_or("an earlier one".into(), |line| format!("the one on line {line}"));
        let message = format!("this rule overlaps {other}: both match GPU {}", gpu.place());
        report.error(Diagnostic::new(
            later.line,
            message,
            "list each GPU under `devices` in one rule only",
        ));
    }
}

fn check_mps(
    gpus: &[Gpu],
    offers: &BTreeMap<String, Offer>,
    rule_of: &BTreeMap<&str, &Rule>,
    report: &mut Report,
) {
    for gpu in gpus {
        let offer = offers.get(&gpu.uuid).filter(|offer| offer.method == Some(Method::Mps));
        let Some((offer, rule)) = offer.zip(rule_of.get(&*gpu.uuid)) else { continue };
        let most = if gpu.compute_capability.is_some_and(|it| it < (7, 0)) { 16 } else { 48 };
        let is_unlike =
            |other: &Offer| other.resource == offer.resource && other.method != offer.method;
        let (line, message, help) = if gpu.instance.is_some() {
            let message = format!("MPS cannot share the MIG instances of GPU {}", gpu.index);
            (rule.line, message, "share them by `timeSlicing`, or turn MIG off")
        } else if offer.replicas > most {
            let message = format!(
                "MPS serves at most {most} clients on a {}, not {}",
                quote(&gpu.product),
                offer.replicas
            );
            (rule.replicas_line, message, "lower `replicas`, or share by `timeSlicing`")
        } else if offers.values().any(is_unlike) {
            let message = format!(
                "`{}` is shared by MPS on some GPUs here and not on others",
                offer.resource
            );
            (rule.line, message, "a client sees only its daemon's GPUs; give the rule a `rename`")
        } else {
            continue;
        };
        report.error(Diagnostic::new(line, message, help));
    }
}

fn check_sizes(
    offers: &BTreeMap<String, Offer>,
    rule_of: &BTreeMap<&str, &Rule>,
    report: &mut Report,
) {
    let mut by_resource = BTreeMap::<&str, Vec<(&String, u32)>>::new();
    for (uuid, offer) in offers {
        by_resource.entry(&offer.resource).or_default().push((uuid, offer.replicas));
    }
    let line_of = |uuid: &str| rule_of.get(uuid).and_then(|rule| rule.replicas_line);
    for (resource, gpus) in by_resource {
        let Some(&(densest, most)) = gpus.iter().max_by_key(|(_, replicas)| replicas) else {
            continue;
        };
        let bytes: u64 =
            gpus.iter().map(|(uuid, replicas)| device_list_bytes(uuid, *replicas)).sum();
        if bytes > LARGEST_DEVICE_LIST {
            let message = format!(
                "`replicas: {most}` makes the device list of `{resource}` {bytes} bytes, past the kubelet's 4 MiB"
            );
            let help = format!(
                "lower `replicas`; more than {MOST_ADVISABLE_SLOTS} a GPU is rarely of use"
            );
            report.error(Diagnostic::new(line_of(densest), message, help));
            continue;
        }
        for (uuid, replicas) in gpus.iter().filter(|(_, replicas)| *replicas > MOST_ADVISABLE_SLOTS)
        {
            let message =
                format!("{replicas} slots on one GPU is more than {MOST_ADVISABLE_SLOTS}");
            let help =
                "every busy pod takes GPU memory and a turn; lower `replicas` unless most are idle";
            report.warn(Diagnostic::new(line_of(uuid), message, help));
        }
        if most > 1 && gpus.iter().any(|(_, replicas)| *replicas == 1) {
            let message =
                format!("`{resource}` is a slot on some GPUs here and a whole GPU on others");
            let help = "pods cannot choose between them; give the rule a `rename`";
            report.warn(Diagnostic::new(line_of(densest), message, help));
        }
    }
}

/// The most that one GPU's slots take in a ListAndWatch message, found without building them.
pub fn device_list_bytes(uuid: &str, replicas: u32) -> u64 {
    let (replicas, bare) = (u64::from(replicas), LIST_BYTES_PER_DEVICE + uuid.len() as u64);
    if replicas == 1 {
        return bare;
    }
    let further_digits: u64 = (1..10).map(|power| replicas.saturating_sub(10u64.pow(power))).sum();
    replicas * (bare + "::0".len() as u64) + further_digits
}
