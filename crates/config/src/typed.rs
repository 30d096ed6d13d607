//! Builds the typed config from a checked tree, and finds the mistakes that span several keys.

use crate::check::{Checked, Value};
use crate::diagnostic::{Diagnostic, Report};
use crate::model::*;
use crate::shape::TIME_SLICES;

const RULES: &str = "sharing.timeSlicing.resources";
const MULTI_SLOT: &str = "gpuslice.multiSlot";
const LIST_STRATEGY: &str = "flags.plugin.deviceListStrategy";

/// Also says whether every rule and pattern was whole enough to keep.
pub fn build(tree: &Checked, report: &mut Report) -> (Config, bool) {
    let is = |path, word| tree.text(path) == Some(word);
    let on = |path| tree.bool(path).unwrap_or(false);
    let defaults = Driver::default();
    let (limits, time) = (limits(tree), time(tree));
    let config = Config {
        driver: Driver {
            fail_on_init_error: tree
                .bool("flags.failOnInitError")
                .unwrap_or(defaults.fail_on_init_error),
            container_root: tree
                .text("flags.plugin.containerDriverRoot")
                .map_or(defaults.container_root, Into::into),
        },
        mig_strategy: match tree.text("flags.migStrategy") {
            Some("single") => MigStrategy::Single,
            Some("mixed") => MigStrategy::Mixed,
            _ => MigStrategy::None,
        },
        mig_strategy_line: tree.at("flags.migStrategy").and_then(|it| it.line),
        gpu_patterns: tree.list("resources.gpus").iter().filter_map(pattern).collect(),
        time_slicing: TimeSlicing {
            rename_by_default: on("sharing.timeSlicing.renameByDefault"),
            fail_requests_greater_than_one: on("sharing.timeSlicing.failRequestsGreaterThanOne"),
            rules: tree.list(RULES).iter().filter_map(rule).collect(),
        },
        placement: Placement {
            packed: is("flags.plugin.sharedDevicesAllocationPolicy", "packed"),
            same_gpu: tree
                .text(MULTI_SLOT)
                .map_or(limits.are_enforced || time.mode == TimeMode::Fair, |it| it == "same-gpu"),
        },
        reports_memory_budgets: is("gpuslice.memory", "reported") || limits.are_enforced,
        limits,
        time,
        handover: handover(tree),
        labelling: Labelling {
            no_timestamp: on("flags.gfd.noTimestamp"),
            machine_type_file: tree.text("flags.gfd.machineTypeFile").map(Into::into),
        },
    };
    refuse_unsupported(tree, report);
    refuse_empty_lists(tree, report);
    check_rules(&config.time_slicing, report);
    warn_of_surprises(tree, &config, report);
    let has_every_rule = config.time_slicing.rules.len() == tree.list(RULES).len()
        && config.gpu_patterns.len() == tree.list("resources.gpus").len();
    (config, has_every_rule)
}

fn texts(tree: &Checked, path: &str) -> Vec<String> {
    let text = |item: &Checked| {
        if let Value::Text(text) = &item.value { Some(text.clone()) } else { None }
    };
    tree.list(path).iter().filter_map(text).collect()
}

fn time(tree: &Checked) -> Time {
    let slice =
        (0..).zip(TIME_SLICES).find(|(_, word)| tree.text("gpuslice.timeSlice") == Some(word));
    Time {
        mode: match tree.text("gpuslice.time") {
            Some("measured") => TimeMode::Measured,
            Some("fair") => TimeMode::Fair,
            _ => TimeMode::Driver,
        },
        latency_namespaces: texts(tree, "gpuslice.latencyNamespaces"),
        slice: slice.map(|(number, _)| number),
    }
}

fn limits(tree: &Checked) -> Limits {
    let are_enforced = tree.text("gpuslice.memory") == Some("limited");
    Limits {
        are_enforced,
        line: tree.at("gpuslice.memory").and_then(|it| it.line),
        evicts: are_enforced && tree.text("gpuslice.onViolation") == Some("evict"),
        device_memory_bytes: match tree.at("gpuslice.deviceMemory").map(|it| &it.value) {
            Some(Value::Bytes(bytes)) => Some(*bytes),
            _ => None,
        },
        opt_out_namespaces: texts(tree, "gpuslice.optOutNamespaces"),
    }
}

fn pattern(item: &Checked) -> Option<Pattern> {
    Some(Pattern {
        pattern: item.text("pattern")?.into(),
        name: item.text("name")?.into(),
        line: item.line,
    })
}

fn rule(item: &Checked) -> Option<Rule> {
    let &Checked { value: Value::Count(replicas), line: replicas_line } = item.at("replicas")?
    else {
        return None;
    };
    let devices = match item.at("devices").map(|devices| &devices.value) {
        None => Devices::All,
        Some(Value::Devices(devices)) => devices.clone(),
        Some(_) => return None,
    };
    let (name, rename) = (item.text("name")?.into(), item.text("rename").map(Into::into));
    Some(Rule { name, rename, devices, replicas, line: item.at("name")?.line, replicas_line })
}

fn list_strategies(tree: &Checked) -> impl Iterator<Item = (&str, Option<usize>)> {
    tree.list(LIST_STRATEGY).iter().filter_map(|item| match &item.value {
        Value::Text(strategy) => Some((strategy.as_str(), item.line)),
        _ => None,
    })
}

fn handover(tree: &Checked) -> Handover {
    let features = [
        ("flags.gdrcopyEnabled", "NVIDIA_GDRCOPY"),
        ("flags.gdsEnabled", "NVIDIA_GDS"),
        ("flags.mofedEnabled", "NVIDIA_MOFED"),
    ];
    let dev_root = tree.text("flags.nvidiaDevRoot").or(tree.text("flags.nvidiaDriverRoot"));
    Handover {
        volume_mounts: list_strategies(tree).any(|(strategy, _)| strategy == "volume-mounts"),
        by_index: tree.text("flags.plugin.deviceIDStrategy") == Some("index"),
        pass_device_specs: tree.bool("flags.plugin.passDeviceSpecs") == Some(true),
        dev_root: dev_root.unwrap_or_default().trim_end_matches('/').into(),
        features: features
            .iter()
            .filter(|(path, _)| tree.bool(path) == Some(true))
            .map(|(_, it)| *it)
            .collect(),
    }
}

fn refuse_unsupported(tree: &Checked, report: &mut Report) {
    let mut refuse = |line, what: String, help: &str| {
        report.error(Diagnostic::new(line, format!("{what} is not supported yet"), help));
    };
    if let Some(mps) = tree.at("sharing.mps") {
        refuse(
            mps.line,
            "`sharing.mps`".into(),
            "use `sharing.timeSlicing`, which takes the same keys",
        );
    }
    for (strategy, line) in
        list_strategies(tree).filter(|(strategy, _)| strategy.starts_with("cdi-"))
    {
        refuse(
            line,
            format!("`deviceListStrategy: {strategy}`"),
            "use `envvar` or `volume-mounts`",
        );
    }
    const DISCOVERY: &str = "flags.deviceDiscoveryStrategy";
    const CHANNELS: &str = "imex.channelIDs";
    if tree.text(DISCOVERY) == Some("tegra") {
        refuse(
            tree.at(DISCOVERY).and_then(|it| it.line),
            format!("`{DISCOVERY}: tegra`"),
            "use `auto` or `nvml`",
        );
    }
    if !tree.list(CHANNELS).is_empty() {
        refuse(tree.at(CHANNELS).and_then(|it| it.line), format!("`{CHANNELS}`"), "remove the key");
    }
}

fn refuse_empty_lists(tree: &Checked, report: &mut Report) {
    let lists = [
        (
            RULES,
            "add a rule with `name` and `replicas`, or remove `sharing` to serve GPUs unshared",
        ),
        (LIST_STRATEGY, "use `envvar` or `volume-mounts`"),
    ];
    for (path, help) in lists {
        if let Some(list) = tree.at(path).filter(|list| list.value == Value::List(Vec::new())) {
            report.error(Diagnostic::new(list.line, format!("`{path}` is empty"), help));
        }
    }
}

/// What is wrong on any hardware. Overlaps between lists of devices are left to the plan.
fn check_rules(sharing: &TimeSlicing, report: &mut Report) {
    let mut first_by_name = std::collections::BTreeMap::<&str, &Rule>::new();
    for rule in &sharing.rules {
        let offered = rule.offered_as(sharing.rename_by_default);
        if offered.len() > LONGEST_RESOURCE_NAME {
            let message = format!(
                "`renameByDefault` makes `{offered}`, over {LONGEST_RESOURCE_NAME} characters"
            );
            report.error(Diagnostic::new(
                rule.line,
                message,
                "shorten the name, or give the rule a `rename`",
            ));
        }
        match first_by_name.get(rule.name.as_str()) {
            Some(first) if first.devices == Devices::All || rule.devices == Devices::All => {
                let other = first
                    .line
                    .map_or("an earlier one".into(), |line| format!("the one on line {line}"));
                let message = format!("this rule for `{}` overlaps {other}", rule.name);
                report.error(Diagnostic::new(
                    rule.line,
                    message,
                    "remove one, or give each its own `devices` list",
                ));
            }
            Some(_) => {}
            None => _ = first_by_name.insert(&rule.name, rule),
        }
    }
}

fn warn_of_surprises(tree: &Checked, config: &Config, report: &mut Report) {
    let mut takes_effect = |line, key: &str| {
        let message = format!("`{key}` takes effect here, though NVIDIA's plugin ignores it");
        report.warn(Diagnostic::new(line, message, "remove it to get what that plugin gives"));
    };
    if let Some(first) = config.gpu_patterns.iter().find(|pattern| pattern.name != DEFAULT_RESOURCE)
    {
        takes_effect(first.line, "resources.gpus");
    }
    for key in ["rename", "devices"] {
        let mut values = tree.list(RULES).iter().filter_map(|rule| rule.at(key));
        if let Some(first) = values.find(|it| it.value != Value::Devices(Devices::All)) {
            takes_effect(first.line, key);
        }
    }
    let TimeSlicing { fail_requests_greater_than_one, rules, .. } = &config.time_slicing;
    let grants_several = !fail_requests_greater_than_one && rules.iter().any(|it| it.replicas > 1);
    if config.placement.same_gpu && grants_several && tree.at(MULTI_SLOT).is_none() {
        let (cause, line) = match config.limits.are_enforced {
            true => ("memory: limited", config.limits.line),
            false => ("time: fair", tree.at("gpuslice.time").and_then(|it| it.line)),
        };
        let message =
            format!("with `{cause}`, a container's several slots go to one GPU by default");
        let help =
            "set `gpuslice.multiSlot` to `same-gpu`, or to `distinct-gpus` to keep them apart";
        report.warn(Diagnostic::new(line, message, help));
    }
    if tree.text("gpuslice.onViolation") == Some("evict") && !config.limits.evicts {
        let line = tree.at("gpuslice.onViolation").and_then(|it| it.line);
        report.warn(Diagnostic::new(
            line,
            "`onViolation: evict` has no effect",
            "it needs `memory: limited`",
        ));
    }
    if let Some(sharing) = tree.at("sharing").filter(|sharing| **sharing == Checked::empty()) {
        let help = "add `timeSlicing` below it, or remove it";
        report.warn(Diagnostic::new(sharing.line, "`sharing` is empty, so no GPU is shared", help));
    }
    for path in [
        "flags.useNodeFeatureAPI",
        "flags.gfd.oneshot",
        "flags.gfd.sleepInterval",
        "flags.gfd.outputFile",
    ] {
        if let Some(setting) = tree.at(path) {
            let help = "the agent writes labels straight to the Node whenever they change";
            report.warn(Diagnostic::new(setting.line, format!("`{path}` has no effect"), help));
        }
    }
}
