use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use gpuslice_config::{Diagnostic, Overrides, Raw, Report, Selection, Source, quote};
use gpuslice_core::hardware::{Gpu, MIB, Memory, Mig};
use gpuslice_core::labels;
use gpuslice_core::plan::Plan;
use gpuslice_sim::models::Model;
use gpuslice_sim::spec::{Card, Spec};
use serde_json::json;

use crate::config_flags::ConfigFlags;
use crate::terminal::{complain, say, say_json, table};

#[derive(clap::Args)]
pub struct Args {
    /// A config, a whole ConfigMap, or a folder of profiles; - reads standard input
    file: PathBuf,
    /// The hardware, as a comma list of [Nx]MODEL: 8xH100, or T4,L40S
    #[arg(long, value_name = "SPEC")]
    gpus: Spec,
    #[arg(short, long, default_value = "table", value_parser = ["table", "json"], value_name = "FORMAT")]
    output: String,
    #[arg(long, hide = true)]
    mig_config_file: Option<PathBuf>,
    #[arg(long, hide = true)]
    mig_config: Option<String>,
    #[command(flatten)]
    config: ConfigFlags,
}

pub fn run(args: Args) -> Result<ExitCode> {
    ensure!(
        args.mig_config_file.is_none() && args.mig_config.is_none(),
        "MIG layouts are not supported yet"
    );
    let (overrides, selection) = args.config.resolve()?;
    let gpus: Vec<Gpu> = args.gpus.cards.iter().map(describe).collect();
    let path = if args.file == Path::new("-") { "/dev/stdin".into() } else { args.file };
    let (profile, plan) =
        evaluate(&path, &overrides, &selection, &gpus).unwrap_or_else(|problem| {
            (
                None,
                Plan {
                    report: Report { errors: vec![problem], warnings: Vec::new() },
                    ..Plan::default()
                },
            )
        });

    let Report { errors, warnings } = &plan.report;
    let file =
        profile.as_ref().filter(|_| path.is_dir()).map_or(path.clone(), |name| path.join(name));
    warnings.iter().for_each(|warning| complain(&render("warning", &file, warning)));
    errors.iter().for_each(|error| complain(&render("error", &file, error)));
    match (args.output.as_str(), errors.is_empty()) {
        ("json", true) => say_json(&json!({
            "resources": plan.resources(),
            "labels": labels::of_plan(&plan, &gpus),
            "warnings": warnings.iter().map(ToString::to_string).collect::<Vec<_>>(),
        }))?,
        ("json", false) => say_json(&json!({"errors": errors}))?,
        (_, true) => say(&summary(profile.as_deref(), &plan, &gpus))?,
        (_, false) => {}
    }
    Ok(if errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The chosen profile's name, and its plan.
fn evaluate(
    path: &Path,
    overrides: &Overrides,
    selection: &Selection,
    gpus: &[Gpu],
) -> Result<(Option<String>, Plan), Diagnostic> {
    let source = Source::new(&Raw::read(path)?)?;
    let profile = source.select(selection)?;
    let mut plan = Plan::new(&profile, overrides, gpus);
    plan.unmatched.drain(..).chain(plan.unbudgeted.drain(..)).for_each(|it| plan.report.error(it));
    source.ignored_selection(selection).into_iter().for_each(|warning| plan.report.warn(warning));
    if let Source::Profiles(profiles) = &source {
        for (name, other) in
            profiles.iter().filter(|(name, _)| Some(*name) != profile.name.as_ref())
        {
            if !other.as_ref().is_ok_and(|other| {
                gpuslice_config::parse(other, overrides).report.errors.is_empty()
            }) {
                let message = format!("the profile {} would be refused", quote(name));
                plan.report.warn(Diagnostic::new(
                    None,
                    message,
                    "choose it with --profile to see why",
                ));
            }
        }
    }
    Ok((profile.name, plan))
}

fn describe(card: &Card) -> Gpu {
    Gpu {
        index: card.index,
        uuid: card.uuid(),
        product: card.model.product.into(),
        memory: card
            .model
            .memory_bytes()
            .map(|total_bytes| Memory { total_bytes, reserved_bytes: Model::RESERVED_BYTES }),
        compute_capability: Some(card.model.compute_capability),
        mig: match card.mig_instances.len() as u32 {
            _ if card.model.mig_profiles.is_empty() => Mig::Unsupported,
            0 => Mig::Disabled,
            instances => Mig::Enabled { instances },
        },
        ..Gpu::default()
    }
}

fn render(severity: &str, file: &Path, Diagnostic { message, help, line }: &Diagnostic) -> String {
    let place = line.map(|line| format!("\n  at {}:{line}", file.display())).unwrap_or_default();
    format!("{severity}: {message}{place}\n  help: {help}\n")
}

fn summary(profile: Option<&str>, plan: &Plan, gpus: &[Gpu]) -> String {
    let row = |gpu: &Gpu| {
        let [resource, slots, memory] = match plan.offers.get(&gpu.uuid) {
            None => ["not offered", "0", "-"].map(String::from),
            Some(offer) => [
                offer.resource.clone(),
                if offer.replicas == 1 {
                    "1 (unshared)".into()
                } else {
                    offer.replicas.to_string()
                },
                plan.budget(gpu, 1, offer.replicas)
                    .map_or("unknown".into(), |it| format!("{} MiB", it / MIB)),
            ],
        };
        [gpu.index.to_string(), gpu.product.clone(), resource, slots, memory]
    };
    let totals = plan
        .resources()
        .into_iter()
        .map(|(resource, slots)| [resource.to_owned(), slots.to_string()]);
    let sections = [
        profile.map(|name| format!("Profile {}", quote(name))),
        Some(table(["GPU", "MODEL", "RESOURCE", "SLOTS", "MEMORY A SLOT"], gpus.iter().map(row))),
        Some(table(["RESOURCE", "CAPACITY"], totals)),
        plan.shares_anything().then(|| match plan.config.limits.are_enforced {
            true => "Memory a slot is a limit, which the shim enforces.".into(),
            false => "Memory a slot is a fair share of the GPU's; nothing enforces it.".into(),
        }),
    ];
    sections.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}
