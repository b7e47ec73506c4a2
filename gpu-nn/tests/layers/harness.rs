//! Compares layers with what `fixtures/harness.py` recorded from PyTorch.

use gpu_nn::{Layer, Module, Parameter};
use gpu_tensor::{Backward, DType, Device, Gradients, Result, Role, Tensor};
use safetensors::{Dtype, SafeTensors};

/// Declares tests that each run the case of their name from a fixture file, in f64 and in f32, on
/// the CPU and on a GPU: `cases! { "fixtures/dense.safetensors"; linear => |case| { ... } }`.
macro_rules! cases {
    ($file:literal; $($name:ident => |$case:ident| $body:block)*) => {$(
        mod $name {
            use super::*;

            fn run(device: gpu_tensor::DeviceBuilder) -> gpu_tensor::Result<()> {
                let device = device.guard_bytes(true).open()?;
                crate::harness::run(include_bytes!($file), stringify!($name), &device, |$case| $body)
            }

            #[test]
            fn matches_pytorch() -> gpu_tensor::Result<()> {
                run(gpu_tensor::Device::cpu())
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn matches_pytorch_on_a_gpu() -> gpu_tensor::Result<()> {
                run(gpu_tensor::Device::cuda(0))
            }
        }
    )*};
}

/// Runs `test` in both types, and checks that it neither leaks nor writes out of bounds.
pub fn run(
    file: &[u8],
    name: &str,
    device: &Device,
    test: impl Fn(&Case<'_>) -> Result<()>,
) -> Result<()> {
    let file = &SafeTensors::deserialize(file).unwrap();
    for dtype in [DType::F64, DType::F32] {
        test(&Case { file, name, device, dtype })?;
        device.synchronize()?;
        device.check_guards()?;
        let memory = device.memory();
        assert_eq!(memory.live, memory.workspace, "{memory}");
    }
    Ok(())
}

/// One case of a fixture file, on one device and in one type.
pub struct Case<'a> {
    file: &'a SafeTensors<'a>,
    name: &'a str,
    pub device: &'a Device,
    pub dtype: DType,
}

impl Case<'_> {
    /// A recorded tensor. Floats are converted to the case's type.
    pub fn get(&self, name: &str) -> Result<Tensor> {
        let recorded = self.recorded(name)?;
        if recorded.dtype().is_float() { recorded.to_dtype(self.dtype) } else { Ok(recorded) }
    }

    fn recorded(&self, name: &str) -> Result<Tensor> {
        let entry = self.file.tensor(&format!("{}/{name}", self.name)).unwrap();
        let dtype = match entry.dtype() {
            Dtype::F64 => DType::F64,
            Dtype::I64 => DType::I64,
            Dtype::BOOL => DType::Bool,
            other => panic!("{name} is {other}"),
        };
        Tensor::from_bytes(entry.data(), dtype, entry.shape(), self.device)
    }

    /// The names recorded under `kind`, sorted.
    fn names(&self, kind: &str) -> Vec<&str> {
        let prefix = format!("{}/{kind}/", self.name);
        let mut names: Vec<_> =
            self.file.names().into_iter().filter_map(|name| name.strip_prefix(&prefix)).collect();
        names.sort_unstable();
        names
    }

    fn expect_names<T>(&self, kind: &str, named: &[(String, T)]) {
        let mut names: Vec<_> = named.iter().map(|(name, _)| name).collect();
        names.sort_unstable();
        assert_eq!(names, self.names(kind), "the names under {kind}");
    }

    /// Gives `module` the recorded `state`, whose names and shapes must be its own.
    pub fn load(&self, module: &impl Module) -> Result<()> {
        let state = module.named_state();
        self.expect_names("state", &state);
        for (name, parameter) in state {
            let value = self.get(&format!("state/{name}"))?;
            assert_eq!(parameter.shape(), value.shape(), "the shape of {name}");
            parameter.assign(value)?;
        }
        Ok(())
    }

    /// Compares a tensor with a recorded one, relative to the largest element of that, or to 1.
    pub fn expect(&self, name: &str, actual: &Tensor) -> Result<()> {
        let (expected, dtype) = (self.recorded(name)?, self.dtype);
        assert_eq!(actual.shape(), expected.shape(), "the shape of {name}");
        assert!(actual.dtype() == dtype || !actual.dtype().is_float(), "{name} is {actual:?}");
        let values = |tensor: &Tensor| tensor.to_dtype(DType::F64)?.to_vec::<f64>();
        let (actual, expected) = (values(actual)?, values(&expected)?);
        let scale = expected.iter().fold(1.0, |scale, value| value.abs().max(scale));
        let tolerance = scale * if dtype == DType::F64 { 1e-11 } else { 2e-5 };
        for (index, (actual, expected)) in actual.into_iter().zip(expected).enumerate() {
            let close = (actual - expected).abs() <= tolerance;
            assert!(close, "{name}[{index}] in {dtype} is {actual}, not {expected}");
        }
        Ok(())
    }

    /// Compares tensors with all that were recorded under `kind`.
    pub fn expect_all(&self, kind: &str, named: &[(String, Tensor)]) -> Result<()> {
        self.expect_names(kind, named);
        named.iter().try_for_each(|(name, tensor)| self.expect(&format!("{kind}/{name}"), tensor))
    }

    /// [`Case::expect_all`] for the state of a module or an optimizer.
    pub fn expect_state(&self, kind: &str, state: Vec<(String, Parameter)>) -> Result<()> {
        let values: Vec<_> = state.into_iter().map(|(name, part)| (name, part.tensor())).collect();
        self.expect_all(kind, &values)
    }

    /// [`Case::check`] for a layer's own `forward`.
    pub fn check_layer(&self, layer: &impl Layer) -> Result<()> {
        self.check(layer, |inputs| Ok(vec![layer.forward(&inputs[0])?]))
    }

    /// [`Case::check`] for a function with no weights and one output.
    pub fn check_function(&self, function: impl Fn(&[Tensor]) -> Result<Tensor>) -> Result<()> {
        self.check(&None::<Parameter>, |inputs| Ok(vec![function(inputs)?]))
    }

    /// Checks all that `Case.layer` recorded. A fused op has one gradient for a plain backward pass
    /// and another for a recorded one, so both are run.
    pub fn check(
        &self,
        module: &impl Module,
        forward: impl Fn(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<()> {
        let has_second_order = !self.names("second").is_empty();
        for record in [false].into_iter().chain(has_second_order.then_some(true)) {
            self.load(module)?;
            let weights = module.named_parameters().into_iter();
            let mut variables: Vec<_> = weights.map(|(name, one)| (name, one.tensor())).collect();
            let mut inputs = Vec::new();
            for index in 0..self.names("input").len() {
                let mut input = self.get(&format!("input/{index}"))?;
                if input.dtype().is_float() {
                    input = input.with_grad()?;
                    variables.push((format!("input.{index}"), input.clone()));
                }
                inputs.push(input);
            }

            let outputs = forward(&inputs)?.into_iter().enumerate();
            let outputs: Vec<_> = outputs.map(|(index, one)| (index.to_string(), one)).collect();
            self.expect_all("output", &outputs)?;
            let mut buffers = module.named_state();
            buffers.retain(|(_, parameter)| parameter.role() == Role::Buffer);
            self.expect_state("buffer", buffers)?;

            let first = pick(&Backward::of(&probe(&outputs)?).record(record).run()?, &variables)?;
            self.expect_all("gradient", &first)?;
            if record {
                self.expect_all("second", &pick(&probe(&first)?.backward()?, &variables)?)?;
            }
        }
        Ok(())
    }
}

/// A loss that weighs every element differently, and has a second derivative.
fn probe(outputs: &[(String, Tensor)]) -> Result<Tensor> {
    let terms = outputs.iter().map(|(_, output)| {
        let weights = Tensor::arange(output.len(), output.device())?.to_dtype(output.dtype())?;
        (output * (weights.cos()?.reshape(output.shape())? + output * 0.5))?.sum(..)
    });
    terms.reduce(|total, term| total? + term).unwrap()
}

/// The gradient of each variable, with zeros for one that has none.
fn pick(gradients: &Gradients, variables: &[(String, Tensor)]) -> Result<Vec<(String, Tensor)>> {
    let gradient = |of: &Tensor| gradients.get(of).cloned().map_or_else(|| of.zeros_like(), Ok);
    variables.iter().map(|(name, variable)| Ok((name.clone(), gradient(variable)?))).collect()
}
