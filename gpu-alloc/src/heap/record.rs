//! What is known of a block besides its place.

use crate::{ALIGNMENT, Purpose, Tag};
use std::panic::Location;

/// Half a cache line. The tag is stored field by field, so that the rest fits in its padding.
#[derive(Clone, Copy)]
#[repr(align(32))]
pub struct Record {
    site: &'static Location<'static>,
    label: &'static str,
    purpose: Purpose,
    /// The block's charge less the bytes asked for.
    pub rounding: u8,
    /// False once the `Block` has dropped and only pins keep the bytes.
    pub owned: bool,
}

const _: () = assert!(size_of::<Option<Record>>() == 32 && ALIGNMENT <= 1 << u8::BITS);

impl Record {
    #[inline]
    pub fn new(Tag { purpose, site, label }: Tag, len: usize) -> Self {
        let rounding = (len.wrapping_neg() % ALIGNMENT) as u8;
        Self { site, label, purpose, rounding, owned: true }
    }

    pub fn tag(&self) -> Tag {
        Tag { purpose: self.purpose, site: self.site, label: self.label }
    }

    pub fn retag(&mut self, tag: Tag) {
        Tag { purpose: self.purpose, site: self.site, label: self.label } = tag;
    }
}
