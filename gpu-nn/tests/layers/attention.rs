//! Attention, and the layers that go with it.

use gpu_nn::{AttentionOptions, MultiheadAttention, RmsNorm, Rotary};
use gpu_tensor::{DType, Tensor};

cases! { "fixtures/attention.safetensors";
    causal_self_attention => |case| {
        let layer = MultiheadAttention::builder(6, 2).batch_first(true).dtype(case.dtype).build(case.device)?;
        let options = AttentionOptions::new().causal(true);
        case.check(&layer, |x| Ok(vec![layer.forward(&x[0], &x[0], &x[0], &options)?]))
    }
    padded_cross_attention => |case| {
        let layer = MultiheadAttention::builder(6, 3).bias(false).dtype(case.dtype).build(case.device)?;
        let options = AttentionOptions::new().lengths(Tensor::from_slice(&[4, 1], &[2], case.device)?);
        case.check(&layer, |x| Ok(vec![layer.forward(&x[0], &x[1], &x[2], &options)?]))
    }
    rms_norm => |case| {
        case.check_layer(&RmsNorm::builder(5).epsilon(1e-3).dtype(case.dtype).build(case.device)?)
    }
    rms_norm_of_long_rows => |case| {
        case.check_layer(&RmsNorm::builder(128).epsilon(1e-3).dtype(case.dtype).build(case.device)?)
    }
    rotary => |case| {
        let rotary = Rotary::new(&Tensor::from_slice(&[0, 1, 2, 7, 0, 1], &[2, 3], case.device)?, 4, 16.0)?;
        // Its angles are `f32`.
        if case.dtype == DType::F32 { case.check_function(|x| rotary.forward(&x[0])) } else { Ok(()) }
    }
}
