//! The `gpu-train` command: ready recipes, each a short use of the library.

#![forbid(unsafe_code)]

mod doctor;
mod export;
mod failure;
mod flags;
mod job;
mod options;
mod outcome;
mod plan;
mod predict;
mod recipes;
mod run;
mod sample;
mod saved;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{ArgMatches, Args, Command};
use gpu_train::{Error, Rank, Result};

use failure::Failure;
use recipes::RECIPES;

fn command() -> Command {
    let with_recipes = |name, extend: fn(Command) -> Command| {
        let recipes = RECIPES.iter().map(|recipe| extend((recipe.command)()).about(recipe.about));
        let command = Command::new(name).subcommands(recipes).subcommand_required(true);
        command.subcommand_value_name("RECIPE").subcommand_help_heading("Recipes")
    };
    let train = with_recipes("train", |command| command);
    let plan = with_recipes("plan", |command| {
        plan::Options::augment_args(command).mut_arg("data", |data| data.required(false))
    });
    let sample = sample::Options::augment_args(Command::new("sample"));
    let predict = predict::Options::augment_args(Command::new("predict"));
    let export = export::Options::augment_args(Command::new("export"));
    let doctor = doctor::Options::augment_args(Command::new("doctor"));
    Command::new("gpu-train")
        .about("Trains models within a memory budget")
        .version(env!("CARGO_PKG_VERSION"))
        .after_help("Exit status: 0 done, 2 bad usage or input, 3 out of memory, 1 anything else.")
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommand(train.about("Train one of the ready recipes on your data"))
        .subcommand(plan.about("Say what memory `train` would need, with no GPU"))
        .subcommand(sample.about("Write text, sound, images or equations from a run's checkpoint"))
        .subcommand(predict.about("Give the class of each image, by a run's classifier"))
        .subcommand(
            export.about(
                "Write a run's model for transformers, PEFT or timm, or as plain safetensors",
            ),
        )
        .subcommand(
            doctor.about("Show the cards and libraries, test them, and say what to install"),
        )
}

/// Does what was asked, and returns what goes to standard output.
fn dispatch(matches: &ArgMatches) -> Result<Option<String>, Failure> {
    let (name, matches) = matches.subcommand().expect("a subcommand is required");
    match (name, matches.subcommand()) {
        ("train", Some((recipe, matches))) => (recipes::named(recipe)?.train)(matches),
        ("plan", Some((recipe, matches))) => Ok(Some((recipes::named(recipe)?.plan)(matches)?)),
        ("sample", _) => Ok(Some(sample::run(&options::parsed(matches)?)?)),
        ("predict", _) => Ok(Some(predict::run(&options::parsed(matches)?)?)),
        ("export", _) => Ok(Some(export::run(&options::parsed(matches)?)?)),
        _ => Err(Error::Usage(format!("{name} is not a command")).into()),
    }
}

/// Writes a line to standard error, in one piece since ranks share it, and carries on if nobody is
/// listening.
fn say(line: impl Display) {
    let rank = Rank::from_env().ok().filter(|rank| rank.count() > 1);
    let speaker = rank.map(|rank| format!("[{rank}] ")).unwrap_or_default();
    let _ = io::stderr().write_all(format!("{speaker}{line}\n").as_bytes());
}

/// Says what is the same for every rank, once.
fn note(line: impl Display) {
    if Rank::from_env().unwrap_or_default().index() == 0 {
        say(line);
    }
}

fn main() -> ExitCode {
    let matches = command().get_matches();
    if let Some(matches) = matches.subcommand_matches("doctor") {
        return doctor::run(matches.get_flag("verbose"));
    }
    let print = |output: Option<String>| output.map_or(Ok(()), |it| writeln!(io::stdout(), "{it}"));
    match dispatch(&matches).map(print) {
        Ok(Err(error)) if error.kind() != io::ErrorKind::BrokenPipe => {
            say(format_args!("error: cannot write the result: {error}"));
            ExitCode::FAILURE
        }
        Ok(_) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}

#[test]
fn the_flags_are_consistent() {
    command().debug_assert();
}
