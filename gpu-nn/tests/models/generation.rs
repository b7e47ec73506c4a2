use std::collections::BTreeSet;

use gpu_nn::models::{LanguageModel, Sampling};
use gpu_nn::safetensors::Result;
use gpu_tensor::{ByteSize, DType, Device, Tensor, no_grad};

use crate::folders::edited;
use crate::{cpu, fixture, load};

const PROMPT: [i64; 3] = [3, 1, 4];

fn generated(model: &dyn LanguageModel, sampling: Sampling) -> Result<Vec<i64>> {
    Ok(model.generate(&PROMPT, sampling)?.collect::<Result<_, _>>()?)
}

#[test]
fn draws_follow_the_temperature_and_stay_among_the_top() -> Result<()> {
    let device = cpu();
    let model = load(&fixture("qwen3"), DType::F32, &device)?;
    let logits =
        no_grad(|| model.forward(&Tensor::from_slice(&PROMPT, &[1, 3], &device)?))?.select(1, 2)?;
    let (shares, tokens) = (logits / 2)?.softmax(1)?.sort(1, true)?;
    let (shares, tokens) = (shares.to_vec::<f32>()?, tokens.to_vec::<i64>()?);
    let draws = |sampling: Sampling| {
        (0..1000)
            .map(|seed| Ok(generated(&*model, sampling.seed(seed))?[0]))
            .collect::<Result<Vec<_>>>()
    };

    let warm = Sampling::new(1).temperature(2.0);
    let first = draws(warm)?.iter().filter(|&&token| token == tokens[0]).count() as f32 / 1000.0;
    assert!((first - shares[0]).abs() < 0.03, "{first} against {}", shares[0]);
    let nearly_three = f64::from(shares[..3].iter().sum::<f32>()) - 1e-3;
    for (sampling, count) in [
        (warm.top_k(4), 4),
        (warm.top_p(nearly_three), 3),
        (warm.top_p(1e-9), 1),
        (warm.temperature(1e-300), 1),
    ] {
        assert_eq!(
            BTreeSet::from_iter(draws(sampling)?),
            BTreeSet::from_iter(tokens[..count].iter().copied())
        );
    }
    Ok(())
}

#[test]
fn it_stops_after_an_end_token_and_refuses_what_cannot_work() -> Result<()> {
    let model = load(&fixture("gpt2"), DType::F32, &cpu())?;
    let whole = generated(&*model, Sampling::new(46))?;
    let ending =
        edited("gpt2", "config.json", &format!(r#"{{"eos_token_id": [99, {}]}}"#, whole[5]));
    let cut = generated(&*load(ending.path(), DType::F32, &cpu())?, Sampling::new(46))?;
    assert_eq!(cut, whole.split_inclusive(|&token| token == whole[5]).next().unwrap());

    for (sampling, message) in [
        (Sampling::new(47), "48 positions"),
        (Sampling::new(1).top_k(0), "top_k"),
        (Sampling::new(1).top_p(0.0), "top_p"),
    ] {
        assert!(generated(&*model, sampling).unwrap_err().to_string().contains(message));
    }
    let results = Vec::from_iter(model.generate(&[40], Sampling::new(5))?);
    assert!(matches!(results[..], [Err(gpu_tensor::Error::BadData { .. })]), "{results:?}");
    Ok(())
}

#[test]
fn the_cache_is_written_in_place_with_a_budget_or_without() -> Result<()> {
    for device in [Device::cpu(), Device::cpu().budget(ByteSize(1 << 30))] {
        let device = device.open()?;
        let model = load(&fixture("qwen3"), DType::F32, &device)?;
        // Two layers of keys and values, with two heads of 6.
        let cache_bytes = 4 * 2 * 6 * 100_000 * size_of::<f32>();
        let mut generation = model.generate(&PROMPT, Sampling::new(100_000))?;
        generation.by_ref().take(10).try_for_each(|token| token.map(drop))?;
        let recipes = device.activity().recipes;
        generation.by_ref().take(40).try_for_each(|token| token.map(drop))?;
        assert!(device.memory().peak_live < cache_bytes * 9 / 8, "{}", device.memory());
        assert!(device.activity().recipes <= recipes, "each token's history is kept");
    }
    Ok(())
}
