//! Telling whether two runs ended in the same bits.

use std::fmt;

use gpu_tensor::{Result, Tensor, no_grad};
use serde::{Serialize, Serializer};
use xxhash_rust::xxh3::Xxh3Default;

/// About how many elements are on the host at a time.
const PIECE: usize = 1 << 22;

/// A hash of the bits of some tensors. It prints, and serializes, as 16 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Checksum(u64);

/// Hashes the elements of each tensor in row-major order, however they lie in memory.
pub fn checksum(tensors: impl IntoIterator<Item = Tensor>) -> Result<Checksum> {
    let mut hasher = Xxh3Default::new();
    for tensor in tensors.into_iter().filter(|tensor| !tensor.is_empty()) {
        let pieces = match tensor.len().div_ceil(PIECE) {
            1 => vec![tensor],
            count => no_grad(|| tensor.chunk(count, 0))?,
        };
        for piece in pieces {
            hasher.update(&piece.to_bytes()?);
        }
    }
    Ok(Checksum(hasher.digest()))
}

impl fmt::Display for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl Serialize for Checksum {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use gpu_tensor::Device;

    use super::*;

    #[test]
    fn it_follows_the_bits_and_not_the_layout() -> Result<()> {
        let device = Device::cpu().open()?;
        let matrix = |values: [f32; 4]| Tensor::from_slice(&values, &[2, 2], &device);
        let plain = checksum([matrix([0.0, 1.0, 2.0, 3.0])?])?;
        assert_eq!(checksum([matrix([0.0, 2.0, 1.0, 3.0])?.t()?])?, plain);
        assert_ne!(checksum([matrix([-0.0, 1.0, 2.0, 3.0])?])?, plain);
        Ok(())
    }

    #[test]
    fn a_tensor_of_several_pieces_is_hashed_whole() -> Result<()> {
        let bytes: Vec<u8> = (0..2 * PIECE + 5).map(|index| (index % 251) as u8).collect();
        let tensor = Tensor::from_slice(&bytes, &[bytes.len()], &Device::cpu().open()?)?;
        assert_eq!(checksum([tensor])?, Checksum(xxhash_rust::xxh3::xxh3_64(&bytes)));
        Ok(())
    }
}
