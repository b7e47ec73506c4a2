//! Which keys each query attends to.

use crate::base::{DType, Error, Result, broadcast_shapes, ensure};
use crate::formula::formula;
use crate::ops::map::Wanted;
use crate::tensor::Tensor;

use super::NAME;

/// The options of [`attention`](super::attention). A key counts only if all of them allow it.
///
/// If there are fewer queries than keys, the queries are the last of the sequence, as they are when the
/// earlier keys come from a cache.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionOptions {
    pub(super) causal: bool,
    pub(super) scale: Option<f64>,
    pub(super) dropout: f64,
    pub(super) mask: Option<Tensor>,
    lengths: Option<Tensor>,
    documents: Option<Tensor>,
}

impl AttentionOptions {
    /// Every query attends to every key.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether a query attends only to the keys up to its own place.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// What the scores are multiplied by, which must be above 0. By default, `1 / sqrt(size)`.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// The probability of dropping each share, after the softmax.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// How many keys each sequence has, as integers `[batch]`. The rest are padding, which must be
    /// finite. A length out of range is [bad data](Error::BadData).
    pub fn lengths(self, lengths: Tensor) -> Self {
        Self { lengths: Some(lengths), ..self }
    }

    /// Integers `[batch, keys]`, in which each run of equal ones is a document. A query attends only
    /// within its own.
    pub fn documents(self, documents: Tensor) -> Self {
        Self { documents: Some(documents), ..self }
    }

    /// `bool` that is true where a key counts, or floats that are added to the scaled scores. It is
    /// broadcast to `[batch, heads, queries, keys]`. The other options are quicker, since they skip
    /// what does not count. If it needs a gradient, all the scores are stored.
    pub fn mask(self, mask: Tensor) -> Self {
        Self { mask: Some(mask), ..self }
    }

    /// `scores` is `[batch, heads, queries, keys]`.
    #[track_caller]
    pub(super) fn check(&self, scores: [usize; 4], dtype: DType) -> Result<()> {
        let (&Self { scale, dropout, .. }, [batch, _, queries, keys]) = (self, scores);
        ensure!(
            scale.is_none_or(|scale| (scale as f32).is_normal() && scale > 0.0),
            NAME,
            "the scale must be finite and above 0, not {scale:?}"
        );
        ensure!(
            (0.0..=1.0).contains(&dropout),
            NAME,
            "the dropout probability must be from 0 to 1, not {dropout}"
        );
        if let Some(mask) = &self.mask {
            let fits = broadcast_shapes(mask.shape(), &scores).is_some_and(|both| *both == scores);
            ensure!(
                fits,
                NAME,
                "the mask, {:?}, does not broadcast to the scores, {scores:?}",
                mask.shape()
            );
            let suits = mask.dtype() == DType::Bool || mask.dtype().widened() == dtype.widened();
            ensure!(suits, NAME, "the mask must be bool or {dtype}, not {}", mask.dtype());
        }
        for (role, given, shape) in [
            ("lengths", &self.lengths, &[batch][..]),
            ("documents", &self.documents, &[batch, keys]),
        ] {
            let given = given.as_ref().map_or(shape, Tensor::shape);
            ensure!(given == shape, NAME, "the {role} must be {shape:?}, not {given:?}");
        }
        ensure!(
            self.documents.is_none() || queries <= keys,
            NAME,
            "with documents, {queries} queries cannot be the last of {keys} keys"
        );
        Ok(())
    }
}

/// The options, as the spans that the primitive takes. Those of the keys are only made for a gradient.
pub(super) struct Limits {
    causal: bool,
    queries: i64,
    /// The keys' places, and for each the start of its document and the end.
    places: Tensor,
    starts: Tensor,
    ends: Tensor,
    /// `[batch, 1]`
    lengths: Tensor,
}

impl Limits {
    #[track_caller]
    pub fn new(options: &AttentionOptions, query: &Tensor, keys: usize) -> Result<Self> {
        let device = query.device();
        let (places, all) = (Tensor::arange(keys, device)?.unsqueeze(0)?, keys as i64);
        let lengths = match &options.lengths {
            // Looking them up checks them.
            Some(lengths) => {
                Tensor::arange(keys + 1, device)?.index_select(0, lengths)?.unsqueeze(1)?
            }
            None => Tensor::full(&[1, 1], all, DType::I64, device)?,
        };
        let starts_of = |documents: &Tensor| {
            let earlier = documents.pad(1, [1, 0], 0)?.narrow(1, 0, keys)?;
            Ok::<_, Error>(documents.ne(earlier)?.if_else(&places, 0)?.cummax(1)?.0)
        };
        let (starts, ends) =
            match options.documents.as_ref().map(|given| given.as_indices(NAME)).transpose()? {
                Some(documents) => {
                    (starts_of(&documents)?, (all - starts_of(&documents.flip(1)?)?.flip(1)?)?)
                }
                None => (places.zeros_like()?, places.full_like(all)?),
            };
        Ok(Self {
            causal: options.causal,
            queries: query.shape()[2] as i64,
            places,
            starts,
            ends,
            lengths,
        })
    }

    /// How far the first query is from the first key.
    fn offset(&self) -> i64 {
        self.places.len() as i64 - self.queries
    }

    /// `[batch or 1, 1, queries, 2]`
    pub fn of_queries(&self) -> Result<Tensor> {
        let (queries, device) = (self.queries as usize, self.places.device());
        // With more queries than keys there are no documents, and every key has the same limits.
        let own = |of: &Tensor, otherwise: usize| match usize::try_from(self.offset()) {
            Ok(offset) => of.narrow(1, offset, queries),
            Err(_) => Tensor::full(&[1, queries], otherwise as i64, DType::I64, device),
        };
        let mut ends = own(&self.ends, self.places.len())?.minimum(&self.lengths)?;
        if self.causal {
            ends = ends.minimum(Tensor::arange(queries, device)? + (self.offset() + 1))?;
        }
        as_spans(own(&self.starts, 0)?, ends)
    }

    /// `[batch or 1, 1, keys, 2]`
    pub fn of_keys(&self) -> Result<Tensor> {
        let offset = self.offset();
        let firsts =
            if self.causal { (&self.places - offset)? } else { (&self.starts - offset.max(0))? };
        as_spans(
            self.places.lt(&self.lengths)?.if_else(firsts, self.queries)?,
            (&self.ends - offset)?,
        )
    }
}

fn as_spans(firsts: Tensor, ends: Tensor) -> Result<Tensor> {
    let (is_end, wanted) = (
        Tensor::arange(2, ends.device())?,
        Wanted { dtype: Some(DType::I32), order: Some(&[0, 1, 2]) },
    );
    let either = formula!(|first, end, is_end| is_end.if_else(end, first).relu());
    either
        .map_as(NAME, &[&firsts.unsqueeze(2)?, &ends.unsqueeze(2)?, &is_end], &[], wanted)?
        .unsqueeze(1)
}
