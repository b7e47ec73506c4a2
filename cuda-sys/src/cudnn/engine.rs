//! Choosing an engine: the first, in the heuristic's order, that keeps our promises.

use std::sync::Arc;

use super::Convolution;
use super::descriptor::Descriptor;
use crate::sys::cudnn::{self as sys, Api};
use crate::{Element, Error, Result};

/// A finalized execution plan, and the scratch that it needs.
#[derive(Debug)]
pub(super) struct Choice {
    pub plan: Descriptor,
    pub workspace_bytes: usize,
}

pub(super) fn choose(
    api: &Api,
    handle: sys::cudnnHandle_t,
    convolution: &Convolution,
) -> Result<Option<Choice>> {
    let Some(graph) = if_supported(graph(api, handle, convolution))? else { return Ok(None) };
    for mode in [sys::CUDNN_HEUR_MODE_A, sys::CUDNN_HEUR_MODE_FALLBACK] {
        let configs = if_supported(candidates(api, &graph, mode, convolution))?;
        for config in configs.into_iter().flatten() {
            let choice = if_supported(finalize(api, handle, config))?;
            if let Some(mut choice) =
                choice.filter(|c| c.workspace_bytes <= convolution.workspace_limit)
            {
                choice.plan.keep(graph);
                return Ok(Some(choice));
            }
        }
    }
    Ok(None)
}

fn graph(
    api: &Api,
    handle: sys::cudnnHandle_t,
    convolution: &Convolution,
) -> Result<Arc<Descriptor>> {
    Descriptor::new(api, sys::CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?
        .with_part(sys::CUDNN_ATTR_OPERATIONGRAPH_OPS, convolution.operation(api)?)?
        .with(sys::CUDNN_ATTR_OPERATIONGRAPH_HANDLE, &[handle])?
        .finalize()
        .map(Arc::new)
}

/// The heuristic's engine configurations whose arithmetic is allowed, with those that would have
/// to be compiled last, and those without tensor cores late if the operands suit tensor cores.
fn candidates(
    api: &Api,
    graph: &Arc<Descriptor>,
    mode: sys::cudnnBackendHeurMode_t,
    convolution: &Convolution,
) -> Result<Vec<Descriptor>> {
    let heuristic = Descriptor::new(api, sys::CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
        .with_part(sys::CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph.clone())?
        .with(sys::CUDNN_ATTR_ENGINEHEUR_MODE, &[mode])?
        .finalize()?;
    let configs = heuristic
        .get_parts(sys::CUDNN_ATTR_ENGINEHEUR_RESULTS, sys::CUDNN_BACKEND_ENGINECFG_DESCRIPTOR)?;

    let mut ranked = Vec::new();
    for config in configs {
        let engine = Descriptor::new(api, sys::CUDNN_BACKEND_ENGINE_DESCRIPTOR)?;
        config.read(sys::CUDNN_ATTR_ENGINECFG_ENGINE, &mut [engine.raw()])?;
        let notes = engine
            .get(sys::CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, sys::cudnnBackendNumericalNote_t(0))?;
        let behaviour =
            engine.get(sys::CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, sys::cudnnBackendBehaviorNote_t(0))?;
        if notes.iter().all(|&note| allows(convolution, note)) {
            let compiles = behaviour.contains(&sys::CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION);
            let plain = !notes.contains(&sys::CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
            ranked.push(((compiles, plain && suits_tensor_cores(convolution)), config));
        }
    }
    ranked.sort_by_key(|&(rank, _)| rank);
    Ok(ranked.into_iter().map(|(_, config)| config).collect())
}

/// 16-bit channels, innermost and in eights. For some strided 1 by 1 kernels, the heuristic still
/// puts an engine without tensor cores first.
fn suits_tensor_cores(Convolution { element, x, w, .. }: &Convolution) -> bool {
    element.bytes() == 2 && x.strides[1] == 1 && w.dims[..2].iter().all(|size| size % 8 == 0)
}

fn allows(convolution: &Convolution, note: sys::cudnnBackendNumericalNote_t) -> bool {
    let narrow = matches!(convolution.element, Element::Bf16 | Element::F16);
    let tf32 = convolution.element == Element::F32 && convolution.tf32;
    match note {
        sys::CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC
        | sys::CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION => false,
        sys::CUDNN_NUMERICAL_NOTE_TENSOR_CORE => narrow || tf32,
        // TF32 engines lack this note. It marks a conversion to 16 bits, which can overflow.
        sys::CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS => narrow,
        _ => true,
    }
}

fn finalize(api: &Api, handle: sys::cudnnHandle_t, config: Descriptor) -> Result<Choice> {
    let plan = Descriptor::new(api, sys::CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?
        .with(sys::CUDNN_ATTR_EXECUTION_PLAN_HANDLE, &[handle])?
        .with_part(sys::CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config)?
        .finalize()?;
    let mut bytes = [0i64];
    plan.read(sys::CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, &mut bytes)?;
    Ok(Choice { plan, workspace_bytes: bytes[0] as usize })
}

/// Turns cuDNN's refusals into `None`. A passing failure, such as a lack of memory, stays an
/// error: moving on to the next engine would make the arithmetic depend on it.
fn if_supported<T>(result: Result<T>) -> Result<Option<T>> {
    // Engines decline with any status from "bad parameter" through "not supported" to "internal".
    let refusals = sys::CUDNN_STATUS_BAD_PARAM.0..sys::CUDNN_STATUS_EXECUTION_FAILED.0;
    let passing = [
        sys::CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED.0,
        sys::CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED.0,
    ];
    match result {
        Err(Error::Library { code, .. })
            if refusals.contains(&code) && !passing.contains(&code) =>
        {
            Ok(None)
        }
        result => result.map(Some),
    }
}
