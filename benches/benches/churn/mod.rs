//! A steady load for any allocator: many live blocks, of sizes from 256 bytes to 128 KiB.

pub struct Churn<B, A> {
    blocks: Vec<Option<B>>,
    allocate: A,
    state: u64,
}

impl<B, A: FnMut(usize) -> B> Churn<B, A> {
    /// Allocates `count` blocks and replaces as many, so that there are holes among them.
    pub fn new(count: usize, allocate: A) -> Self {
        let mut churn = Self { blocks: Vec::new(), allocate, state: 1 };
        churn.blocks = (0..count).map(|_| Some(churn.block())).collect();
        (0..count).for_each(|_| churn.replace_one());
        churn
    }

    /// Allocates a block and frees it at once, as a temporary would be.
    pub fn temporary(&mut self) {
        drop(std::hint::black_box(self.block()));
    }

    /// Frees a random block and allocates another. Among many blocks this misses the cache.
    pub fn replace_one(&mut self) {
        let slot = ((self.random() * self.blocks.len() as u64) >> 32) as usize;
        self.blocks[slot] = None;
        self.blocks[slot] = Some(self.block());
    }

    fn block(&mut self) -> B {
        let bits = self.random() as usize;
        (self.allocate)(256 + ((bits >> 15) >> (bits % 8)))
    }

    /// 32 random bits.
    fn random(&mut self) -> u64 {
        self.state = self.state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        self.state >> 32
    }
}
