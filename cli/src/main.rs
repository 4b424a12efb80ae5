//! The one binary: reads the command line, runs the command, and turns its end into an exit code.

mod agent;
mod api_access;
mod args;
mod credits;
mod dashboard;
mod demo;
mod doctor;
mod follow;
mod generate;
mod guests;
mod help;
mod jobs;
mod output;
mod plan;
#[cfg(test)]
mod reference;
mod reservations;
mod saved_options;
mod sim;
mod sites;
mod snakemake;
mod start_stop;
mod state_dir;
mod submit;
mod time_parser;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use api::Client;

use crate::args::{Cli, CliCommand, ClientCommand};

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
        CliCommand::Demo(args) => block_on(demo::demo(args)),
        CliCommand::Agent(args) => agent::agent(dir, args),
        CliCommand::Start(args) => block_on(start_stop::start(dir, args)).map(succeed),
        CliCommand::Stop => block_on(start_stop::stop(dir)).map(succeed),
        CliCommand::Generate(command) => generate::generate(command).map(succeed),
        CliCommand::Doctor(args) => block_on(doctor::doctor(dir, args)),
        CliCommand::Plan(args) => plan::plan(args),
        CliCommand::Sim(args) => sim::sim(args),
        CliCommand::Snakemake(command) => block_on(snakemake::snakemake(dir, command)),
        CliCommand::Client(command) => block_on(run_client_command(state_dir::choose(dir)?, command)),
    }
}

async fn run_client_command(dir: PathBuf, command: ClientCommand) -> Result<ExitCode> {
    let client = &Client::new(dir);
    match command {
        ClientCommand::Run { no_stdin, job } => return follow::run(client, job, no_stdin).await,
        ClientCommand::Wait(args) => return follow::wait(client, args).await,
        ClientCommand::Cancel(args) => return jobs::cancel(client, args).await,
        ClientCommand::Hold(args) => return jobs::hold(client, args, true).await,
        ClientCommand::Release(args) => return jobs::hold(client, args, false).await,
        ClientCommand::Explain(args) => jobs::explain(client, args).await?,
        ClientCommand::Priority(args) => jobs::priority(client, args).await?,
        ClientCommand::Prune(args) => jobs::prune(client, args).await?,
        ClientCommand::Invite(args) => sites::invite(client, args).await?,
        ClientCommand::Dashboard(args) => dashboard::dashboard(client, args).await?,
        ClientCommand::Status(format) => format.print(&client.status().await?)?,
        ClientCommand::Queues(format) => {
            format.print(&api::Queues { queues: client.status().await?.queues })?
        }
        ClientCommand::Guests(args) => guests::guests(client, args).await?,
        ClientCommand::Reserve(args) => reservations::reserve(client, args).await?,
        ClientCommand::Credits(args) => credits::credits(client, args).await?,
        ClientCommand::Site(command) => sites::change(client, command).await?,
        ClientCommand::Token(command) => api_access::token(client, command).await?,
        ClientCommand::Api(args) => api_access::api(client, args).await?,
        ClientCommand::Submit { format, job } => {
            format.print(&submit::send(client, &job.prepare(client).await?).await?)?
        }
        ClientCommand::Jobs(args) => jobs::list(client, args).await?,
        ClientCommand::Show(args) => jobs::show(client, args).await?,
        ClientCommand::Logs(args) => follow::logs(client, args).await?,
        ClientCommand::Retry(args) => jobs::retry(client, args).await?,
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
