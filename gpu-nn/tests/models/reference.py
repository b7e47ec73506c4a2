"""What transformers and PEFT make of language models, for the tests here to compare with.

    reference.py tiny                      writes the random models in fixtures/, with their references
    reference.py record FOLDER             writes reference.safetensors beside a published model
    reference.py adapt MODEL ADAPTER OUT   writes the logits of MODEL under ADAPTER to OUT

It needs PyTorch, transformers and peft.
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

TEXT = "The capital of France is Paris, and the capital of Japan is Tokyo. The capital of Italy is"
GREEDY_TOKENS = 32
LLAMA: dict[str, Any] = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
STRETCHED = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
TINY = {
    "gpt2": transformers.GPT2Config(vocab_size=40, n_embd=16, n_head=2, n_layer=2, n_positions=48),
    "llama3": transformers.LlamaConfig(**LLAMA, head_dim=8, rope_parameters=STRETCHED),
    "qwen2": transformers.Qwen2Config(**LLAMA, tie_word_embeddings=True),
    "qwen3": transformers.Qwen3Config(**LLAMA, head_dim=6),
}


def load(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def record(folder: Path, text: torch.Tensor) -> None:
    model, tokens, targets = load(folder), text[:, :-1].clone(), text[:, 1:].clone()
    targets[0, 1] = -100
    logits = model(tokens).logits
    # In f32 PyTorch's shares of 50,000 classes do not sum to 1, which costs GPT-2's gradients 2e-3.
    loss = torch.nn.functional.cross_entropy(logits.double().flatten(0, 1), targets.flatten()).float()
    loss.backward()
    greedy = model.generate(
        text[:1], attention_mask=torch.ones_like(text[:1]), max_new_tokens=GREEDY_TOKENS, do_sample=False
    )
    entries = {f"gradient.{name}": weight.grad for name, weight in model.named_parameters()}
    entries |= {"tokens": tokens, "targets": targets, "logits": logits, "loss": loss}
    entries |= {"prompt": text[0].clone(), "greedy": greedy[0, text.shape[1] :]}
    save_file({name: it.detach().contiguous() for name, it in entries.items()}, folder / "reference.safetensors")


def adapt(folder: Path, adapter: Path, out: Path) -> None:
    model = peft.PeftModel.from_pretrained(load(folder), adapter).eval()
    logits = model(load_file(folder / "reference.safetensors")["tokens"]).logits
    save_file({"logits": logits.detach()}, out)


def scramble(model: Any) -> Any:
    """Biases and norms start as zeros and ones, which would hide a mistake."""
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    return model


def tiny() -> None:
    for name, config in TINY.items():
        torch.manual_seed(0)
        folder = Path(__file__).parent / "fixtures" / name
        shutil.rmtree(folder, ignore_errors=True)
        config.bos_token_id = config.eos_token_id = None
        model = scramble(transformers.AutoModelForCausalLM.from_config(config))
        if name == "llama3":
            model.bfloat16().save_pretrained(folder, max_shard_size="6KB")
        else:
            model.save_pretrained(folder)
        record(folder, torch.randint(40, (2, 12)))
        if name in ("gpt2", "qwen2"):
            targets = ["c_attn", "mlp.c_proj"] if name == "gpt2" else ["q_proj", "down_proj"]
            options = peft.LoraConfig(r=2, lora_alpha=5, target_modules=targets, fan_in_fan_out=name == "gpt2")
            scramble(peft.get_peft_model(model, options)).save_pretrained(folder / "adapter")
            (folder / "adapter/README.md").unlink()
            adapt(folder, folder / "adapter", folder / "adapter/reference.safetensors")
        (folder / "generation_config.json").unlink()


if __name__ == "__main__":
    paths = [Path(argument) for argument in sys.argv[2:]]
    if sys.argv[1] == "tiny":
        tiny()
    elif sys.argv[1] == "record":
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(paths[0] / "tokenizer.json"))
        record(paths[0], tokenizer(TEXT, return_tensors="pt").input_ids)
    else:
        adapt(*paths)
