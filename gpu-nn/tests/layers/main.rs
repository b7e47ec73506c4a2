//! Layers, losses and optimizers against PyTorch. Each module has a script of its name in
//! `fixtures/`, which records its cases.

#[macro_use]
mod harness;

mod attention;
mod dense;
mod image;
mod losses;
mod norm;
mod norm_training;
mod recurrent;
mod training;
mod weight_files;
