//! Folds slices, in an order that depends on their length alone.

use super::number::Number;

/// Independent running values: two vectors of `f32`.
const LANES: usize = 16;

/// A [`Fold`](crate::backend::Fold) as a type, so that its loops are compiled for it.
pub(super) trait Combine {
    fn identity<T: Number>() -> T;
    fn combine<T: Number>(a: T, b: T) -> T;

    /// Folds in the values' own type, which is accurate for a few hundred of them.
    #[inline(always)]
    fn fold<T: Number>(values: &[T]) -> T {
        let (chunks, rest) = values.as_chunks::<LANES>();
        let mut total = Self::identity();
        if let Some((&first, chunks)) = chunks.split_first() {
            let mut lanes = first;
            for chunk in chunks {
                for lane in 0..LANES {
                    lanes[lane] = Self::combine(lanes[lane], chunk[lane]);
                }
            }
            for half in [LANES / 2, LANES / 4, LANES / 8, LANES / 16] {
                for lane in 0..half {
                    lanes[lane] = Self::combine(lanes[lane], lanes[lane + half]);
                }
            }
            total = Self::combine(total, lanes[0]);
        }
        for &value in rest {
            total = Self::combine(total, value);
        }
        total
    }
}

macro_rules! folds {
    ($($name:ident: $identity:ident, $combine:ident;)*) => {$(
        pub(super) struct $name;

        impl Combine for $name {
            #[inline(always)]
            fn identity<T: Number>() -> T {
                T::$identity
            }

            #[inline(always)]
            fn combine<T: Number>(a: T, b: T) -> T {
                a.$combine(b)
            }
        }
    )*};
}
folds! {
    Sum: ZERO, add;
    Product: ONE, mul;
    Max: LOWEST, larger;
    Min: HIGHEST, smaller;
}
