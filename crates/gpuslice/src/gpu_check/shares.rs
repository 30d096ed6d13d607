//! Measures `time: fair` and `time: measured` against `time: driver`.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::Outcome::{self, Passed};
use super::trial::{self, Contender, Got};
use crate::workstation::Workstation;

const fn one(work: &'static str) -> Contender {
    Contender { flags: "", processes: 1, work }
}

/// Each round of these is 20 ms of kernels.
const USUAL: Contender = one("1000 20 stream 0");
const SMALL: Contender = one("50 400 stream 0");
const REQUESTS: Contender = Contender { flags: "--priority latency", ..one("3000 1 stream 15000") };

/// Each pair with the first's fair share.
const CONTESTS: [(&str, [Contender; 2], f64); 4] = [
    ("1 slot against 3", [USUAL, Contender { flags: "--slots 3", ..USUAL }], 0.25),
    ("graphs against small kernels", [one("100 200 graph 0"), SMALL], 0.5),
    ("1 process against 8", [USUAL, Contender { processes: 8, ..USUAL }], 0.5),
    (
        "50 ms kernels against a wait after each 1 ms",
        [one("50000 1 stream 0"), one("1000 1 stream 0")],
        0.5,
    ),
];

/// A machine for each mode, all on one GPU and used one at a time.
pub struct Modes {
    pub driver: Workstation,
    pub measured: Workstation,
    pub fair: Workstation,
    pub length: Duration,
}

fn verdict(is_met: bool, figures: String) -> Result<Outcome> {
    ensure!(is_met, figures);
    Ok(Passed(figures))
}

impl Modes {
    pub fn check(
        &self,
        mut show: impl FnMut(&str, Result<Outcome>) -> std::io::Result<()>,
    ) -> std::io::Result<()> {
        show("added to a launch", self.launch_cost())?;
        show("slowdown alone, under 1%", self.alone())?;
        for (name, pair, expected) in CONTESTS {
            match self.contest(&pair, expected) {
                Ok(rows) => rows
                    .into_iter()
                    .try_for_each(|(what, outcome)| show(&format!("{name}, {what}"), outcome))?,
                Err(error) => show(name, Err(error))?,
            }
        }
        show("p99 of 3 ms requests beside six, a third of the driver's", self.latency())
    }

    /// A real driver's own launch takes microseconds, and varies by more than the target.
    fn launch_cost(&self) -> Result<Outcome> {
        let cost = |machine: &Workstation| {
            let mut tenant = machine.tenant_with("", "resolver")?;
            (0..5)
                .map(|_| tenant.number("launches 20000"))
                .try_fold(u64::MAX, |least, it| anyhow::Ok(least.min(it?)))
        };
        Ok(Passed(format!(
            "{} ns with the shim and {} without; not judged",
            cost(&self.fair)?,
            cost(&self.driver)?
        )))
    }

    fn alone(&self) -> Result<Outcome> {
        let lost = |work| {
            let rate = |machine| {
                anyhow::Ok(trial::run(machine, &[work], self.length, false)?[0].throughput)
            };
            anyhow::Ok(100.0 * (rate(&self.driver)? / rate(&self.fair)? - 1.0))
        };
        let (small, waiting) = (lost(SMALL)?, lost(one("2000 1 stream 0"))?);
        verdict(
            small.max(waiting) < 1.0,
            format!("{small:.2}% with small kernels, {waiting:.2}% waiting after each of 2 ms"),
        )
    }

    fn contest(
        &self,
        pair: &[Contender],
        expected: f64,
    ) -> Result<[(&'static str, Result<Outcome>); 3]> {
        let driver = trial::run(&self.driver, pair, self.length, false)?;
        let measured = trial::run(&self.measured, pair, self.length, true)?;
        let fair = trial::run(&self.fair, pair, self.length, true)?;
        let total = |got: &[Got]| got.iter().map(|it| it.share).sum::<f64>();
        let [by_driver, fairly] = [&driver, &fair].map(|got| 100.0 * got[0].share / total(got));
        let kept = 100.0 * total(&fair) / total(&driver);
        let error = |got: &[Got]| {
            100.0 * got.iter().map(|it| it.reporting_error.unwrap_or(1.0)).fold(0.0, f64::max)
        };
        let (leased, estimated) = (error(&fair), error(&measured));
        Ok([
            (
                "share within 3 points",
                verdict(
                    (fairly - 100.0 * expected).abs() <= 3.0,
                    format!("{fairly:.1}%; the driver gives {by_driver:.1}%"),
                ),
            ),
            ("95% of the driver's throughput", verdict(kept >= 95.0, format!("{kept:.1}%"))),
            (
                "reported within 3 and 10 points",
                verdict(
                    leased <= 3.0 && estimated <= 10.0,
                    format!("off by {leased:.1} when fair, {estimated:.1} when measured"),
                ),
            ),
        ])
    }

    fn latency(&self) -> Result<Outcome> {
        let all = [REQUESTS, USUAL, USUAL, USUAL, USUAL, USUAL, USUAL];
        let p99 = |machine| {
            anyhow::Ok(
                1000.0 * trial::run(machine, &all, 2 * self.length, false)?[0].p99.as_secs_f64(),
            )
        };
        let (driver, fair) = (p99(&self.driver)?, p99(&self.fair)?);
        verdict(fair <= driver / 3.0, format!("{fair:.1} ms against {driver:.1} ms"))
    }
}
