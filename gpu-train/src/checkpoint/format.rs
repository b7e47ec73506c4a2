//! Version 1 of the format: a safetensors file with these keys in its metadata. Each value is text.
//!
//! | Key | Value |
//! |---|---|
//! | `gpu-train.version` | `1` |
//! | `gpu-train.checksum` | 16 hexadecimal digits: see [`Digest`] |
//! | `gpu-train.steps` | The steps done |
//! | `gpu-train.losses` | The first and the latest loss |
//! | `gpu-train.position` | The loader's epoch, and the examples taken from it |
//! | `best.METRIC` | In a run's best checkpoint, the value that made it so |
//! | `generator.NAME` | A generator's seed and draws |
//! | `optimizer.NAME` | The names of an optimizer's parameters, as a JSON list. It may be absent |
//! | `user.KEY` | The user's text |

use std::collections::BTreeMap;
use std::str::FromStr;

use gpu_tensor::DType;
use xxhash_rust::xxh3::Xxh3Default;

pub(super) const VERSION: &str = "1";

pub(super) mod key {
    pub const VERSION: &str = "gpu-train.version";
    pub const CHECKSUM: &str = "gpu-train.checksum";
    pub const STEPS: &str = "gpu-train.steps";
    pub const LOSSES: &str = "gpu-train.losses";
    pub const POSITION: &str = "gpu-train.position";

    pub fn best(metric: &str) -> String {
        format!("best.{metric}")
    }

    pub fn generator(name: &str) -> String {
        format!("generator.{name}")
    }

    pub fn optimizer(name: &str) -> String {
        format!("optimizer.{name}")
    }

    pub fn user(key: &str) -> String {
        format!("user.{key}")
    }
}

/// Parses two values with a space between them.
pub(super) fn pair<A: FromStr, B: FromStr>(text: &str) -> Option<(A, B)> {
    let (first, second) = text.split_once(' ')?;
    Some((first.parse().ok()?, second.parse().ok()?))
}

/// The 64-bit XXH3 of fields, each after its length as a little-endian `u64`. They are each other
/// key of the metadata and its value, then each entry's name, type, shape and bytes. Keys and names
/// are in the order of their bytes, a type is written as `f32`, and a shape as little-endian `u64`s.
pub(super) struct Digest(Xxh3Default);

impl Digest {
    pub fn new(metadata: &BTreeMap<String, String>) -> Self {
        let mut digest = Self(Xxh3Default::new());
        for (key, value) in metadata.iter().filter(|(key, _)| *key != key::CHECKSUM) {
            digest.field(key.as_bytes());
            digest.field(value.as_bytes());
        }
        digest
    }

    pub fn entry(&mut self, name: &str, dtype: DType, shape: &[usize], bytes: &[u8]) {
        let shape: Vec<u8> = shape.iter().flat_map(|&size| (size as u64).to_le_bytes()).collect();
        for field in [name.as_bytes(), dtype.to_string().as_bytes(), &shape, bytes] {
            self.field(field);
        }
    }

    pub fn finish(&self) -> String {
        format!("{:016x}", self.0.digest())
    }

    fn field(&mut self, bytes: &[u8]) {
        self.0.update(&(bytes.len() as u64).to_le_bytes());
        self.0.update(bytes);
    }
}
