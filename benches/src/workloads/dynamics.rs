//! `dynamics`: fits `x' = x + (A + pB)x + uC` with an L1 penalty, one transition a step.

use gpu_nn::{Adam, Module, mse_loss};
use gpu_tensor::{DType, Device, Parameter, Result, Tensor};

use super::{Definition, Workload, values};
use crate::case::{Case, Key};

pub const DEFINITION: Definition = Definition {
    name: "dynamics",
    keys: &[Key::Size("n", 15_888), Key::Switch("literal")],
    build: |case, device| Ok(Box::new(Dynamics::random(case, device)?)),
};

const STATES: usize = 2826;

#[derive(Module)]
struct Model {
    a: Parameter,
    b: Parameter,
    c: Parameter,
}

struct Dynamics {
    model: Model,
    adam: Adam,
    states: Tensor,
    u: Tensor,
    p: Tensor,
    literal: bool,
    clock: usize,
}

impl Dynamics {
    fn random(case: &Case, device: &Device) -> Result<Self> {
        let n = case.size("n");
        let weight = |shape| Parameter::new((0.5 * Tensor::randn(shape, DType::F32, device)?)?);
        let data = |shape| Tensor::rand(shape, DType::F32, device)?.detach();
        let (square, states) = ([n, n], [STATES, n]);
        let model = Model { a: weight(&square)?, b: weight(&square)?, c: weight(&square[..1])? };
        Self::new(
            model,
            [data(&states)?, data(&[STATES])?, data(&[STATES])?],
            case.is_on("literal"),
        )
    }

    fn new(model: Model, [states, u, p]: [Tensor; 3], literal: bool) -> Result<Self> {
        let adam = Adam::new(model.parameters(), 1e-3)?;
        Ok(Self { model, adam, states, u, p, literal, clock: 0 })
    }

    fn loss(&self, t: isize) -> Result<Tensor> {
        let [a, b, c] = [&self.model.a, &self.model.b, &self.model.c].map(Parameter::tensor);
        let (x, u, p) = (self.states.select(0, t)?, self.u.select(0, t)?, self.p.select(0, t)?);
        let change = if self.literal {
            let matrices = (&a + p.reshape(&[1, 1, 1])? * &b)?;
            matrices.matmul(&x.reshape(&[1, x.len(), 1])?)?.reshape(x.shape())?
        } else {
            (&a + p * &b)?.matmul(&x)?
        };
        let error = mse_loss(&((x + change)? + u * c)?, &self.states.select(0, t + 1)?)?;
        (error + 1e-4 * a.norm(1.0, ..)?)? + 1e-6 * b.norm(1.0, ..)?
    }
}

impl Workload for Dynamics {
    fn update(&mut self) -> Result<()> {
        let loss = self.loss(self.clock as isize)?;
        self.adam.step(loss.backward()?)?;
        self.clock = (self.clock + 1) % (self.states.size(0)? - 1);
        Ok(())
    }

    fn results(&self) -> Vec<Tensor> {
        values(&self.model)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    fn assert_matches_pytorch(device: &Device) -> Result<()> {
        let fixture: HashMap<String, (Vec<usize>, Vec<f32>)> =
            serde_json::from_str(include_str!("../../peers/dynamics_fixture.json")).unwrap();
        let tensor = |name: &str| Tensor::from_slice(&fixture[name].1, &fixture[name].0, device);
        let weight = |name| Parameter::new(tensor(name)?);
        for literal in [false, true] {
            let model = Model { a: weight("a")?, b: weight("b")?, c: weight("c")? };
            let data = [tensor("states")?, tensor("u")?, tensor("p")?];
            let mut dynamics = Dynamics::new(model, data, literal)?;
            (0..10).try_for_each(|_| dynamics.update())?;
            for (ours, name) in dynamics.results().iter().zip(["a_after", "b_after", "c_after"]) {
                let error = (ours - tensor(name))?.abs()?.max(..)?.item::<f32>()?;
                assert!(error < 1e-6, "{name} is off by {error}");
            }
        }
        Ok(())
    }

    #[test]
    fn ten_steps_give_the_parameters_of_pytorch() -> Result<()> {
        assert_matches_pytorch(&Device::cpu().open()?)
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn ten_steps_on_a_gpu_give_the_parameters_of_pytorch() -> Result<()> {
        assert_matches_pytorch(&Device::cuda(0).open()?)
    }
}
