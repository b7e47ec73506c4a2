//! Random programs give the same bits at every pair of budgets and with fusion on or off, or a clean
//! error.

use gpu_tensor::{Backward, KeepDim, Update};
use proptest::prelude::*;

use super::*;

/// Every tensor is this many rows and columns: just large enough for the engine to settle orphans.
const SIDE: usize = 64;
const TENSOR_BYTES: usize = SIDE * SIDE * 4;

/// What to do, and two picks among the tensors so far.
type Step = (u8, usize, usize);

struct Machine {
    device: Device,
    weights: [Parameter; 2],
    running_mean: Parameter,
    tensors: Vec<Tensor>,
    /// Tensors from before an update, to be read at the very end.
    held: Vec<Tensor>,
    seen: Vec<Vec<u8>>,
}

impl Machine {
    fn pick(&self, number: usize) -> &Tensor {
        // Mostly recent ones, which makes deep graphs.
        let reach =
            if number.is_multiple_of(4) { self.tensors.len() } else { self.tensors.len().min(2) };
        &self.tensors[self.tensors.len() - 1 - number / 4 % reach]
    }

    fn step(&mut self, (kind, first, second): Step) -> Result<()> {
        let (a, b, weight) =
            (self.pick(first).clone(), self.pick(second).clone(), &self.weights[second % 2]);
        let result = match kind {
            0..=3 => recur(&a, weight)?,
            4 => ((a + b)? * 0.5)?,
            5 => (a.tanh()? * b.t()?.sigmoid())?,
            6 => (a.sin()? + weight.tensor().t())?,
            7 => (a.relu()? - b.select(0, 3))?,
            8 => (a * Tensor::rand(&[SIDE, SIDE], DType::F32, &self.device)?.lt(0.7))?,
            9 => Tensor::cat(&[a.narrow(1, 16, 48)?, b.slice(1, .., 4)?], 1)?,
            10 => a.t()?.reshape(&[SIDE * SIDE])?.cos()?.reshape(&[SIDE, SIDE])?,
            11 => (a.softmax(first as isize % 2)? * 8.0)?,
            12 => (a.tanh()?.matmul(&b.tanh()?)? / 8.0)?,
            13 => {
                let mean = a.mean(KeepDim(0))?;
                self.running_mean.assign(((self.running_mean.tensor() + &mean)? * 0.5)?)?;
                let centred = (a - mean)?;
                (&centred * (centred.square()?.mean(0)? + 0.1)?.rsqrt())?
            }
            14 => (a.detach()? + b.tanh()?.matmul(&weight.tensor().select(1, 0)?))?,
            15 => (a + Tensor::randn(&[SIDE, SIDE], DType::F32, &self.device)?.detach())?,
            16 if a.requires_grad() => {
                let slopes =
                    Backward::of(&a.tanh()?.mean(..)?).wanting([weight]).record(true).run()?;
                slopes.get(weight).map_or(Ok(a), |slope| slope + b)?
            }
            17 => return self.train(second % 2 == 0),
            18 => return a.narrow(0, 0, 2)?.to_bytes().map(|bytes| self.seen.push(bytes)),
            _ => {
                if self.tensors.len() > 1 {
                    self.tensors.remove(first % (self.tensors.len() - 1));
                }
                return Ok(());
            }
        };
        self.tensors.push(result);
        Ok(())
    }

    fn train(&mut self, hold_one: bool) -> Result<()> {
        let penalty = (self.weights[0].tensor() * self.weights[1].tensor())?.abs()?.mean(..)?;
        let loss = self
            .tensors
            .iter()
            .try_fold(penalty, |total, tensor| total + tensor.tanh()?.mean(..))?;
        let next = self.pick(1).detach()?;
        self.held.extend(self.tensors.drain(..).next().filter(|_| hold_one));
        self.tensors.push(next);
        let mut gradients = loss.backward()?;
        let mut update = Update::new();
        for weight in &self.weights {
            update.assign(weight, (weight.tensor() - gradients.remove(weight).unwrap())?)?;
        }
        update.commit()?;
        self.held.push(loss);
        Ok(())
    }
}

/// The bits of everything that the program shows.
fn run(steps: &[Step], device: &Device) -> Result<Vec<Vec<u8>>> {
    let mut machine = Machine {
        device: device.clone(),
        weights: [weight(SIDE, device)?, weight(SIDE, device)?],
        running_mean: Parameter::buffer(Tensor::zeros(&[1, SIDE], DType::F32, device)?)?,
        tensors: vec![Tensor::randn(&[SIDE, SIDE], DType::F32, device)?],
        held: Vec::new(),
        seen: Vec::new(),
    };
    steps.iter().try_for_each(|&step| machine.step(step))?;
    machine.train(false)?;
    let Machine { weights, running_mean, held, mut seen, .. } = machine;
    for tensor in
        held.into_iter().chain(weights.iter().chain([&running_mean]).map(Parameter::tensor))
    {
        seen.push(tensor.to_bytes()?);
    }
    Ok(seen)
}

/// How many tensors fit on the card, and on the host.
type Room = (usize, usize);

/// Returns whether the program fitted.
fn check_within(
    builder: DeviceBuilder,
    (card, host): Room,
    steps: &[Step],
    expected: &[Vec<u8>],
) -> Result<bool, TestCaseError> {
    let builder = builder.host_budget(ByteSize(host * TENSOR_BYTES));
    let [device, dry] =
        [builder.clone(), builder.dry()].map(|builder| with_room(builder, card * TENSOR_BYTES));
    let result = run(steps, &device);
    prop_assert_eq!(run(steps, &dry).is_ok(), result.is_ok());
    match &result {
        Ok(seen) => prop_assert!(seen == expected, "a budget changed a result"),
        Err(error) => prop_assert!(error.is_out_of_memory(), "{}", error),
    }
    prop_assert!(peak(&device) <= card * TENSOR_BYTES && on_host(&device).1 <= host * TENSOR_BYTES);
    let account = |it: &Device| (peak(it), on_host(it), crossed(it), it.activity().evictions);
    prop_assert_eq!(account(&dry), account(&device));
    prop_assert_eq!((live(&device), on_host(&device).0, device.activity().recipes), (0, 0, 0));
    Ok(result.is_ok())
}

fn plainly(builder: &DeviceBuilder, steps: &[Step]) -> Result<Vec<Vec<u8>>> {
    run(steps, &builder.clone().fusion(false).recompute(false).open()?)
}

fn check(builder: &DeviceBuilder, steps: &[Step], rooms: &[Room]) -> Result<(), TestCaseError> {
    let expected = plainly(builder, steps)?;
    prop_assert!(run(steps, &builder.clone().open()?)? == expected, "fusion changed a result");
    for (fusion, &room) in rooms.iter().flat_map(|room| [(true, room), (false, room)]) {
        check_within(builder.clone().fusion(fusion), room, steps, &expected)?;
    }
    Ok(())
}

/// With no recomputing, all that leaves the card crosses the link. It must fit.
fn check_spilling(
    builder: DeviceBuilder,
    steps: &[Step],
    card: usize,
) -> Result<(), TestCaseError> {
    let expected = plainly(&builder, steps)?;
    for recompute in [true, false] {
        let builder = builder.clone().recompute(recompute);
        prop_assert!(check_within(builder, (card, 1024), steps, &expected)?, "it did not fit");
    }
    Ok(())
}

fn programs() -> impl Strategy<Value = Vec<Step>> {
    prop::collection::vec((0..24u8, 0..64usize, 0..64usize), 1..60)
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn neither_the_budget_nor_fusion_changes_a_result(steps in programs(), card in 5..24usize, host in 1..16usize) {
        check(&Device::cpu(), &steps, &[(card, 0), (card / 2 + 1, host)])?;
    }

    #[test]
    fn with_enough_on_the_host_any_program_fits_a_few_tensors(steps in programs(), card in 5..9usize) {
        check_spilling(Device::cpu(), &steps, card)?;
    }
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 0, ..seeded(2) })]

    #[test]
    #[ignore = "needs a GPU"]
    fn on_a_gpu_neither_the_budget_nor_fusion_changes_a_result(steps in programs(), card in 12..16usize) {
        check(&Device::cuda(0).link_stress(1), &steps, &[(card, 0), (card / 2, 64)])?;
    }
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 0, ..seeded(100) })]

    /// With no fusion there are few kernels to compile, so many programs can run.
    #[test]
    #[ignore = "needs a GPU"]
    fn on_a_gpu_transfers_race_with_nothing(steps in programs(), card in 5..9usize, seed: u64) {
        check_spilling(Device::cuda(0).fusion(false).link_stress(seed), &steps, card)?;
    }
}
