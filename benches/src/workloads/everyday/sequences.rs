//! Recurrent layers over long sequences.

use gpu_nn::{Gru, Lstm};

use super::{input, shrink_output};
use crate::case::Key;
use crate::workloads::Definition;

const KEYS: &[Key] =
    &[Key::Size("length", 1024), Key::Size("batch", 256), Key::Size("hidden", 256)];
const FEATURES: usize = 8;

pub const GRU: Definition = Definition {
    name: "gru",
    keys: KEYS,
    build: |case, device| {
        let shape = [case.size("length"), case.size("batch"), FEATURES];
        let gru = Gru::builder(FEATURES, case.size("hidden")).layers(2).build(device)?;
        shrink_output(gru, device, move |gru, device| {
            Ok(gru.forward(&input(&shape, device)?, None)?.1)
        })
    },
};

pub const BILSTM: Definition = Definition {
    name: "bilstm",
    keys: KEYS,
    build: |case, device| {
        let shape = [case.size("length"), case.size("batch"), FEATURES];
        let lstm = Lstm::builder(FEATURES, case.size("hidden")).layers(2).bidirectional(true);
        shrink_output(lstm.build(device)?, device, move |lstm, device| {
            Ok(lstm.forward(&input(&shape, device)?, None)?.0)
        })
    },
};
