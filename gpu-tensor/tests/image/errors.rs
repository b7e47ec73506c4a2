//! Bad arguments get an error that names the op, the caller's line and the cause.

use gpu_tensor::fused::{
    ConvOptions, Padding, PoolOptions, adaptive_avg_pool, adaptive_max_pool, avg_pool, conv,
    conv_transpose, max_pool,
};
use gpu_tensor::{DType, Device, Result, Tensor};

#[test]
fn bad_arguments_are_named() {
    let (device, other) = (Device::dry_run().open().unwrap(), Device::cpu().open().unwrap());
    let zeros = |shape: &[usize]| Tensor::zeros(shape, DType::F32, &device).unwrap();
    let (x, w) = (&zeros(&[2, 4, 9]), &zeros(&[4, 4, 3]));
    let [integers, doubles] = &[DType::I64, DType::F64].map(|dtype| x.to_dtype(dtype).unwrap());
    let (plain, pool, huge) = (ConvOptions::<1>::new(), PoolOptions::<1>::new(3), usize::MAX);
    let cases: [(Result<Tensor>, &str); _] = [
        (conv(&zeros(&[9]), w, None, plain), "it takes [batch, channels, length] or"),
        (conv(&zeros(&[2, 4, 0]), w, None, plain), "only the batch can be empty"),
        (conv(integers, w, None, plain), "it takes floats"),
        (conv(doubles, w, None, plain), "the weight is f32, but the input or the bias is f64"),
        (conv(&x.to_device(&other).unwrap(), w, None, plain), "different devices"),
        (conv(x, &zeros(&[4, 4]), None, plain), "the weight must have 3 axes"),
        (conv(x, &zeros(&[4, 4, 0]), None, plain), "none of them empty"),
        (
            conv(x, &zeros(&[4, 3, 3]), None, plain),
            "takes 3 channels, but the input [2, 4, 9] has 4",
        ),
        (conv(x, w, Some(&zeros(&[5])), plain), "the bias [5] does not suit 4 channels"),
        (conv(x, w, None, plain.groups(0)), "the number of groups must be from 1"),
        (conv(x, w, None, plain.groups(3)), "does not divide into 3 groups"),
        (conv(x, w, None, plain.stride(0)), "the stride must be from 1"),
        (conv(x, w, None, plain.dilation(huge)), "the dilation must be from 1"),
        (
            conv(x, w, None, plain.dilation(5)),
            "spans 11 along an axis where the input [2, 4, 9] has 9",
        ),
        (conv(x, w, None, plain.padding(huge)), "the padding must be from 0"),
        (conv(x, w, None, plain.stride(2).padding(Padding::Same)), "needs a stride of 1"),
        (conv(x, w, None, plain.output_padding(1)), "only a transposed convolution"),
        (conv_transpose(x, w, None, plain.output_padding(1)), "must be less than the stride"),
        (conv_transpose(x, w, None, plain.padding(6)), "leaves nothing"),
        (conv_transpose(x, w, None, plain.stride(4).padding(Padding::Causal)), "spans the stride"),
        (conv_transpose(&zeros(&[1, 4, 1 << 40]), w, None, plain.stride(1 << 30)), "too many"),
        (max_pool(x, PoolOptions::<1>::new(0)), "the window's size must be from 1"),
        (max_pool(x, PoolOptions::<2>::new(1 << 20).padding(1 << 19)), "the window's area"),
        (max_pool(x, pool.stride(huge)), "the stride must be from 1"),
        (max_pool(x, pool.padding(2)), "is over half the window"),
        (max_pool(x, pool.dilation(5)), "a window spans 11"),
        (max_pool(integers, pool), "it takes floats"),
        (avg_pool(x, pool.dilation(2)), "an average has no dilation"),
        (adaptive_avg_pool(x, [0]), "the output's size must be from 1"),
        (adaptive_max_pool(x, [1 << 30; 2]), "too many elements"),
        (zeros(&[2, 4]).to_channels_last(), "it takes [batch, channels, ...]"),
    ];
    for (result, cause) in cases {
        let message = result.expect_err(cause).to_string();
        assert!(message.contains(cause) && message.contains(file!()), "{message}\nlacks {cause}");
    }
}
