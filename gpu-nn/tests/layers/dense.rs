//! Linear layers, embeddings and activations.

use gpu_nn::{
    Embedding, Flatten, Gelu, GeluTanh, LeakyRelu, Linear, Relu, Sequential, Sigmoid, Silu, Tanh,
};

cases! { "fixtures/dense.safetensors";
    linear => |case| {
        case.check_layer(&Linear::builder(3, 4).dtype(case.dtype).build(case.device)?)
    }
    linear_without_bias => |case| {
        case.check_layer(&Linear::builder(3, 1).bias(false).dtype(case.dtype).build(case.device)?)
    }
    embedding => |case| {
        case.check_layer(&Embedding::builder(5, 3).dtype(case.dtype).build(case.device)?)
    }
    embedding_with_padding => |case| {
        let layer = Embedding::builder(5, 3).padding_index(2).dtype(case.dtype);
        case.check_layer(&layer.build(case.device)?)
    }
    relu => |case| { case.check_layer(&Relu) }
    leaky_relu => |case| { case.check_layer(&LeakyRelu::default()) }
    leaky_relu_with_a_negative_slope => |case| { case.check_layer(&LeakyRelu::new(-0.3)) }
    gelu => |case| { case.check_layer(&Gelu) }
    gelu_tanh => |case| { case.check_layer(&GeluTanh) }
    silu => |case| { case.check_function(|inputs| Silu.forward(&inputs[0])) }
    sigmoid => |case| { case.check_layer(&Sigmoid) }
    tanh => |case| { case.check_layer(&Tanh) }
    sequential => |case| {
        let linear = |from, to| Linear::builder(from, to).dtype(case.dtype).build(case.device);
        let net = Sequential::new()
            .then(Flatten::default())
            .then(linear(6, 4)?)
            .then(Sequential::new().then(Tanh).then(linear(4, 2)?))
            .then(LeakyRelu::new(0.2));
        case.check_layer(&net)
    }
}
