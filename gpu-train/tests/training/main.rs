//! The library and the command, used as a person would use them.

mod checkpoints;
mod command;
mod doctor;
mod first_release;
mod joint_batch;
mod loader;
mod parallel;
mod planning;
mod ranks;
mod recipes;
mod report;
mod resuming;
mod spilling;
mod text;
mod trainer;
