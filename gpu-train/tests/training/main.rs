//! The library and the command, used as a person would use them.

mod checkpoints;
mod command;
mod loader;
mod planning;
mod recipes;
mod resuming;
mod text;
mod trainer;
