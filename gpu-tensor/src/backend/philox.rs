//! Philox4x32-10 (Salmon et al., 2011): random bits as a pure function of a key and a counter,
//! so that every back end draws the same numbers and a dropped tensor can be drawn again.

const MULTIPLIERS: [u64; 2] = [0xD251_1F53, 0xCD9E_8D57];
const KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];

/// Two lanes of 64 random bits for element `position` of a generator's `draw`-th random op.
#[inline(always)]
pub(crate) fn bits(position: u64, seed: u64, draw: u64) -> [u64; 2] {
    let halves = |word: u64| [word as u32, (word >> 32) as u32];
    let ([mut a, mut b], [mut c, mut d], mut key) = (halves(position), halves(draw), halves(seed));
    for _ in 0..10 {
        let [low_a, high_a] = halves(MULTIPLIERS[0] * u64::from(a));
        let [low_c, high_c] = halves(MULTIPLIERS[1] * u64::from(c));
        [a, b, c, d] = [high_c ^ b ^ key[0], low_c, high_a ^ d ^ key[1], low_a];
        key = [key[0].wrapping_add(KEY_STEPS[0]), key[1].wrapping_add(KEY_STEPS[1])];
    }
    [u64::from(a) << 32 | u64::from(b), u64::from(c) << 32 | u64::from(d)]
}

/// The top 24 bits of a lane as a number in `[0, 1)`.
#[inline(always)]
pub(crate) fn uniform_f32(lane: u64) -> f32 {
    (lane >> 40) as i32 as f32 / (1 << 24) as f32
}

/// The top 53 bits of a lane as a number in `[0, 1)`.
#[inline(always)]
pub(crate) fn uniform_f64(lane: u64) -> f64 {
    (lane >> 11) as f64 / (1u64 << 53) as f64
}

#[cfg(test)]
mod tests {
    #[test]
    fn matches_the_published_known_answers() {
        assert_eq!(super::bits(0, 0, 0), [0x6627_e8d5_e169_c58d, 0xbc57_ac4c_9b00_dbd8]);
        let ones = u64::MAX;
        assert_eq!(super::bits(ones, ones, ones), [0x408f_276d_41c8_3b0e, 0xa20b_c7c6_6d54_51fd]);
    }
}
