//! Models of random shape fit every budget from their floor up, and train in steady steps.

use gpu_tensor::{Backward, Event, KeepDim, Update, no_grad};
use proptest::prelude::*;

use super::*;

const WIDTH: usize = 16;
/// The largest tensor is this many times an activation.
const WIDEST: usize = 4;

#[derive(Clone, Copy, Debug)]
enum Block {
    Plain,
    Residual,
    /// Through a wider layer.
    Bottleneck,
    Normalised,
    /// One step of an integrator, on the state and its companion.
    Coupled,
    Tree,
    /// A frozen tower advances, and a trained layer reads a tap of it.
    Frozen,
    /// The same under `no_grad`.
    Untracked,
    Sorted,
    Gathered,
    Dropout,
    /// Rounds, with a straight-through gradient.
    Quantised,
    /// Keeps the state for a later `Join`.
    Fork,
    Join,
    /// Adds a term to the loss.
    Head,
}

const BLOCKS: [Block; 15] = {
    use Block::*;
    [
        Plain, Residual, Bottleneck, Normalised, Coupled, Tree, Frozen, Untracked, Sorted,
        Gathered, Dropout, Quantised, Fork, Join, Head,
    ]
};

#[derive(Clone, Debug)]
struct Shape {
    /// Repeated `depth` times.
    blocks: Vec<Block>,
    depth: usize,
    /// Of an activation. Enough for the engine to settle orphans.
    rows: usize,
    /// Whether the loss has a gradient penalty.
    second_order: bool,
}

impl Shape {
    fn tensor_bytes(&self) -> usize {
        self.rows * WIDTH * 4
    }
}

/// With the first, the terms of a shared weight's gradient wait to be batched.
const ROWS: [usize; 2] = [256, 1280];

/// What a forward pass carries from block to block.
struct Carried {
    x: Tensor,
    companion: Tensor,
    tower: Tensor,
    skips: Vec<Tensor>,
    loss: Tensor,
}

/// All layers share these, so that the weights do not grow with the depth.
struct Model {
    square: Parameter,
    wide: Parameter,
    frozen: Parameter,
}

impl Model {
    fn new(device: &Device) -> Result<Self> {
        let wide = Parameter::new((randn(&[WIDEST * WIDTH, WIDTH], device) * 0.1)?)?;
        let frozen = weight(WIDTH, device)?;
        frozen.set_frozen(true);
        Ok(Self { square: weight(WIDTH, device)?, wide, frozen })
    }

    fn tree(&self, x: &Tensor, height: u32) -> Result<Tensor> {
        if height == 0 {
            return recur(x, &self.square);
        }
        let (left, right) = (self.tree(x, height - 1)?, self.tree(&(x * 0.5)?, height - 1)?);
        recur(&(&left * &right)?, &self.square)? + ((left + right)? * 0.5)?
    }

    fn advance(&self, block: Block, carried: &mut Carried) -> Result<()> {
        let Carried { x, companion, tower, skips, loss } = carried;
        let (Self { square, wide, frozen }, device) = (self, &x.device().clone());
        let climb = |tower: &mut Tensor| {
            let tap = recur(tower, frozen)?.softmax(1)?;
            *tower = (recur(&tap, frozen)? + &*tower)?;
            Ok::<_, gpu_tensor::Error>(tap)
        };
        *x = match block {
            Block::Plain => recur(x, square)?,
            Block::Residual => (fused::linear(&x.tanh()?, &square.tensor(), None)? + &*x)?,
            Block::Bottleneck => (recur(x, wide)?.matmul(&wide.tensor())? + &*x)?,
            Block::Normalised => (&*x * (x.square()?.mean(KeepDim(1))? + 0.1)?.rsqrt())?,
            Block::Coupled => {
                *companion = (&*companion - (x.sin()? * square.tensor().select(0, 0))? * 0.1)?;
                (&*x + &*companion * 0.1)?
            }
            Block::Tree => self.tree(x, 2)?,
            Block::Frozen => (recur(&climb(tower)?, square)? + &*x)?,
            Block::Untracked => (recur(&no_grad(|| climb(tower))?, square)? + &*x)?,
            Block::Sorted => (recur(x, square)?.sort(1, false)?.0 + &*x)?,
            Block::Gathered => {
                let (_, rows) = x.select(1, 0)?.topk(x.size(0)? / 2, 0)?;
                x.index_add(0, &rows, &recur(&x.index_select(0, &rows)?, square)?)?
            }
            Block::Dropout => (&*x * Tensor::rand(x.shape(), DType::F32, device)?.lt(0.9))?,
            Block::Quantised => (&*x + (x.round()? - &*x)?.detach())?,
            Block::Fork => {
                skips.push(x.clone());
                return Ok(());
            }
            Block::Join => match skips.pop() {
                Some(skip) => Tensor::cat(&[&*x, &skip, &skip, &*x], 1)?.matmul(&wide.tensor())?,
                None => return Ok(()),
            },
            Block::Head => {
                *loss = (&*loss + recur(x, square)?.mean(..))?;
                return Ok(());
            }
        };
        Ok(())
    }

    fn loss(&self, shape: &Shape, device: &Device) -> Result<Tensor> {
        let data = || Tensor::randn(&[shape.rows, WIDTH], DType::F32, device)?.detach();
        let input = if shape.second_order { data()?.with_grad()? } else { data()? };
        let (x, loss) = (recur(&input, &self.square)?, Tensor::zeros(&[], DType::F32, device)?);
        let mut carried = Carried { x, companion: data()?, tower: data()?, skips: vec![], loss };
        for _ in 0..shape.depth {
            shape.blocks.iter().try_for_each(|&block| self.advance(block, &mut carried))?;
        }
        let joins = carried.skips.len();
        (0..joins).try_for_each(|_| self.advance(Block::Join, &mut carried))?;
        let loss = (carried.x.tanh()?.mean(..)? + &carried.loss)?;
        drop(carried);
        if !shape.second_order {
            return Ok(loss);
        }
        let slopes = Backward::of(&loss).wanting([&input]).record(true).run()?;
        slopes.get(&input).unwrap().square()?.sum(..)? + loss
    }

    fn step(&self, shape: &Shape, device: &Device) -> Result<()> {
        let (gradients, mut update) = (self.loss(shape, device)?.backward()?, Update::new());
        for (weight, gradient) in gradients.iter() {
            update.assign(weight, (weight.tensor() - gradient.tanh()? * 0.01)?)?;
        }
        drop(gradients);
        update.commit()
    }
}

/// The bits of a trained weight.
fn train(shape: &Shape, steps: usize, device: &Device) -> Result<Vec<u8>> {
    let model = Model::new(device)?;
    (0..steps).try_for_each(|_| model.step(shape, device))?;
    model.square.tensor().to_bytes()
}

fn dry_run(room: usize) -> Device {
    with_room(Device::dry_run().max_recompute(200.0), room)
}

/// The least room from which all more works, in halves of an activation, up to the peak.
fn floor(shape: &Shape) -> Result<usize, TestCaseError> {
    let (free, half) = (Device::dry_run().open()?, shape.tensor_bytes() / 2);
    train(shape, 1, &free)?;
    let (mut room, mut least, mut floor) = (half, None, half);
    while room < peak(&free) || least.is_none() {
        let device = dry_run(room);
        let outcome = train(shape, 2, &device);
        prop_assert_eq!((live(&device), device.activity().recipes), (0, 0));
        if let Err(error) = outcome {
            prop_assert!(error.is_out_of_memory(), "{error}");
            // Just under the floor, a run can be spared its worst rebuild by what happens to remain.
            let is_near = least.is_none_or(|least| room <= least + 3 * half);
            prop_assert!(is_near, "{least:?} fits, but not {room}: {error}");
            floor = room + half;
        } else {
            least.get_or_insert(room);
        }
        room += half * (1 + (room + half - floor) / half / 4);
    }
    Ok(floor)
}

/// Where each block of a step goes.
fn placements(model: &Model, shape: &Shape, device: &Device) -> Result<Vec<(usize, usize)>> {
    device.take_events();
    model.step(shape, device)?;
    let placed = device.take_events().into_iter().filter_map(|event| match event {
        Event::Allocated { offset, bytes, .. } | Event::Moved { to: offset, bytes, .. } => {
            Some((offset, bytes))
        }
        _ => None,
    });
    Ok(placed.collect())
}

fn check_within(shape: &Shape, room: usize, host: ByteSize) -> Result<(), TestCaseError> {
    let open =
        |device: DeviceBuilder| with_room(device.max_recompute(200.0).host_budget(host), room);
    let tight = open(Device::cpu().threads(1));
    prop_assert!(train(shape, 2, &tight)? == train(shape, 2, &cpu())?, "the budget changed a bit");

    let device = open(Device::dry_run());
    device.log_events(true);
    let model = Model::new(&device)?;
    if host.0 == 0 {
        let steps =
            (0..5).map(|_| placements(&model, shape, &device)).collect::<Result<Vec<_>>>()?;
        prop_assert!(steps[2] == steps[3] && steps[3] == steps[4], "the steps differ");
    } else {
        // Which values begin a step on the card takes longer to settle, and then must stay so.
        for step in 1..=16 {
            model.step(shape, &device)?;
            prop_assert!(step < 6 || device.activity().steady_slowdown.is_some(), "step {}", step);
        }
    }
    prop_assert!(device.activity().steady_slowdown.is_some());
    Ok(())
}

fn shapes() -> impl Strategy<Value = Shape> {
    let blocks = prop::collection::vec(prop::sample::select(&BLOCKS[..]), 1..6);
    (blocks, 2..7usize, prop::sample::select(&ROWS[..]), prop::bool::weighted(0.25))
        .prop_map(|(blocks, depth, rows, second_order)| Shape { blocks, depth, rows, second_order })
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn every_budget_from_the_floor_up_fits_with_the_same_bits_in_steady_steps(shape in shapes()) {
        check_within(&shape, floor(&shape)? * 5 / 4, ByteSize(0))?;
    }

    #[test]
    fn with_a_host_budget_the_floor_is_that_of_one_op(shape in shapes()) {
        check_within(&shape, 3 * WIDEST * shape.tensor_bytes(), ByteSize(256 * MIB))?;
    }
}

#[test]
fn the_floor_does_not_grow_with_depth() {
    // Each skip that is still to be joined holds a gradient, so those are joined at once.
    let kinds = BLOCKS.map(|block| match block {
        Block::Fork => vec![Block::Fork, Block::Plain, Block::Join],
        _ => vec![block, Block::Plain],
    });
    for blocks in kinds {
        let shape =
            |depth| Shape { blocks: blocks.clone(), depth, rows: ROWS[1], second_order: false };
        // A short model may never have to rebuild across its widest layer.
        let room = floor(&shape(8)).unwrap() + WIDEST * shape(8).tensor_bytes();
        if let Err(error) = train(&shape(48), 2, &dry_run(room)) {
            panic!("{blocks:?}: {error}");
        }
    }
}
