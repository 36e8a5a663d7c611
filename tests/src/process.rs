//! Child processes, and the ports that they listen on.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::process::{ExitStatus, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::{Context, Result, bail, ensure};
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use tempfile::NamedTempFile;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::{checkout, eventually};

/// One of the pinned programs.
pub fn tool(name: &str) -> Result<Command> {
    let path = checkout(".tools/bin").join(name);
    ensure!(path.exists(), "{} is missing; run `make tools`", path.display());
    Ok(Command::new(path))
}

/// A loopback port that nothing listens on. It is below the range that the kernel picks from, so no connection takes
/// it in the meantime.
pub fn free_address() -> SocketAddr {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| u32::from(rand::random::<u16>()).into());
    loop {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 20_000 + (NEXT.fetch_add(1, Relaxed) % 12_000) as u16));
        if TcpListener::bind(address).is_ok() {
            return address;
        }
    }
}

/// What a command printed, and how it ended.
#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    pub fn success(self) -> Result<String> {
        ensure!(self.code == Some(0), "{}{}", self.stdout, self.stderr.trim_end());
        Ok(self.stdout)
    }
}

pub async fn run(command: &mut Command, input: &str) -> Result<Finished> {
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.kill_on_drop(true).spawn()?;
    let mut stdin = child.stdin.take().context("no standard input")?;
    let (_, output) = tokio::join!(async move { stdin.write_all(input.as_bytes()).await }, child.wait_with_output());
    let output = output?;
    let (stdout, stderr) = (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
    Ok(Finished { code: output.status.code(), stdout, stderr })
}

/// A program that runs until this is dropped.
pub struct Process {
    command: Command,
    child: std::process::Child,
    log: NamedTempFile,
}

impl Process {
    pub fn start(mut command: Command) -> Result<Self> {
        let log = NamedTempFile::with_prefix("weir-log-")?;
        command.stdin(Stdio::null()).stdout(log.as_file().try_clone()?).stderr(log.as_file().try_clone()?);
        let child = command.as_std_mut().spawn().with_context(|| format!("cannot start {command:?}"))?;
        Ok(Self { command, child, log })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// A field of its status in `/proc`, such as `VmRSS`, in KiB.
    pub fn memory(&self, field: &str) -> Result<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id()))?;
        let number = status.split(field).nth(1).and_then(|rest| rest.split_whitespace().nth(1));
        Ok(number.context("no such field")?.parse()?)
    }

    pub fn descriptors(&self) -> Result<u64> {
        Ok(std::fs::read_dir(format!("/proc/{}/fd", self.id()))?.count() as u64)
    }

    /// All that it has printed, over all its runs.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    pub fn kill(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }

    /// Kills it if it runs, and starts the same command again.
    pub fn restart(&mut self) -> Result<()> {
        self.kill();
        self.child = self.command.as_std_mut().spawn()?;
        Ok(())
    }

    pub async fn exit(&mut self) -> Result<ExitStatus> {
        eventually(async || self.child.try_wait()?.context("it is still running")).await
    }

    /// Waits until `probe` succeeds. If the program ends first, the error holds its log.
    pub async fn wait_for(&mut self, mut probe: impl AsyncFnMut() -> Result<()>) -> Result<()> {
        let ended = eventually(async || match self.child.try_wait()? {
            None => probe().await.map(|()| None),
            ended => Ok(ended),
        });
        match ended.await.with_context(|| self.log())? {
            None => Ok(()),
            Some(status) => bail!("{} ended with {status}:\n{}", self.name(), self.log()),
        }
    }

    pub async fn wait_for_log(&self, text: &str) -> Result<()> {
        eventually(async || {
            let log = self.log();
            ensure!(log.contains(text), "{} has not logged {text:?}:\n{log}", self.name());
            Ok(())
        })
        .await
    }

    fn name(&self) -> String {
        self.command.as_std().get_program().display().to_string()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let last: Vec<_> = log.lines().rev().take(15).collect();
            eprintln!("--- {}:\n{}", self.name(), last.into_iter().rev().collect::<Vec<_>>().join("\n"));
        }
    }
}
