//! Convolution and pooling.

use gpu_nn::{
    AdaptiveAvgPool1d, AdaptiveAvgPool2d, AdaptiveMaxPool1d, AdaptiveMaxPool2d, AvgPool1d,
    AvgPool2d, Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, MaxPool1d, MaxPool2d, Module,
    Padding, Relu, Sequential, Sgd,
};
use gpu_tensor::{DType, Device, Result, Tensor};

cases! { "fixtures/image.safetensors";
    conv1d => |case| {
        let layer = Conv1d::builder(4, 2, 3).stride(2).padding(1).dilation(2).groups(2);
        case.check_layer(&layer.dtype(case.dtype).build(case.device)?)
    }
    conv1d_dilated => |case| {
        let layer = Conv1d::builder(2, 3, 2).dilation(4);
        case.check_layer(&layer.dtype(case.dtype).build(case.device)?)
    }
    conv1d_same => |case| {
        let layer = Conv1d::builder(2, 3, 4).padding(Padding::Same);
        case.check_layer(&layer.dtype(case.dtype).build(case.device)?)
    }
    conv1d_causal => |case| {
        let layer = Conv1d::builder(2, 3, 3).stride(2).dilation(2).padding(Padding::Causal);
        case.check_layer(&layer.dtype(case.dtype).build(case.device)?)
    }
    conv2d => |case| {
        let layer = Conv2d::builder(2, 3, [3, 2]).stride([2, 1]).padding([1, 0]).dilation([1, 2]);
        case.check_layer(&layer.dtype(case.dtype).build(case.device)?)
    }
    conv2d_channels_last => |case| {
        let layer = Conv2d::builder(2, 3, [3, 2]).stride([2, 1]).padding([1, 0]).dilation([1, 2]);
        let layer = layer.dtype(case.dtype).build(case.device)?;
        layer.to_channels_last()?;
        case.check_layer(&layer)
    }
    conv2d_depthwise_unbatched => |case| {
        let layer = Conv2d::builder(2, 4, 3).padding(Padding::Same).groups(2).bias(false);
        case.check_layer(&layer.dtype(case.dtype).build(case.device)?)
    }
    conv_transpose1d => |case| {
        let layer = ConvTranspose1d::builder(2, 4, 3).stride(2).padding(1).output_padding(1);
        case.check_layer(&layer.groups(2).dtype(case.dtype).build(case.device)?)
    }
    conv_transpose1d_padded_past_its_stride => |case| {
        let layer = ConvTranspose1d::builder(2, 3, 2).padding(1).output_padding(2).dilation(3);
        case.check_layer(&layer.dtype(case.dtype).build(case.device)?)
    }
    conv_transpose1d_same => |case| {
        let layer = ConvTranspose1d::builder(2, 1, 4).stride(2).padding(Padding::Same);
        case.check_layer(&layer.dtype(case.dtype).build(case.device)?)
    }
    conv_transpose1d_causal => |case| {
        let layer = ConvTranspose1d::builder(2, 1, 4).stride(2).padding(Padding::Causal);
        case.check_layer(&layer.dtype(case.dtype).build(case.device)?)
    }
    conv_transpose2d => |case| {
        let layer = ConvTranspose2d::builder(2, 1, [2, 3]).stride([2, 1]).padding([0, 1]);
        let layer = layer.output_padding([1, 0]).dilation([1, 2]);
        case.check_layer(&layer.dtype(case.dtype).build(case.device)?)
    }

    max_pool1d => |case| {
        case.check_layer(&MaxPool1d::new(2).stride(3).padding(1).dilation(2).ceil_mode(true))
    }
    max_pool2d_with_ties => |case| { case.check_layer(&MaxPool2d::new(3).stride(2).padding(1)) }
    max_pool1d_with_nan => |case| {
        let input = case.get("input")?.with_grad()?;
        let output = MaxPool1d::new(3).forward(&input)?;
        case.expect("is_nan", &output.ne(&output)?)?;
        case.expect("gradient", output.sum(..)?.backward()?.get(&input).unwrap())
    }
    avg_pool1d => |case| {
        case.check_layer(&AvgPool1d::new(4).stride(3).padding(1).ceil_mode(true))
    }
    avg_pool2d => |case| {
        let layer = AvgPool2d::new([2, 3]).stride(2).padding(1);
        case.check_layer(&layer.ceil_mode(true).count_include_pad(false))
    }
    adaptive_max_pool1d => |case| { case.check_layer(&AdaptiveMaxPool1d::new(4)) }
    adaptive_max_pool2d => |case| { case.check_layer(&AdaptiveMaxPool2d::new([3, 1])) }
    adaptive_avg_pool1d => |case| { case.check_layer(&AdaptiveAvgPool1d::new(11)) }
    adaptive_avg_pool2d => |case| { case.check_layer(&AdaptiveAvgPool2d::new([2, 4])) }
    global_average => |case| { case.check_layer(&AdaptiveAvgPool2d::new(1)) }
}

#[test]
fn a_model_stays_channels_last_through_training_even_on_one_channel() -> Result<()> {
    let device = Device::cpu().open()?;
    let model = Sequential::new()
        .then(Conv2d::new(1, 4, 3, &device)?)
        .then(Relu)
        .then(MaxPool2d::new(2))
        .then(ConvTranspose2d::new(4, 3, 2, &device)?);
    let images = Tensor::randn(&[2, 1, 8, 8], DType::F32, &device)?;
    let before = model.forward(&images)?.to_vec::<f32>()?;
    let live = device.memory().live;
    model.to_channels_last()?;
    assert_eq!(device.memory().live, live);
    let after = model.forward(&images)?.to_vec::<f32>()?;
    assert!(before.iter().zip(after).all(|(before, after)| (before - after).abs() < 1e-5));

    let mut sgd = Sgd::new(model.parameters(), 0.1)?;
    for _ in 0..2 {
        let output = model.forward(&images)?;
        assert!(output.is_channels_last(), "the strides are {:?}", output.strides());
        sgd.step(output.square()?.mean(..)?.backward()?)?;
    }
    Ok(())
}

#[test]
fn channels_that_do_not_suit_the_groups_are_refused_when_the_layer_is_made() -> Result<()> {
    let device = Device::cpu().open()?;
    for groups in [0, 3] {
        let error = Conv2d::builder(6, 4, 3).groups(groups).build(&device).unwrap_err().to_string();
        assert!(error.contains("do not divide into") && error.contains(file!()), "{error}");
    }
    Ok(())
}
