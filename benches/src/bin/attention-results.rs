//! Writes attention's inputs and results in `bf16`, for odd sizes and every option, to a folder.
//! `attention_errors.py` compares their errors with PyTorch's.

use std::error::Error;
use std::path::PathBuf;

use clap::Parser;
use gpu_nn::AttentionOptions;
use gpu_nn::functional::{attention, dropout};
use gpu_nn::safetensors::Writer;
use gpu_tensor::{Backward, DType, Device, DeviceBuilder, Result, Tensor};

/// The queries, the keys, the size of a head, and the heads that share a key.
const SIZES: [[usize; 4]; 6] = [
    [333, 333, 64, 1],
    [1025, 1025, 128, 4],
    [77, 515, 80, 2],
    [1, 700, 20, 3],
    [257, 257, 256, 1],
    [130, 191, 8, 1],
];
const OPTIONS: [&str; 7] = ["plain", "causal", "lengths", "documents", "mask", "bias", "dropout"];

/// Writes attention's inputs and results to a folder.
#[derive(Parser)]
struct Arguments {
    folder: PathBuf,

    /// cuda:N, cpu, or auto for the first GPU if there is one
    #[arg(long, default_value = "auto")]
    device: DeviceBuilder,
}

fn case([queries, keys, size, group]: [usize; 4], option: &str, device: &Device) -> Result<Writer> {
    let random = |shape: &[usize]| Tensor::randn(shape, DType::Bf16, device)?.detach();
    let scores = [2, 2 * group, queries, keys];
    let [query, key, value] = [[2 * group, queries], [2, keys], [2, keys]]
        .map(|[heads, length]| random(&[2, heads, length, size])?.with_grad());
    let (inputs, seed) = ([query?, key?, value?], random(&[2, 2 * group, queries, size])?);

    // Each option is also written as what it adds to the scores.
    let (places, mut options) = (Tensor::arange(keys, device)?, AttentionOptions::new());
    let own = places.narrow(0, keys - queries, queries)?.unsqueeze(1)?;
    let (mut allowed, mut bias) =
        (Tensor::ones(&[], DType::Bool, device)?, Tensor::zeros(&[], DType::Bf16, device)?);
    match option {
        "causal" => (options, allowed) = (options.causal(true), places.le(own)?),
        "lengths" => {
            let lengths = Tensor::from_slice(&[keys as i64 / 3, keys as i64 - 1], &[2], device)?;
            (allowed, options) =
                (places.lt(lengths.reshape(&[2, 1, 1, 1])?)?, options.lengths(lengths));
        }
        "documents" => {
            options = options.documents(places.floor_div(97)?.expand(&[2, keys])?);
            allowed = places.floor_div(97)?.eq(own.floor_div(97))?;
        }
        "mask" => {
            allowed = random(&[2, 1, queries, keys])?.gt(0)?;
            options = options.mask(allowed.clone());
        }
        "bias" => {
            bias = random(&scores[1..])?;
            options = options.mask(bias.clone());
        }
        _ => {}
    }
    let (probability, state) =
        (if option == "dropout" { 0.2 } else { 0.0 }, device.generator().state());
    let kept = dropout(&Tensor::ones(&scores, DType::F32, device)?, probability)?;
    device.generator().set_state(state);

    let output = attention(&inputs[0], &inputs[1], &inputs[2], &options.dropout(probability))?;
    let gradients = Backward::seeded(&output, seed.clone()).run()?;
    let mut file = Writer::new().tensor("seed", &seed).tensor("output", &output);
    for (name, input) in ["query", "key", "value"].into_iter().zip(&inputs) {
        file = gradients.get(input).iter().fold(file.tensor(name, input), |file, gradient| {
            file.tensor(format!("{name}.gradient"), gradient)
        });
    }
    let file = file.tensor("bias", &allowed.if_else(bias, f64::NEG_INFINITY)?);
    Ok(if option == "dropout" { file.tensor("kept", &kept) } else { file })
}

fn main() -> Result<(), Box<dyn Error>> {
    let Arguments { folder, device } = Arguments::parse();
    let device = device.open()?;
    std::fs::create_dir_all(&folder)?;
    for (sizes, option) in SIZES.into_iter().flat_map(|sizes| OPTIONS.map(|option| (sizes, option)))
    {
        let name = format!("{option}-{}.safetensors", sizes.map(|size| size.to_string()).join("-"));
        case(sizes, option, &device)?.save(folder.join(name))?;
    }
    Ok(())
}
