//! Sizes and options at random, and attention as it is defined.

use gpu_tensor::fused::{AttentionOptions, attention, dropout};
use gpu_tensor::{Backward, DType, Device, Generator, KeepDim, Result, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mask {
    None,
    Allows,
    Nothing,
    Bias,
    LearnedBias,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub batch: usize,
    pub key_heads: usize,
    pub group: usize,
    pub queries: usize,
    pub keys: usize,
    pub size: usize,
    pub value_size: usize,
    pub causal: bool,
    pub lengths: bool,
    pub documents: bool,
    pub mask: Mask,
    pub dropout: f64,
    /// Whether the inputs lie with their heads side by side, from an odd address.
    pub strided: bool,
    pub twice: bool,
}

impl Default for Case {
    #[rustfmt::skip]
    fn default() -> Self {
        Self {
            batch: 2, key_heads: 2, group: 1, queries: 3, keys: 4, size: 4, value_size: 4, causal: false, lengths: false,
            documents: false, mask: Mask::None, dropout: 0.0, strided: false, twice: false,
        }
    }
}

pub fn cases(count: usize, lengths: &[usize], sizes: &[usize]) -> Vec<Case> {
    let mut state = 1u64;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % bound
    };
    let case = |number: usize| {
        let (queries, size) = (lengths[below(lengths.len())], sizes[number % sizes.len()]);
        let keys = if below(2) == 0 { queries } else { lengths[below(lengths.len())] };
        Case {
            batch: 1 + below(3),
            key_heads: 1 + below(2),
            group: 1 + below(3),
            queries,
            keys,
            size,
            value_size: if below(4) == 0 { sizes[below(sizes.len())] } else { size },
            causal: below(2) == 0,
            lengths: below(3) == 0,
            documents: below(3) == 0 && queries <= keys,
            mask: [Mask::Allows, Mask::Bias, Mask::Allows, Mask::LearnedBias]
                .get(below(10))
                .copied()
                .unwrap_or(Mask::None),
            dropout: if below(4) == 0 { 0.3 } else { 0.0 },
            strided: below(2) == 0,
            twice: false,
        }
    };
    (0..count).map(case).collect()
}

impl Case {
    /// The output and the gradients, from the op if `fused`, and else from its definition.
    pub fn results(&self, device: &Device, dtype: DType, fused: bool) -> Result<Vec<Tensor>> {
        let (&Self { batch, key_heads, queries, keys, .. }, generator) = (self, Generator::new(7));
        let heads = key_heads * self.group;
        // Multiples of 1/64 are the same in every type.
        let random = |shape: &[usize]| {
            (generator.randint(-96..96, shape, device)? / 64)?.to_dtype(dtype)?.detach()
        };
        let operand = |[heads, length, size]: [usize; 3]| match self.strided {
            true => random(&[batch, length, heads, size + 1])?.narrow(3, 1, size)?.transpose(1, 2),
            false => random(&[batch, heads, length, size]),
        };
        let shapes = [
            [heads, queries, self.size],
            [key_heads, keys, self.size],
            [key_heads, keys, self.value_size],
        ];
        let mut inputs = shapes
            .into_iter()
            .map(|shape| operand(shape)?.with_grad())
            .collect::<Result<Vec<_>>>()?;
        let seed = operand([heads, queries, self.value_size])?;
        let mask = match self.mask {
            Mask::None => None,
            Mask::Allows => Some(random(&[batch, 1, queries, keys])?.gt(-0.5)?),
            Mask::Nothing => Some(Tensor::zeros(&[], DType::Bool, device)?),
            Mask::Bias => Some(
                random(&[heads, queries, keys])?
                    .masked_fill(&random(&[keys])?.gt(1)?, f64::NEG_INFINITY)?,
            ),
            Mask::LearnedBias => {
                Some(inputs.push_mut(random(&[heads, 1, keys])?.with_grad()?).clone())
            }
        };
        let lengths = Vec::from_iter(
            (0..batch).map(|at| if self.lengths { keys * (2 - at % 3) / 3 } else { keys } as i64),
        );
        let document = |at: usize| {
            if self.documents { (at * 7 / (keys + 3) + at % keys / 150) as i32 % 2 } else { 0 }
        };
        let documents = Vec::from_iter((0..batch * keys).map(document));

        device.generator().set_state(Generator::new(3).state());
        let output = if fused {
            let mut options = AttentionOptions::new().causal(self.causal).dropout(self.dropout);
            options = mask.into_iter().fold(options, AttentionOptions::mask);
            if self.lengths {
                options = options.lengths(Tensor::from_slice(&lengths, &[batch], device)?);
            }
            if self.documents {
                options =
                    options.documents(Tensor::from_slice(&documents, &[batch, keys], device)?);
            }
            attention(&inputs[0], &inputs[1], &inputs[2], &options)?
        } else {
            self.defined(&inputs, self.allowed(&lengths, &documents, device)?, mask)?
        };
        let mut gradients = Backward::seeded(&output, seed).record(self.twice).run()?;
        if self.twice {
            let squares =
                inputs.iter().map(|input| gradients.get(input).unwrap().square()?.sum(..));
            gradients = squares.reduce(|a, b| a? + b).unwrap()?.backward()?;
        }
        let of_inputs = inputs.iter().map(|input| gradients.remove(input).unwrap());
        Ok([output].into_iter().chain(of_inputs).collect())
    }

    fn allowed(&self, lengths: &[i64], documents: &[i32], device: &Device) -> Result<Tensor> {
        let (&Self { batch, queries, keys, .. }, mut allowed) = (self, Vec::new());
        for (sequence, query) in
            (0..batch).flat_map(|sequence| (0..queries).map(move |query| (sequence, query)))
        {
            let (place, documents) =
                ((query + keys) as i64 - queries as i64, &documents[sequence * keys..]);
            allowed.extend((0..keys as i64).map(|key| {
                let between = || &documents[key.min(place) as usize..=key.max(place) as usize];
                let is_apart = self.documents
                    && between().iter().any(|&other| other != documents[key as usize]);
                key < lengths[sequence] && !(self.causal && key > place) && !is_apart
            }));
        }
        Tensor::from_slice(&allowed, &[batch, 1, queries, keys], device)
    }

    fn defined(
        &self,
        inputs: &[Tensor],
        mut allowed: Tensor,
        mask: Option<Tensor>,
    ) -> Result<Tensor> {
        let key_heads = Tensor::arange(self.key_heads * self.group, allowed.device())?
            .floor_div(self.group as i64)?;
        let [key, value] = [1, 2].map(|at| inputs[at].index_select(1, &key_heads));
        let mut scores = (inputs[0].matmul(&key?.t()?)? / (self.size as f64).sqrt())?;
        match mask {
            Some(mask) if mask.dtype() == DType::Bool => allowed = allowed.logical_and(mask)?,
            Some(bias) => scores = (scores + bias)?,
            None => {}
        }
        let powers = allowed.if_else(scores.exp()?, 0)?;
        let totals = powers.sum(KeepDim(3))?;
        dropout(&(powers / totals.eq(0)?.if_else(1, &totals))?, self.dropout)?.matmul(&value?)
    }
}
