//! The `gpu-train` command: ready recipes, each a short use of the library.

#![forbid(unsafe_code)]

mod options;
mod report;
mod text;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use options::Options;

/// Trains models within a memory budget.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 done, 2 bad usage or input, 3 out of memory, 1 anything else."
)]
enum Command {
    /// Train one of the ready recipes on your data
    Train {
        #[command(subcommand)]
        recipe: Recipe,
    },
}

#[derive(Subcommand)]
#[command(subcommand_value_name = "RECIPE", subcommand_help_heading = "Recipes")]
enum Recipe {
    /// A character LSTM, on a text file: UTF-8, UTF-16 or Windows-1252, up to 256 MiB
    Text {
        #[command(flatten)]
        options: Options,
        #[command(flatten)]
        recipe: text::Recipe,
    },
}

/// Writes a line to standard error, and carries on if nobody is listening.
fn note(line: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

fn main() -> ExitCode {
    let Command::Train { recipe } = Command::parse();
    let (outcome, options) = match &recipe {
        Recipe::Text { options, recipe } => (recipe.train(options), options),
    };
    match outcome.map(|report| report.write(options.json, &mut io::stdout().lock())) {
        Ok(Err(error)) if error.kind() != io::ErrorKind::BrokenPipe => {
            note(format_args!("error: cannot write the result: {error}"));
            ExitCode::FAILURE
        }
        Ok(_) => ExitCode::SUCCESS,
        Err(error) => {
            note(format_args!("error: {error}"));
            ExitCode::from(error.exit_status())
        }
    }
}
