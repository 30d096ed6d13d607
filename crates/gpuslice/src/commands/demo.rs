use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use gpuslice_config::DEFAULT_RESOURCE as GPU;
use gpuslice_sim::folder::Folder;
use gpuslice_sim::machine::Change;
use gpuslice_sim::spec::{Card, Spec};
use gpuslice_stand_in::Kubelet;
use serde_json::Value;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};

use crate::terminal::{say, table};

const HARDWARE: &str = "2xT4";
const CONFIG: &str = "\
version: v1
sharing:
  timeSlicing:
    resources:
    - name: nvidia.com/gpu
      replicas: 3";
const PODS: [&str; 7] = [
    "notebook-1",
    "notebook-2",
    "notebook-3",
    "inference-1",
    "inference-2",
    "training-1",
    "training-2",
];
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// Keep the node up for this long, to try it by hand
    #[arg(long, value_name = "N", default_value_t = 0)]
    seconds: u32,
}

pub fn run(args: Args) -> Result<()> {
    let folder = tempfile::Builder::new()
        .prefix("gpuslice-demo-")
        .tempdir()
        .context("cannot make a temporary folder")?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        tokio::select! {
            outcome = tour(folder.path(), Duration::from_secs(args.seconds.into())) => outcome,
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => Ok(()),
        }
    })
}

async fn tour(folder: &Path, duration: Duration) -> Result<()> {
    let ends_at = Instant::now() + duration;
    say(&format!(
        "The hardware is simulated ({HARDWARE}) and the kubelet is a stand-in; the agent is the real one.\n\n\
         1. The agent starts with this config:\n\n{CONFIG}\n"
    ))?;
    let mut node = Node::start(folder)?;
    let address = node.logged("message", "serving HTTP").await?["address"].take();
    node.show_event("ConfigApplied").await?;
    node.kubelet.wait_until(|records| records.allocatable(GPU) > 0).await?;

    say(&format!("\n2. {} pods ask for one {GPU} each.\n", PODS.len()))?;
    node.admit(&PODS).await?;

    say("\n3. Someone saves the config with a typo.\n")?;
    fs::write(&node.config, CONFIG.replace("replicas", "replica"))?;
    node.show_event("ConfigRefused").await?;

    say("\n4. They correct it to `replicas: 4`. Nothing restarts.\n")?;
    let before = node.kubelet.records().allocatable(GPU);
    fs::write(&node.config, CONFIG.replace('3', "4"))?;
    node.show_event("ConfigApplied").await?;
    node.kubelet.wait_until(|records| records.allocatable(GPU) > before).await?;
    let running = node.kubelet.records().pods;
    say("")?;
    node.admit(&PODS.into_iter().filter(|pod| !running.contains_key(*pod)).collect::<Vec<_>>())
        .await?;

    say("\n5. GPU 1 reports XID 79.\n")?;
    Folder::open(&node.machine)?.change(Change::Xid { gpu: 1, xid: 79 })?;
    node.show_event("GPUFault").await?;
    node.kubelet.wait_until(|records| records.allocatable(GPU) < records.capacity(GPU)).await?;
    say(&format!("\n{}", node.slots()))?;

    if Instant::now() < ends_at {
        let (address, config) = (address.as_str().unwrap_or_default(), node.config.display());
        say(&format!(
            "\nThe node stays up for the rest of --seconds. Try http://{address}/v1/status, or edit {config}"
        ))?;
        sleep_until(ends_at).await;
    }
    Ok(())
}

struct Node {
    agent: Child,
    log: mpsc::UnboundedReceiver<String>,
    kubelet: Kubelet,
    cards: Vec<Card>,
    config: PathBuf,
    machine: PathBuf,
}

impl Node {
    fn start(folder: &Path) -> Result<Self> {
        let (config, machine, program) =
            (folder.join("config.yaml"), folder.join("machine"), env::current_exe()?);
        fs::write(&config, CONFIG)?;
        let kubelet = Kubelet::start(&folder.join("kubelet"))
            .context("cannot start the kubelet stand-in; is TMPDIR very long?")?;
        let mut agent = Command::new(&program)
            .args(["sim", "--gpus", HARDWARE, "--dir=machine", "--die-with-parent", "--"])
            .arg(&program)
            .args([
                "agent",
                "--config-file=config.yaml",
                "--kubelet-dir=kubelet",
                "--state-dir=state",
            ])
            .arg("--listen=127.0.0.1:0")
            .current_dir(folder)
            // Nothing here may reach the user's cluster or take on their settings.
            .env_clear()
            .stderr(Stdio::piped())
            .spawn()?;
        let (lines, log) = mpsc::unbounded_channel();
        let stderr = BufReader::new(agent.stderr.take().context("the agent has no log")?);
        std::thread::spawn(move || {
            stderr.lines().map_while(Result::ok).try_for_each(|line| lines.send(line))
        });
        let cards = HARDWARE.parse::<Spec>().map_err(anyhow::Error::msg)?.cards;
        Ok(Self { agent, log, kubelet, cards, config, machine })
    }

    /// The agent's next log record in which `field` is `value`.
    async fn logged(&mut self, field: &str, value: &str) -> Result<Value> {
        let mut last = String::new();
        while let Ok(Some(line)) = timeout(PATIENCE, self.log.recv()).await {
            match serde_json::from_str::<Value>(&line) {
                Ok(record) if record[field] == value => return Ok(record),
                _ => last = line,
            }
        }
        bail!("the agent never logged {value}; its last line was: {last}")
    }

    async fn show_event(&mut self, reason: &str) -> Result<()> {
        let record = self.logged("reason", reason).await?;
        Ok(say(&format!("{reason}: {}", record["message"].as_str().unwrap_or_default()))?)
    }

    async fn admit(&self, pods: &[&str]) -> Result<()> {
        let mut rows = Vec::new();
        for pod in pods {
            let [outcome, visible] = match self.kubelet.admit(pod, GPU, 1).await {
                Ok((_, mut edits)) => [
                    "admitted".into(),
                    edits.env.remove("NVIDIA_VISIBLE_DEVICES").unwrap_or_default(),
                ],
                Err(reason) => [format!("pending: {reason}"), String::new()],
            };
            rows.push([pod.to_string(), visible, outcome]);
        }
        Ok(say(&format!(
            "{}\n\n{}",
            table(["POD", "NVIDIA_VISIBLE_DEVICES", "OUTCOME"], rows),
            self.slots()
        ))?)
    }

    /// Each GPU as the kubelet sees it.
    fn slots(&self) -> String {
        let records = self.kubelet.records();
        let row = |card: &Card| {
            let uuid = card.uuid();
            let slots: Vec<_> =
                records.devices(GPU).iter().filter(|device| device.id.starts_with(&uuid)).collect();
            let healthy = slots
                .iter()
                .filter(|slot| slot.health == gpuslice_kubelet_api::device_plugin::HEALTHY)
                .count();
            let pods = records
                .pods
                .iter()
                .filter(|(_, grant)| grant.ids.iter().any(|id| id.starts_with(&uuid)));
            let pods: Vec<_> = pods.map(|(name, _)| name.as_str()).collect();
            [
                card.index.to_string(),
                card.model.product.into(),
                format!("{healthy} of {}", slots.len()),
                pods.join(", "),
            ]
        };
        table(["GPU", "MODEL", "HEALTHY SLOTS", "PODS"], self.cards.iter().map(row))
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        _ = self.agent.kill();
        _ = self.agent.wait();
    }
}
