//! A seeded permutation that takes no memory. Checkpoints hold places in it, so it never changes.

/// A Feistel network over the next power of four, walked until it lands below `len`.
pub(super) struct Shuffle {
    len: u64,
    half_bits: u32,
    keys: [u64; 6],
}

impl Shuffle {
    pub fn new(len: usize, seed: u64, epoch: u64) -> Self {
        let bits = usize::BITS - len.saturating_sub(1).leading_zeros();
        let key = mix(mix(seed) ^ epoch);
        // Halves of under three bits would leave small sets badly mixed.
        let half_bits = bits.div_ceil(2).max(3);
        let keys = std::array::from_fn(|round| mix(key.wrapping_add(round as u64)));
        Self { len: len as u64, half_bits, keys }
    }

    /// The index at `place`, which is below `len`.
    pub fn get(&self, place: usize) -> usize {
        let mask = (1 << self.half_bits) - 1;
        let mut index = place as u64;
        loop {
            let (mut left, mut right) = (index >> self.half_bits, index & mask);
            for key in self.keys {
                (left, right) = (right, left ^ mix(right ^ key) & mask);
            }
            index = left << self.half_bits | right;
            if index < self.len {
                return index as usize;
            }
        }
    }
}

/// One step of SplitMix64.
fn mix(word: u64) -> u64 {
    let word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_index_comes_once() {
        for len in [1, 2, 3, 63, 64, 65, 1000, 4097] {
            let shuffle = Shuffle::new(len, 7, len as u64);
            let mut order: Vec<_> = (0..len).map(|place| shuffle.get(place)).collect();
            order.sort();
            assert!(order.into_iter().eq(0..len));
        }
    }

    #[test]
    fn every_pair_is_about_as_likely_to_come_first() {
        let mut counts = [0; 25];
        for shuffle in (0..20_000).map(|epoch| Shuffle::new(5, 0, epoch)) {
            counts[5 * shuffle.get(0) + shuffle.get(1)] += 1;
        }
        assert_eq!(counts.iter().filter(|count| (870..1130).contains(*count)).count(), 20);
    }
}
