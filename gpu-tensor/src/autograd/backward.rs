//! The backward pass.

use std::sync::Arc;

use gpu_alloc::Purpose;
use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::Flow;
use super::batch::Batches;
use super::gradients::{Gradients, Squares, Variable};
use super::node::{Edge, GradFn, Key, Node, NodeState};
use super::op::out_of_order;
use crate::base::scope::{Leasing, Scope};
use crate::base::{Error, Result, ensure, scope};
use crate::device::Device;
use crate::tensor::Tensor;

/// A backward pass, in its general form.
///
/// ```
/// # use gpu_tensor::{Backward, Device, Tensor};
/// let x = Tensor::from_slice(&[3f32], &[], &Device::cpu().open()?)?.with_grad()?;
/// let first = Backward::of(&x.pow(3)?).wanting([&x]).record(true).run()?;
/// let second = first.get(&x).unwrap().backward()?;
/// assert_eq!(second.get(&x).unwrap().item::<f32>()?, 18.0);
/// # Ok::<(), gpu_tensor::Error>(())
/// ```
#[must_use = "a backward pass does nothing until it is run"]
pub struct Backward {
    outputs: Vec<(Tensor, Option<Tensor>)>,
    /// `None` is every weight and marked input. A `None` inside is a tensor that has no gradient.
    wanted: Option<Vec<Option<GradFn>>>,
    keep_graph: Option<bool>,
    record: bool,
    onto: Option<Gradients>,
}

impl Backward {
    /// From a loss: a tensor with one element.
    pub fn of(loss: &Tensor) -> Self {
        Self {
            outputs: vec![(loss.clone(), None)],
            wanted: None,
            keep_graph: None,
            record: false,
            onto: None,
        }
    }

    /// From an output of any shape, whose own gradient is `seed`. The seed is not copied.
    pub fn seeded(output: &Tensor, seed: Tensor) -> Self {
        Self { outputs: vec![(output.clone(), Some(seed))], ..Self::of(output) }
    }

    /// From a further output too. Only a loss can do without a seed.
    pub fn and(mut self, output: &Tensor, seed: Option<Tensor>) -> Self {
        self.outputs.push((output.clone(), seed));
        self
    }

    /// Computes only these gradients, and those of any other call of this. They can be of
    /// parameters, of marked inputs, or of tensors on the way.
    pub fn wanting<'a, V: Variable + 'a>(
        mut self,
        wanted: impl IntoIterator<Item = &'a V>,
    ) -> Self {
        let grad_fns =
            wanted.into_iter().filter(|wanted| !wanted.is_frozen()).map(|wanted| wanted.target().0);
        self.wanted.get_or_insert_default().extend(grad_fns);
        self
    }

    /// Whether the graph stays, for another pass. By default it does only if this one is recorded.
    pub fn keep_graph(self, keep_graph: bool) -> Self {
        Self { keep_graph: Some(keep_graph), ..self }
    }

    /// Whether the pass is recorded, so that its gradients can be differentiated in turn.
    pub fn record(self, record: bool) -> Self {
        Self { record, ..self }
    }

    /// Adds to the gradients of earlier batches, in their own memory unless a clone shares it. The
    /// sums are computed at once. On an error they are gone, with the rest of the step.
    ///
    /// Sums of `bf16` gradients are `f32`, or else later batches would be rounded away.
    pub fn onto(self, gradients: Gradients) -> Self {
        Self { onto: Some(gradients), ..self }
    }

    /// Runs the pass. What the outputs do not depend on is absent from the result.
    #[track_caller]
    pub fn run(self) -> Result<Gradients> {
        let name = "backward";
        let tag = scope::tag_for(Purpose::Gradients, name);
        let leasing = if self.record { Leasing::Provisional } else { Leasing::Never };
        let scope = Scope { grad: self.record, tag: Some(tag), leasing, ..scope::current() };
        let _scope = scope::enter(scope);
        let wanted = self.wanted.map(|wanted| {
            let error = || {
                Error::invalid(
                    name,
                    "a wanted tensor needs no gradient: mark it with with_grad before using it",
                )
            };
            wanted.into_iter().collect::<Option<Vec<_>>>().ok_or_else(error)
        });

        let (mut seeds, mut losses) = (Vec::new(), Vec::new());
        for (output, seed) in self.outputs {
            let shape = output.shape();
            let Some(grad_fn) = output.grad_fn.clone() else {
                return Err(Error::invalid(
                    name,
                    "the output depends on nothing that needs a gradient: \
                     it was made under no_grad, or only from data and from frozen or detached values",
                ));
            };
            let seed = match seed {
                Some(seed) => seed,
                None => {
                    ensure!(
                        output.len() == 1,
                        name,
                        "the output has the shape {shape:?}, so it needs a seed: \
                         reduce it to one number, or use Backward::seeded"
                    );
                    // A loss is usually read afterwards, when rebuilding it would take a whole pass.
                    losses.push(output.detach()?);
                    output.full_like(1.0)?
                }
            };
            let alike = seed.shape() == shape
                && seed.dtype().widened() == output.dtype().widened()
                && seed.device() == output.device();
            ensure!(
                alike,
                name,
                "the seed is {seed:?}, which does not match the output, {output:?}"
            );
            seeds.push((grad_fn, seed.to_dtype(output.dtype())?));
        }

        let (mut nodes, mut sums) =
            find_nodes(seeds.iter().map(|(grad_fn, _)| grad_fn), wanted.transpose()?)?;
        let earlier = self.onto.map(|gradients| sums.start_from(gradients));
        for (grad_fn, seed) in seeds {
            if sums.is_needed(&grad_fn) {
                sums.add(&grad_fn, if self.record { seed } else { seed.untracked() })?;
            }
        }
        // Latest first: any other order can hold a whole sequence's gradients at once.
        while let Some(node) = nodes.pop() {
            step_back(&node, &mut sums, scope)?;
            if !self.keep_graph.unwrap_or(self.record) {
                node.release()?;
            }
        }
        let Some(mut earlier) = earlier else { return sums.finish() };
        earlier.add(sums.finish()?.widened()?)?;
        // A lazy sum would hold this batch's activations while the next one runs.
        earlier.realize()?;
        Ok(earlier)
    }
}

fn step_back(node: &Arc<Node>, sums: &mut Sums, scope: Scope) -> Result<()> {
    let address = Arc::as_ptr(node).addr();
    let gradients: smallvec::SmallVec<_> =
        (0..node.outputs).map(|output| sums.passing((address, output))).collect();
    let state = node.state.read();
    let NodeState::Op(body) = &*state else { return Err(released(node)) };
    let device = &body.lease.device;
    let tag = Some(node.tag.with_purpose(Purpose::Gradients));
    let _scope = scope::enter(Scope {
        tag,
        full_precision: scope.full_precision || body.full_precision,
        ..scope
    });
    let reached = gradients.iter().any(Option::is_some);
    if !reached && sums.reached_by_zero.contains(&address) {
        body.edges.iter().flatten().for_each(|edge| sums.add_zero(edge, device));
    }
    let mut flow = Flow {
        node,
        device,
        edges: &body.edges,
        view: body.view.as_deref(),
        gradients,
        sums,
        may_batch: !scope.grad,
    };
    if reached {
        (body.rule)(&mut flow)?;
    }
    flow.add_due_batches()?;
    if device.has_host_budget() && !scope.grad {
        let keys = body
            .grad_fns()
            .map(GradFn::key)
            .filter(|key| sums.batches.is_last_reader(key, address));
        for gradient in keys.filter_map(|key| sums.wanted.get(&key)?.1.as_ref()) {
            sums.squares.take_early(gradient)?;
        }
    }
    Ok(())
}

fn released(node: &Node) -> Error {
    Error::GraphReleased { op: node.tag.label, site: node.tag.site }
}

/// Finds the ops between the outputs and what is wanted, earliest first.
fn find_nodes<'a>(
    outputs: impl Iterator<Item = &'a GradFn>,
    wanted: Option<Vec<GradFn>>,
) -> Result<(Vec<Arc<Node>>, Sums)> {
    // Nothing made before a wanted tensor can lead to it.
    let order = |grad_fn: &GradFn| if let GradFn::Node(node, _) = grad_fn { node.order } else { 0 };
    let earliest =
        wanted.as_ref().map_or(0, |wanted| wanted.iter().map(order).min().unwrap_or(u64::MAX));
    let everything = wanted.is_none();
    let wanted = wanted.into_iter().flatten().map(|grad_fn| (grad_fn.key(), (grad_fn, None)));
    let mut sums = Sums { wanted: wanted.collect(), ..Sums::default() };

    let mut stack: Vec<GradFn> = outputs.cloned().collect();
    let (mut nodes, mut seen) = (Vec::new(), FxHashSet::default());
    while let Some(grad_fn) = stack.pop() {
        let is_leaf = match &grad_fn {
            GradFn::Parameter(parameter, version) => {
                if everything || sums.wanted.contains_key(&grad_fn.key()) {
                    drop(parameter.state_at(*version)?);
                }
                true
            }
            GradFn::Node(node, _) if node.order <= earliest || !seen.insert(grad_fn.key().0) => {
                false
            }
            GradFn::Node(node, _) => match &*node.state.read() {
                NodeState::Input => true,
                NodeState::Released => return Err(released(node)),
                NodeState::OutOfOrder => return Err(out_of_order(node.tag)),
                NodeState::Op(body) => {
                    stack.extend(body.grad_fns().cloned());
                    nodes.push(Arc::clone(node));
                    false
                }
            },
        };
        if is_leaf && everything {
            sums.wanted.entry(grad_fn.key()).or_insert((grad_fn, None));
        }
    }

    nodes.sort_by_key(|node| node.order);
    nodes.retain(|node| {
        let NodeState::Op(body) = &*node.state.read() else { return false };
        let (address, mut leads) = (Arc::as_ptr(node).addr(), false);
        for grad_fn in body.grad_fns() {
            if sums.is_needed(grad_fn) {
                leads = true;
                if let GradFn::Parameter(..) = grad_fn {
                    sums.batches.note_reader(grad_fn.key(), address);
                }
            }
        }
        leads && sums.leading.insert(address)
    });
    Ok((nodes, sums))
}

/// The gradients summed so far.
#[derive(Default)]
pub(super) struct Sums {
    wanted: IndexMap<Key, (GradFn, Option<Tensor>), FxBuildHasher>,
    /// The addresses of the nodes that lead to something wanted.
    leading: FxHashSet<usize>,
    /// For the outputs of those nodes that are not wanted themselves.
    passing: FxHashMap<Key, Tensor>,
    /// The addresses of the nodes that got a gradient of zero, which is never computed with.
    reached_by_zero: FxHashSet<usize>,
    /// What is wanted, and got one.
    zeros: FxHashMap<Key, (Edge, Device)>,
    pub batches: Batches,
    squares: Squares,
}

impl Sums {
    pub fn is_needed(&self, grad_fn: &GradFn) -> bool {
        let key = grad_fn.key();
        self.leading.contains(&key.0) || self.wanted.contains_key(&key)
    }

    /// Whether its gradient would only be passed on, and has not been begun.
    pub fn can_skip(&self, grad_fn: &GradFn) -> bool {
        !self.wanted.contains_key(&grad_fn.key()) && !self.passing.contains_key(&grad_fn.key())
    }

    /// Makes the gradients of the wanted parameters the first terms of their sums, and returns the
    /// rest. That of a tensor on the way would be passed on a second time, and that of a `bf16`
    /// weight is of a wider type than its terms.
    fn start_from(&mut self, mut gradients: Gradients) -> Gradients {
        for (grad_fn, total) in self.wanted.values_mut() {
            if let GradFn::Parameter(parameter, _) = grad_fn
                && parameter.dtype() == parameter.dtype().widened()
            {
                *total = gradients.remove(parameter);
            }
        }
        gradients
    }

    pub fn take(&mut self, grad_fn: &GradFn) -> Option<Tensor> {
        let key = grad_fn.key();
        self.passing.remove(&key).or_else(|| self.wanted.get_mut(&key)?.1.take())
    }

    pub fn add(&mut self, grad_fn: &GradFn, gradient: Tensor) -> Result<()> {
        let total = match self.take(grad_fn) {
            Some(total) => (total + gradient)?,
            None => gradient,
        };
        match self.wanted.get_mut(&grad_fn.key()) {
            Some((_, slot)) => *slot = Some(total),
            None => _ = self.passing.insert(grad_fn.key(), total),
        }
        Ok(())
    }

    pub fn add_zero(&mut self, edge: &Edge, device: &Device) {
        let key = edge.grad_fn.key();
        self.reached_by_zero.insert(key.0);
        if self.wanted.contains_key(&key) {
            self.zeros.insert(key, (edge.clone(), device.clone()));
        }
    }

    fn finish(self) -> Result<Gradients> {
        let mut finished = Vec::new();
        for (key, (grad_fn, total)) in self.wanted {
            match (total, self.zeros.get(&key)) {
                (Some(total), _) => finished.push((grad_fn, total)),
                (None, Some((edge, device))) => {
                    finished.push((grad_fn, Tensor::zeros(&edge.shape, edge.dtype, device)?))
                }
                (None, None) => {}
            }
        }
        Ok(Gradients::from_grad_fns(finished.into_iter(), self.squares))
    }

    /// The finished gradient of a node's output, to be passed on.
    fn passing(&mut self, key: Key) -> Option<Tensor> {
        self.passing.remove(&key).or_else(|| self.wanted.get(&key)?.1.clone())
    }
}
