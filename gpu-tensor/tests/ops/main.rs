//! Tests of the ops.
//!
//! To add an op, give it a row in `table.rs` and one in `fixtures.py`, and run that script. Every
//! test in `checks.rs` then covers it. `OP_CASES=text` runs only the cases whose names hold `text`.

mod array;
mod bf16;
mod bf16_large;
mod case;
mod checks;
mod cost;
mod display;
mod errors;
mod large;
mod overflow;
mod random;
mod recurrence;
mod runner;
mod table;
