//! The checks that need only the driver.

use anyhow::{Context, Result, ensure};
use gpuslice_core::hardware::MIB;
use gpuslice_workload::{Client, OUT_OF_MEMORY, Route, Via};

use super::Outcome::{self, Passed, Skipped};
use crate::workstation::{Workstation, eventually};

type Check = fn(&mut Workstation) -> Result<Outcome>;

pub const CHECKS: [(&str, Check); 7] = [
    ("programs see their budget", sees_its_budget),
    ("every route is limited", every_route_is_limited),
    ("host memory is free", host_memory_is_free),
    ("a neighbour is untouched", a_neighbour_is_untouched),
    ("a killed process's memory returns", killed_memory_returns),
    ("the ledger agrees with NVML", ledger_agrees_with_nvml),
    // It ends the agent, so it comes last.
    ("limits hold with no agent", without_agent),
];

/// A little over half of the budget, so that it fits once and not twice.
fn take_most(machine: &Workstation, route: &str) -> String {
    format!("take {route} {}", machine.budget_mib / 2 + 64)
}

fn sees_its_budget(machine: &mut Workstation) -> Result<Outcome> {
    let budget = machine.budget_mib.to_string();
    for via in Via::WORDS {
        let mut tenant = machine.tenant(via)?;
        let nvml = tenant.ask(&format!("nvml-total {}", machine.uuid))?;
        // A GPU that shares the system's memory does not support the query.
        ensure!(nvml == budget || nvml == "error 3", "NVML's total is `{nvml}`");
        ["total", "device-total"]
            .iter()
            .try_for_each(|it| tenant.expect(it, &budget))
            .context(*via)?;
    }
    Ok(Passed(String::new()))
}

fn every_route_is_limited(machine: &mut Workstation) -> Result<Outcome> {
    let routes: Vec<_> = Route::WORDS.iter().copied().filter(|route| *route != "host").collect();
    let fits_once = |tenant: &mut Client, route: &str| {
        let take = take_most(machine, route);
        let steps = [
            (&*take, "ok"),
            (&take, OUT_OF_MEMORY),
            ("release", "ok"),
            (&take, "ok"),
            ("release", "ok"),
        ];
        steps.into_iter().try_for_each(|(step, expected)| tenant.expect(step, expected))
    };
    let mut failures = Vec::new();
    for via in Via::WORDS {
        let mut tenant = machine.tenant(via)?;
        for route in &routes {
            if let Err(error) = fits_once(&mut tenant, route) {
                failures.push(format!("by {via}, {error}"));
                tenant.kill();
                tenant = machine.tenant(via)?;
            }
        }
    }
    ensure!(failures.is_empty(), failures.join("; "));
    Ok(Passed(format!("{}, by {}", routes.join(", "), Via::WORDS.join(", "))))
}

fn host_memory_is_free(machine: &mut Workstation) -> Result<Outcome> {
    let mut tenant = machine.tenant("resolver")?;
    tenant.number("fill linear 64")?;
    tenant.expect("take host 512", "ok").map(|()| Passed(String::new()))
}

fn a_neighbour_is_untouched(machine: &mut Workstation) -> Result<Outcome> {
    let (mut greedy, mut neighbour) = (machine.tenant("resolver")?, machine.tenant("resolver")?);
    let taken = greedy.number("fill linear 64")?;
    ensure!(
        (machine.budget_mib / 2..=machine.budget_mib).contains(&taken),
        "the greedy tenant got {taken} MiB"
    );
    neighbour.expect("total", &machine.budget_mib.to_string())?;
    neighbour.expect(&take_most(machine, "linear"), "ok")?;
    let said = greedy.kill();
    ensure!(
        said.lines().count() == 1 && said.contains("budget"),
        "the greedy tenant was told `{said}`"
    );
    Ok(Passed(format!("the greedy tenant stopped at {taken} MiB")))
}

fn killed_memory_returns(machine: &mut Workstation) -> Result<Outcome> {
    let mut tenant = machine.tenant("resolver")?;
    let (mut sibling, take) = (tenant.sibling()?, take_most(machine, "linear"));
    sibling.expect(&take, "ok")?;
    tenant.expect(&take, OUT_OF_MEMORY)?;
    sibling.kill();
    tenant.expect(&take, "ok").map(|()| Passed(String::new()))
}

fn ledger_agrees_with_nvml(machine: &mut Workstation) -> Result<Outcome> {
    const TAKEN_MIB: u64 = 512;
    let mut tenant = machine.tenant("resolver")?;
    let estimate = machine.budget_mib - tenant.number("free")?;
    tenant.expect(&format!("take linear {TAKEN_MIB}"), "ok")?;
    let (pod, mut last) = (format!("run-{}", tenant.pid()), None);
    let agreed = eventually(|| {
        let own = machine.usage()?.tenants.into_iter().find(|it| it.name.pod == pod);
        let Some(own) = own.filter(|it| it.memory_used_bytes > Some(0)) else { return Ok(None) };
        let measured = own.memory_used_bytes.unwrap_or(0) / MIB;
        let (_, charged) = *last.insert((measured, machine.budget_mib - tenant.number("free")?));
        Ok(own.unknown_calls.filter(|_| measured.abs_diff(charged) <= 2).map(|it| (measured, it)))
    })?;
    let Some((measured, charged)) = last else {
        return Ok(Skipped("NVML does not show this process's memory here".into()));
    };
    let (_, unknown) =
        agreed.with_context(|| format!("NVML shows {measured} MiB, and {charged} are charged"))?;
    ensure!(unknown == 0, "{unknown} of the driver's entry points are too new for the shim");
    let context = measured.saturating_sub(TAKEN_MIB);
    Ok(Passed(format!("a context takes {context} MiB, and is first charged {estimate}")))
}

fn without_agent(machine: &mut Workstation) -> Result<Outcome> {
    let tenant = machine.tenant("resolver")?;
    machine.agent = None;
    let (mut newcomer, take) = (tenant.sibling()?, take_most(machine, "linear"));
    newcomer.expect(&take, "ok")?;
    newcomer.expect(&take, OUT_OF_MEMORY).map(|()| Passed(String::new()))
}
