//! What each token attends to: the keys and values of those so far, or its own document.

use gpu_tensor::fused::{AttentionOptions, attention};
use gpu_tensor::{DType, Device, Result, Tensor};

/// By default it keeps nothing, as for training.
#[derive(Debug, Default)]
pub struct Cache {
    /// How many tokens it has room for, and how many it has seen.
    capacity: usize,
    len: usize,
    /// The keys and then the values of each layer in turn, `[batch, heads, capacity, size]`. Each is taken
    /// from the front and put at the back, so that it has one owner while it is written in place.
    rooms: std::collections::VecDeque<Tensor>,
    /// For packed rows, each token's position and the number of its document.
    packing: Option<[Tensor; 2]>,
}

impl Cache {
    pub(super) fn with_capacity(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    /// A document starts at each of `positions` that is 0.
    #[track_caller]
    pub(super) fn packed(positions: &Tensor) -> Result<Self> {
        let documents = positions.eq(0)?.to_dtype(DType::I32)?.cumsum(1)?;
        Ok(Self { packing: Some([positions.clone(), documents]), ..Self::default() })
    }

    /// Those of the next `count` tokens.
    pub(super) fn positions(&self, count: usize, device: &Device) -> Result<Tensor> {
        match &self.packing {
            Some([positions, _]) => Ok(positions.clone()),
            None => Tensor::arange(count, device)? + self.len as i64,
        }
    }

    /// Follows a pass of every layer over `count` tokens.
    pub(super) fn advance(&mut self, count: usize) {
        self.len += count;
    }

    /// The next layer's causal attention, from heads of `[batch, heads, length, size]` to
    /// `[batch, length, heads * size]`.
    #[track_caller]
    pub(super) fn attend(
        &mut self,
        query: &Tensor,
        key: Tensor,
        value: Tensor,
        dropout: f64,
    ) -> Result<Tensor> {
        let (key, value) = (self.with_earlier(key)?, self.with_earlier(value)?);
        let mut options = AttentionOptions::new().causal(true).dropout(dropout);
        if let Some([_, documents]) = &self.packing {
            options = options.documents(documents.clone());
        }
        attention(query, &key, &value, &options)?.transpose(1, 2)?.flatten(2, 3)
    }

    fn with_earlier(&mut self, new: Tensor) -> Result<Tensor> {
        if self.capacity == 0 {
            return Ok(new);
        }
        let [batch, heads, count, size] = new.dims()?;
        let room = match (self.len > 0).then(|| self.rooms.pop_front()).flatten() {
            Some(room) => room,
            None => Tensor::zeros(&[batch, heads, self.capacity, size], new.dtype(), new.device())?,
        };
        self.rooms.push_back_mut(room.add_at(2, self.len, &new)?).narrow(2, 0, self.len + count)
    }
}

/// From `[batch, length, heads * size]` to `[batch, heads, length, size]`.
#[track_caller]
pub(super) fn into_heads(projected: &Tensor, size: usize) -> Result<Tensor> {
    let [batch, length, width] = projected.dims()?;
    projected.reshape(&[batch, length, width / size, size])?.transpose(1, 2)
}
