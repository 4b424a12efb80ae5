//! The one binary: reads the command line, runs the command, and turns its end into an exit code.

mod access;
mod agent;
mod args;
mod background;
mod dashboard;
mod demo;
mod doctor;
mod follow;
mod generate;
mod jobs;
mod kept_options;
mod output;
mod plan;
#[cfg(test)]
mod reference;
mod sharing;
mod sim;
mod sites;
mod snakemake;
mod state_dir;
mod stdin;
mod submit;
mod when;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use api::Client;

use crate::args::{Call, Cli, Command};

fn main() -> ExitCode {
    let words: Vec<OsString> = std::env::args_os().collect();
    // The runner's helpers start jobs, so they need a process with no threads and no signal handlers.
    if let [_, first, rest @ ..] = words.as_slice()
        && first == "internal"
    {
        return runner::internal_main(rest.to_vec());
    }
    let cli = match Cli::read(&words) {
        Ok(cli) => cli,
        Err(error) => return output::usage(&error),
    };
    run(cli).unwrap_or_else(|error| {
        output::error(&error);
        ExitCode::FAILURE
    })
}

fn run(Cli { dir, command }: Cli) -> Result<ExitCode> {
    let succeed = |()| ExitCode::SUCCESS;
    match command {
        Command::Demo(args) => block_on(demo::demo(args)),
        Command::Agent(args) => agent::agent(dir, args),
        Command::Start(args) => block_on(background::start(dir, args)).map(succeed),
        Command::Stop => block_on(background::stop(dir)).map(succeed),
        Command::Generate(command) => generate::generate(command).map(succeed),
        Command::Doctor(args) => block_on(doctor::doctor(dir, args)),
        Command::Plan(args) => plan::plan(args),
        Command::Sim(args) => sim::sim(args),
        Command::Snakemake(command) => block_on(snakemake::snakemake(dir, command)),
        Command::Call(command) => block_on(call(state_dir::choose(dir)?, command)),
    }
}

async fn call(dir: PathBuf, command: Call) -> Result<ExitCode> {
    let client = &Client::new(dir);
    match command {
        Call::Run { no_stdin, job } => return follow::run(client, job, no_stdin).await,
        Call::Wait(args) => return follow::wait(client, args).await,
        Call::Cancel(args) => return jobs::cancel(client, args).await,
        Call::Hold(args) => return jobs::hold(client, args, true).await,
        Call::Release(args) => return jobs::hold(client, args, false).await,
        Call::Explain(args) => jobs::explain(client, args).await?,
        Call::Priority(args) => jobs::priority(client, args).await?,
        Call::Prune(args) => jobs::prune(client, args).await?,
        Call::Invite(args) => sites::invite(client, args).await?,
        Call::Dashboard(args) => dashboard::dashboard(client, args).await?,
        Call::Status(format) => format.print(&client.status().await?)?,
        Call::Queues(format) => format.print(&api::Queues { queues: client.status().await?.queues })?,
        Call::Reserve(args) => sharing::reserve(client, args).await?,
        Call::Credits(args) => sharing::credits(client, args).await?,
        Call::Site(command) => sites::change(client, command).await?,
        Call::Token(command) => access::token(client, command).await?,
        Call::Api(args) => access::api(client, args).await?,
        Call::Submit { format, job } => {
            format.print(&submit::send(client, &job.prepare(client).await?).await?)?
        }
        Call::Jobs(args) => jobs::list(client, args).await?,
        Call::Show(args) => jobs::show(client, args).await?,
        Call::Logs(args) => follow::logs(client, args).await?,
        Call::Retry(args) => jobs::retry(client, args).await?,
    }
    Ok(ExitCode::SUCCESS)
}

fn block_on<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start")?;
    let result = runtime.block_on(command);
    // A write to a stalled pipe must not hold up the exit after Ctrl-C.
    runtime.shutdown_background();
    result
}
