//! Models that index, route or branch.

use gpu_nn::functional::gelu;
use gpu_nn::{Embedding, Flatten, Linear, Module, Sequential};
use gpu_tensor::{Result, Tensor};

use super::{each, indices, input, shrink_output};
use crate::case::Key;
use crate::workloads::Definition;

/// Messages along eight random edges for each node.
pub const GRAPH: Definition = Definition {
    name: "graph",
    keys: &[Key::Size("layers", 24), Key::Size("nodes", 16384), Key::Size("width", 128)],
    build: |case, device| {
        let [layers, nodes, width] = ["layers", "nodes", "width"].map(|key| case.size(key));
        let layers = each(layers, || Linear::new(width, width, device))?;
        shrink_output(layers, device, move |layers, device| {
            let (x, edges) =
                (input(&[nodes, width], device)?, indices(nodes, &[2, 8 * nodes], device)?);
            let (from, to) = (edges.select(0, 0)?, edges.select(0, 1)?);
            layers.iter().try_fold(x, |x, layer| {
                let difference = (x.index_select(0, &from)? - x.index_select(0, &to))?;
                let message = (layer.forward(&difference)?.tanh()? * 0.1)?;
                x.index_add(0, &to, &message)
            })
        })
    },
};

pub const EXPERTS: Definition = Definition {
    name: "experts",
    keys: &[Key::Size("layers", 16), Key::Size("batch", 16384), Key::Size("width", 256)],
    build: |case, device| {
        let [layers, batch, width] = ["layers", "batch", "width"].map(|key| case.size(key));
        let layers = each(layers, || {
            let gate = Linear::new(width, 4, device)?;
            Ok(Mixture { gate, experts: each(4, || Linear::new(width, width, device))? })
        })?;
        shrink_output(layers, device, move |layers, device| {
            layers.iter().try_fold(input(&[batch, width], device)?, |x, layer| layer.forward(&x))
        })
    },
};

/// Each expert takes the half of the rows that its gate likes best.
#[derive(Module)]
struct Mixture {
    gate: Linear,
    experts: Vec<Linear>,
}

impl Mixture {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let shares = self.gate.forward(x)?.softmax(-1)?;
        (0..).zip(&self.experts).try_fold(x.clone(), |y, (number, expert)| {
            let (share, rows) = shares.select(1, number)?.topk(x.size(0)? / 2, 0)?;
            let answer = gelu(&expert.forward(&x.index_select(0, &rows)?)?)?;
            y.index_add(0, &rows, &(answer * share.unsqueeze(1))?)
        })
    }
}

pub const EMBEDDING: Definition = Definition {
    name: "embedding",
    keys: &[Key::Size("entries", 1_000_000), Key::Size("batch", 8192)],
    build: |case, device| {
        let (entries, batch, fields, width) = (case.size("entries"), case.size("batch"), 26, 64);
        let model = Sequential::new()
            .then(Embedding::new(entries, width, device)?)
            .then(Flatten::new(1, -1))
            .then(Linear::new(fields * width, 1, device)?);
        shrink_output(model, device, move |model, device| {
            model.forward(&indices(entries, &[batch, fields], device)?)
        })
    },
};

/// A recursive network over a binary tree, whose lopsided shape follows from the key `shape`.
pub const TREE: Definition = Definition {
    name: "tree",
    keys: &[
        Key::Size("leaves", 128),
        Key::Size("batch", 4096),
        Key::Size("width", 256),
        Key::Size("shape", 12345),
    ],
    build: |case, device| {
        let [leaves, batch, width] = ["leaves", "batch", "width"].map(|key| case.size(key));
        let shape = case.size("shape") as u64;
        let leaf = Linear::new(width, width, device)?;
        let tree = Tree { leaf, join: Linear::new(2 * width, 2 * width, device)? };
        shrink_output(tree, device, move |tree, device| {
            tree.forward(&input(&[batch, width], device)?, leaves, shape)
        })
    },
};

#[derive(Module)]
struct Tree {
    leaf: Linear,
    join: Linear,
}

impl Tree {
    /// Shifts a leaf or joins the top two subtrees, as a congruential generator decides.
    fn forward(&self, x: &Tensor, leaves: usize, mut random: u64) -> Result<Tensor> {
        let (mut stack, mut left) = (Vec::new(), leaves);
        while left > 0 || stack.len() > 1 {
            random = random.wrapping_mul(6364136223846793005).wrapping_add(1);
            let node = if left > 0 && (stack.len() < 2 || (random >> 40) % 5 < 2) {
                left -= 1;
                self.leaf.forward(&(x * (left as f64 / leaves as f64))?)?.tanh()?
            } else {
                let pair = stack.split_off(stack.len() - 2);
                let gates = self.join.forward(&Tensor::cat(&pair, 1)?)?.chunk(2, 1)?;
                (gates[0].sigmoid()? * gates[1].tanh() + ((&pair[0] + &pair[1])? * 0.5)?)?
            };
            stack.push(node);
        }
        Ok(stack.remove(0))
    }
}
