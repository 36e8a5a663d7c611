//! The `weir` command.

mod access;
mod daemon;
mod doctor;
mod explain;
mod files;
mod import;
mod mesh;
mod operator;
mod output;
mod redis;
mod reference;
mod render;
mod serve;
mod servers;
mod simulate;
mod size;
mod status;
mod switch;
mod top;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Rate limits, circuit breakers and graceful degradation for Envoy and Istio, from kubectl apply.
#[derive(Parser)]
#[command(name = "weir", version)]
enum Command {
    /// Show every policy, breaker, level and switch.
    Status(status::Status),
    /// Show the busiest and the most refused keys.
    Top(top::Top),
    /// Show what each rule would make of a request, and spend nothing.
    Explain(explain::Explain),
    /// Check the installation and the policies, and exit with 1 if there is a problem.
    Doctor(doctor::Doctor),
    /// Force a breaker open or closed for a while.
    Breaker(switch::Breaker),
    /// Set a degrade level for a while.
    Degrade(switch::Degrade),
    /// Raise, block or reset one key for a while.
    Override(switch::Override),
    /// Put one policy, or all, in shadow for a while.
    Pause(switch::Pause),
    /// Replay access logs through policies, and suggest thresholds.
    Simulate(simulate::Simulate),
    /// Name every problem in policy files, and exit with 1 if there is any.
    Validate {
        /// A YAML file, or a folder of them.
        #[arg(env = "WEIR_POLICIES")]
        path: PathBuf,
    },
    /// Turn another product's config into policies.
    #[command(subcommand)]
    Import(import::Import),
    /// Print generated configuration.
    #[command(subcommand)]
    Render(render::Render),
    /// Answer Envoy's rate-limit calls.
    Serve(Box<serve::Serve>),
    /// Turn a cluster's policies into the servers' snapshot and the mesh's config.
    Operator(operator::Operator),
    /// Print completions for a shell. In bash: source <(weir completion bash)
    #[command(alias = "completions")]
    Completion { shell: clap_complete::Shell },
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Status(status) => block_on(status.run()),
        Command::Top(top) => block_on(top.run()),
        Command::Explain(explain) => block_on(explain.run()),
        Command::Doctor(doctor) => block_on(doctor.run()),
        Command::Breaker(breaker) => block_on(breaker.run()),
        Command::Degrade(degrade) => block_on(degrade.run()),
        Command::Override(change) => block_on(change.run()),
        Command::Pause(pause) => block_on(pause.run()),
        Command::Simulate(simulate) => return simulate.run(),
        Command::Validate { path } => files::validate(&path),
        Command::Import(import) => import.run(),
        Command::Render(render) => render.run(),
        Command::Serve(serve) => serve.run(),
        Command::Operator(operator) => operator.run(),
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "weir", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    }
    .map(|()| ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    run(Command::parse()).unwrap_or_else(|error| {
        // Whoever reads the output has had enough, as `head` does.
        if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
            eprintln!("weir: {error:#}");
        }
        ExitCode::FAILURE
    })
}
