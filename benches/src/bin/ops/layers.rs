//! The rows for layers and losses, which take their weights as inputs.

use gpu_nn::functional::*;
use gpu_nn::*;
use gpu_tensor::fused::{normalize, normalize_with};
use gpu_tensor::{Result, Tensor};

use crate::row::{Input, Rows, between, equal, positive, real, skewed, uniform};

const SQUARE: &[usize] = &[4096, 4096];
const IMAGES: &[usize] = &[64, 64, 56, 56];
const SIGNALS: &[usize] = &[32, 64, 8000];

pub fn add_all(rows: &mut Rows) {
    [dense, transformers, norms, pools, convolutions, losses, recurrent]
        .iter()
        .for_each(|family| family(rows));
}

#[rustfmt::skip]
fn dense(rows: &mut Rows) {
    rows.add("gelu", [real(SQUARE)], |[x]| gelu(x), "F.gelu(x)");
    rows.add("gelu_tanh", [real(SQUARE)], |[x]| gelu_tanh(x), "F.gelu(x, approximate='tanh')");
    rows.add("silu", [real(SQUARE)], |[x]| silu(x), "F.silu(x)");
    rows.add("leaky_relu", [real(SQUARE)], |[x]| leaky_relu(x, 0.2), "F.leaky_relu(x, 0.2)");
    rows.add("dropout", [real(SQUARE)], |[x]| dropout(x, 0.1), "F.dropout(x, 0.1)").unlike();
    for (case, [batch, inputs, outputs]) in [("wide", [4096, 768, 3072]), ("a vocabulary", [1024, 768, 50_257]), ("one output", [16_384, 1024, 1])] {
        let operands = [real(&[batch, inputs]), real(&[outputs, inputs]), real(&[outputs])];
        rows.add(&format!("linear, {case}"), operands, |[x, w, b]| linear(x, w, Some(b)), "F.linear(x, y, z)");
    }
    let (words, tokens) = (&[50_257, 768], &[16, 1024]);
    for (case, table, indices) in [
        ("words", real(words), skewed(words[0], tokens)),
        ("all equal", real(words), equal(words[0], tokens)),
        ("a large table", real(&[1_000_000, 64]), uniform(1_000_000, &[8192, 26])),
        ("few indices", real(&[1000, 256]), uniform(1000, &[512])),
    ] {
        rows.add(&format!("embedding, {case}"), [table, indices], |[x, y]| embedding(y, x, None), "F.embedding(y, x)");
    }
}

#[rustfmt::skip]
fn transformers(rows: &mut Rows) {
    for (case, shape, causal) in [("causal", [8, 12, 1024, 64], true), ("short", [256, 6, 197, 64], false), ("heads of 128", [1, 16, 4096, 128], true)] {
        let peer = format!("F.scaled_dot_product_attention(x, y, z, is_causal={})", if causal { "True" } else { "False" });
        let attend = move |[x, y, z]: &[Tensor; 3]| attention(x, y, z, &AttentionOptions::new().causal(causal));
        rows.add(&format!("attention, {case}"), [real(&shape), real(&shape), real(&shape)], attend, &peer);
    }
    rows.add("rms_norm", [real(&[8192, 2048]), real(&[2048])], |[x, y]| rms_norm(x, y, 1e-5), "F.rms_norm(x, y.shape, y, 1e-5)");
    let operands = [real(&[8192, 64]), real(&[50_257, 64]), uniform(50_257, &[8192])];
    rows.add("linear_cross_entropy", operands, |[x, y, z]| linear_cross_entropy(x, y, None, z, None), "F.cross_entropy(F.linear(x, y).float(), z)");
    let operands = [real(SQUARE), real(&[1024, 4096])];
    rows.add("add_at", operands, |[x, y]| x.clone().add_at(0, 7, y), "x.slice_scatter(x[7:1031] + y, 0, 7, 1031)");
}

#[rustfmt::skip]
fn norms(rows: &mut Rows) {
    let affine = |x: Input, len| [x, real(&[len]), real(&[len])];
    for (case, [count, len]) in [("rows of 768", [16_384, 768]), ("odd rows", [4095, 4097]), ("short rows", [1 << 18, 48])] {
        let norm = move |[x, w, b]: &[Tensor; 3]| layer_norm(x, &[len], Some(w), Some(b), 1e-5);
        rows.add(&format!("layer_norm, {case}"), affine(real(&[count, len]), len), norm, "F.layer_norm(x, y.shape, y, z)");
    }
    for (case, x) in [("images", real(IMAGES)), ("channels last", real(IMAGES).channels_last()), ("small images", real(&[2048, 64, 7, 7])), ("features", real(&[1 << 17, 64]))] {
        let norm = |[x, w, b]: &[Tensor; 3]| batch_norm(x, Statistics::Batch, Some(w), Some(b), 1e-5);
        rows.add(&format!("batch_norm, {case}"), affine(x, 64), norm, "F.batch_norm(x, None, None, y, z, True)");
    }
    for (case, x) in [("images", real(IMAGES)), ("channels last", real(IMAGES).channels_last())] {
        let norm = |[x, w, b]: &[Tensor; 3]| group_norm(x, 8, Some(w), Some(b), 1e-5);
        rows.add(&format!("group_norm, {case}"), affine(x, 64), norm, "F.group_norm(x, 8, y, z)");
    }
    rows.add("normalize", [real(IMAGES)], |[x]| Ok(normalize(x, [2, 3], None, None, 1e-5)?.output), "F.instance_norm(x)");
    let inputs = [real(IMAGES), real(&[64, 1, 1]).constant(), positive(&[64, 1, 1]).constant()];
    rows.add("normalize_with", inputs, |[x, y, z]| normalize_with(x, y, z, None, None, 1e-5), "F.batch_norm(x, y.flatten(), z.flatten())");
}

#[rustfmt::skip]
fn pools(rows: &mut Rows) {
    for (case, x) in [("images", real(IMAGES)), ("channels last", real(IMAGES).channels_last())] {
        let overlapping = PoolOptions::new(3).stride(2).padding(1);
        rows.add(&format!("max_pool2d, {case}"), [x.clone()], move |[x]| max_pool2d(x, overlapping), "F.max_pool2d(x, 3, 2, 1)");
        rows.add(&format!("avg_pool2d, {case}"), [x.clone()], |[x]| avg_pool2d(x, PoolOptions::new(2)), "F.avg_pool2d(x, 2)");
        rows.add(&format!("adaptive_avg_pool2d, whole, {case}"), [x], |[x]| adaptive_avg_pool2d(x, [1, 1]), "F.adaptive_avg_pool2d(x, 1)");
    }
    rows.add("adaptive_avg_pool2d, uneven", [real(IMAGES)], |[x]| adaptive_avg_pool2d(x, [6, 6]), "F.adaptive_avg_pool2d(x, 6)");
    rows.add("adaptive_max_pool2d", [real(IMAGES)], |[x]| adaptive_max_pool2d(x, [6, 6]), "F.adaptive_max_pool2d(x, 6)");
    rows.add("max_pool1d", [real(SIGNALS)], |[x]| max_pool1d(x, PoolOptions::new(4)), "F.max_pool1d(x, 4)");
    rows.add("avg_pool1d", [real(SIGNALS)], |[x]| avg_pool1d(x, PoolOptions::new(25).stride(1)), "F.avg_pool1d(x, 25, 1)");
    rows.add("adaptive_avg_pool1d", [real(SIGNALS)], |[x]| adaptive_avg_pool1d(x, [30]), "F.adaptive_avg_pool1d(x, 30)");
    rows.add("adaptive_max_pool1d", [real(SIGNALS)], |[x]| adaptive_max_pool1d(x, [1]), "F.adaptive_max_pool1d(x, 1)");
}

#[rustfmt::skip]
fn convolutions(rows: &mut Rows) {
    // The input's shape; then the outputs, the filter's side, the stride and the groups.
    for (case, shape, [outputs, side, stride, groups]) in [
        ("3 by 3", [32, 64, 56, 56], [64, 3, 1, 1]),
        ("1 by 1", [32, 256, 28, 28], [512, 1, 1, 1]),
        ("a stem", [32, 3, 224, 224], [64, 7, 2, 1]),
        ("odd channels", [32, 37, 45, 45], [51, 3, 1, 1]),
        ("depthwise", [32, 144, 56, 56], [144, 3, 1, 144]),
        ("depthwise, strided", [32, 240, 57, 57], [240, 5, 2, 240]),
        ("depthwise, 7 by 7", [32, 384, 14, 14], [384, 7, 1, 384]),
        ("two filters a channel", [32, 64, 56, 56], [128, 3, 1, 64]),
        ("groups of 4", [32, 128, 56, 56], [128, 3, 1, 32]),
        ("groups of 32", [32, 256, 28, 28], [256, 3, 1, 8]),
    ] {
        let operands = [real(&shape), real(&[outputs, shape[1] / groups, side, side])];
        let options = ConvOptions::new().stride(stride).padding(side / 2).groups(groups);
        let torch = format!("F.conv2d(x, y, None, {stride}, {}, 1, {groups})", side / 2);
        for (order, operands) in [("", operands.clone()), (", channels last", operands.map(Input::channels_last))] {
            rows.add(&format!("conv2d, {case}{order}"), operands, move |[x, w]| conv2d(x, w, None, options), &torch).atomics();
        }
    }
    for (case, [outputs, len, groups]) in [("wide", [128, 5, 1]), ("depthwise", [64, 31, 64])] {
        let operands = [real(SIGNALS), real(&[outputs, 64 / groups, len]), real(&[outputs])];
        let conv = move |[x, w, b]: &[Tensor; 3]| conv1d(x, w, Some(b), ConvOptions::new().groups(groups));
        rows.add(&format!("conv1d, {case}"), operands, conv, &format!("F.conv1d(x, y, z, groups={groups})")).atomics();
    }
    let doubling = |[x, w]: &[Tensor; 2]| conv_transpose2d(x, w, None, ConvOptions::new().stride(2).padding(1));
    rows.add("conv_transpose2d", [real(&[32, 128, 32, 32]), real(&[128, 64, 4, 4])], doubling, "F.conv_transpose2d(x, y, None, 2, 1)").atomics();
    let stretching = |[x, w]: &[Tensor; 2]| conv_transpose1d(x, w, None, ConvOptions::new().stride(8));
    rows.add("conv_transpose1d", [real(&[16, 128, 1000]), real(&[128, 64, 16])], stretching, "F.conv_transpose1d(x, y, None, 8)").atomics();
}

#[rustfmt::skip]
fn losses(rows: &mut Rows) {
    type Loss = fn(&Tensor, &Tensor) -> Result<Tensor>;
    let losses: [(_, Loss); 6] = [
        ("mse_loss", mse_loss), ("l1_loss", l1_loss), ("huber_loss", huber_loss), ("kl_div", kl_div),
        ("binary_cross_entropy", binary_cross_entropy), ("binary_cross_entropy_with_logits", binary_cross_entropy_with_logits),
    ];
    for (name, loss) in losses {
        rows.add(name, [positive(SQUARE), positive(SQUARE).constant()], move |[x, y]| loss(x, y), &format!("F.{name}(x, y)"));
    }
    for (case, logits, targets) in [
        ("classes", real(&[8192, 1000]), uniform(1000, &[8192])),
        ("a vocabulary", real(&[1024, 50_257]), skewed(50_257, &[1024])),
        ("two classes", real(&[1 << 22, 2]), uniform(2, &[1 << 22])),
        ("pixels", real(&[8, 21, 256, 256]), uniform(21, &[8, 256, 256])),
        ("probabilities", real(&[8192, 1000]), between(0.0, 0.002, &[8192, 1000]).constant()),
    ] {
        rows.add(&format!("cross_entropy, {case}"), [logits, targets], |[x, y]| cross_entropy(x, y), "F.cross_entropy(x, y)");
    }
    let smoothed = |[x, y]: &[Tensor; 2]| CrossEntropyLoss::new().label_smoothing(0.1).ignore_index(0).forward(x, y);
    let torch = "F.cross_entropy(x, y, label_smoothing=0.1, ignore_index=0)";
    rows.add("cross_entropy, smoothed", [real(&[8192, 1000]), uniform(1000, &[8192])], smoothed, torch);
}

#[rustfmt::skip]
fn recurrent(rows: &mut Rows) {
    let (batch, hidden) = (256, 256);
    let weights = |ih: &Tensor, hh: &Tensor| RecurrentWeights { weight_ih: ih.clone(), weight_hh: hh.clone(), biases: None };
    let operands = |steps: &[usize], gates: usize| {
        let weight = between(-0.06, 0.06, &[gates * hidden, hidden]);
        [real(&[steps, &[batch, hidden]].concat()), weight.clone(), weight]
    };
    let zeros = "x.new_zeros(x.shape[-2:])";
    rows.add("lstm_cell", operands(&[], 4), move |[x, y, z]| Ok(lstm_cell(x, None, &weights(y, z))?.h), &format!("torch.lstm_cell(x, [{zeros}] * 2, y, z)[0]"));
    rows.add("gru_cell", operands(&[], 3), move |[x, y, z]| gru_cell(x, None, &weights(y, z)), &format!("torch.gru_cell(x, {zeros}, y, z)"));
    let (rest, options) = ("[y, z], False, 1, 0.0, True, False, False)[0]", RecurrentOptions::new());
    rows.add("lstm", operands(&[64], 4), move |[x, y, z]| Ok(lstm(x, None, None, &[weights(y, z)], options)?.0), &format!("torch.lstm(x, [{zeros}[None]] * 2, {rest}"));
    rows.add("gru", operands(&[64], 3), move |[x, y, z]| Ok(gru(x, None, None, &[weights(y, z)], options)?.0), &format!("torch.gru(x, {zeros}[None], {rest}"));
}
