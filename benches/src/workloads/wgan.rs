//! `wgan`: a Wasserstein GAN with a gradient penalty, on 28 x 28 images.

use gpu_nn::{Adam, BatchNorm2d, Conv2d, ConvTranspose2d, Linear, Module};
use gpu_tensor::{Backward, DType, Device, Result, Tensor, no_grad};

use super::{Definition, Workload, values};
use crate::case::{Case, Key};

pub const DEFINITION: Definition = Definition {
    name: "wgan",
    keys: &[Key::Size("batch", 50), Key::Size("hidden", 4096), Key::Switch("batchnorm")],
    build: |case, device| {
        if !case.size("hidden").is_multiple_of(64) {
            return Err(gpu_train::Error::Usage("hidden must be a multiple of 64".into()));
        }
        Ok(Box::new(Wgan::new(case, device)?))
    },
};

const NOISE: usize = 128;
const SIDE: usize = 28;
const PIXELS: usize = SIDE * SIDE;
const CRITIC_UPDATES: usize = 5;

#[derive(Module)]
struct Generator {
    project: Linear,
    up: Vec<ConvTranspose2d>,
    out: ConvTranspose2d,
}

impl Generator {
    fn new(hidden: usize, device: &Device) -> Result<Self> {
        Ok(Self {
            project: Linear::new(NOISE, hidden, device)?,
            up: vec![
                ConvTranspose2d::new(hidden / 16, hidden / 32, 5, device)?,
                ConvTranspose2d::new(hidden / 32, hidden / 64, 5, device)?,
            ],
            out: ConvTranspose2d::builder(hidden / 64, 1, 8).stride(2).build(device)?,
        })
    }

    fn draw(&self, batch: usize, device: &Device) -> Result<Tensor> {
        let x = self.project.forward(&Tensor::randn(&[batch, NOISE], DType::F32, device)?)?;
        let x = x.relu()?.reshape(&[batch, x.size(1)? / 16, 4, 4])?;
        let x = self.up[0].forward(&x)?.relu()?.narrow(2, 0, 7)?.narrow(3, 0, 7)?;
        let x = self.up[1].forward(&x)?.relu()?;
        self.out.forward(&x)?.sigmoid()?.reshape(&[batch, PIXELS])
    }
}

/// It has either convolutions, each with its BatchNorm, or dense layers.
#[derive(Module)]
struct Critic {
    convolutions: Vec<Conv2d>,
    norms: Vec<BatchNorm2d>,
    dense: Vec<Linear>,
    score: Linear,
}

impl Critic {
    fn new(hidden: usize, batchnorm: bool, device: &Device) -> Result<Self> {
        let (mut convolutions, mut norms, mut dense) = (Vec::new(), Vec::new(), Vec::new());
        if batchnorm {
            for channels in [1, hidden / 64, hidden / 32, hidden / 16].windows(2) {
                let layer = Conv2d::builder(channels[0], channels[1], 5).stride(2).padding(2);
                convolutions.push(layer.build(device)?);
                norms.push(BatchNorm2d::new(channels[1], device)?);
            }
        } else {
            for inputs in [PIXELS, hidden, hidden, hidden, hidden] {
                dense.push(Linear::new(inputs, hidden, device)?);
            }
        }
        Ok(Self { convolutions, norms, dense, score: Linear::new(hidden, 1, device)? })
    }

    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let mut x = images.reshape(&[images.size(0)?, 1, SIDE, SIDE])?;
        for (convolution, norm) in self.convolutions.iter().zip(&self.norms) {
            x = norm.forward(&convolution.forward(&x)?)?.relu()?;
        }
        x = x.flatten(1, -1)?;
        for layer in &self.dense {
            x = layer.forward(&x)?.relu()?;
        }
        self.score.forward(&x)
    }
}

struct Wgan {
    generator: Generator,
    critic: Critic,
    generator_adam: Adam,
    critic_adam: Adam,
    real: Tensor,
    updates: usize,
}

impl Wgan {
    fn new(case: &Case, device: &Device) -> Result<Self> {
        let generator = Generator::new(case.size("hidden"), device)?;
        let critic = Critic::new(case.size("hidden"), case.is_on("batchnorm"), device)?;
        let adam = |parameters| Adam::builder(1e-4).betas(0.5, 0.9).build(parameters);
        Ok(Self {
            generator_adam: adam(generator.parameters())?,
            critic_adam: adam(critic.parameters())?,
            generator,
            critic,
            real: Tensor::rand(&[case.size("batch"), PIXELS], DType::F32, device)?.detach()?,
            updates: 0,
        })
    }

    fn update_critic(&mut self) -> Result<()> {
        let (critic, real) = (&self.critic, &self.real);
        let (batch, device) = (real.size(0)?, real.device());
        let fake = no_grad(|| self.generator.draw(batch, device))?;
        let mixed = fake.lerp(real, Tensor::rand(&[batch, 1], DType::F32, device)?)?.with_grad()?;
        let scores = critic.forward(&mixed)?.sum(..)?;
        let slopes = Backward::of(&scores).wanting([&mixed]).record(true).run()?;
        let slope = slopes.get(&mixed).expect("the scores depend on the images");
        let penalty = (slope.norm(2.0, 1)? - 1.0)?.square()?.mean(..)?;
        let distance = (critic.forward(&fake)?.mean(..)? - critic.forward(real)?.mean(..)?)?;
        let loss = (distance + 10.0 * penalty)?;
        self.critic_adam.step(Backward::of(&loss).wanting(&critic.parameters()).run()?)
    }

    fn update_generator(&mut self) -> Result<()> {
        let fake = self.generator.draw(self.real.size(0)?, self.real.device())?;
        let loss = (-self.critic.forward(&fake)?.mean(..)?)?;
        self.generator_adam.step(Backward::of(&loss).wanting(&self.generator.parameters()).run()?)
    }
}

impl Workload for Wgan {
    fn update(&mut self) -> Result<()> {
        match self.updates % self.updates_per_step() {
            CRITIC_UPDATES => self.update_generator()?,
            _ => self.update_critic()?,
        }
        self.updates += 1;
        Ok(())
    }

    fn updates_per_step(&self) -> usize {
        CRITIC_UPDATES + 1
    }

    fn results(&self) -> Vec<Tensor> {
        [values(&self.generator), values(&self.critic)].concat()
    }
}
