//! The library and the command, used as a person would use them.

mod best;
mod checkpoints;
mod command;
mod doctor;
mod first_release;
mod joint_batch;
mod language;
mod loader;
mod parallel;
mod photos;
mod planning;
mod published;
mod ranks;
mod recipes;
mod report;
mod resuming;
mod spilling;
mod text;
mod trainer;
