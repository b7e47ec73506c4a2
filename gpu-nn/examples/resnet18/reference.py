"""Records what PyTorch computes with timm/resnet18.a1_in1k, for main.rs to compare with.

Usage: python reference.py model.safetensors. It needs PyTorch, torchvision and safetensors.
The reference is computed in f64; the script also prints how far PyTorch's own f32 is from it.
"""

import sys
from pathlib import Path

import torch
import torchvision
from safetensors.torch import load_file, save_file
from torch import Tensor

BATCH, SIDE, SAMPLES = 2, 224, 16
LABELS = [281, 954]


def images() -> Tensor:
    """Rings and noise from -2 to 2. Whole numbers make them the same in every language."""
    i = torch.arange(BATCH * 3 * SIDE * SIDE)
    plane, y, x = i // (SIDE * SIDE), i // SIDE % SIDE, i % SIDE
    rings = (x * x + (plane + 1) * y * y) // 64 % 192
    noise = i * i % 8191 % 64
    return ((rings + noise) / 64 - 2).reshape(BATCH, 3, SIDE, SIDE)


def record(weights: str, dtype: torch.dtype) -> dict[str, Tensor]:
    """The logits in evaluation mode, then the results of one pass in training mode."""
    model = torchvision.models.resnet18()
    model.load_state_dict(load_file(weights))
    model, inputs = model.to(dtype), images().to(dtype)
    entries = {"logits/evaluation": model.eval()(inputs), "logits/training": model.train()(inputs)}
    torch.nn.functional.cross_entropy(entries["logits/training"], torch.tensor(LABELS)).backward()
    for name, parameter in model.named_parameters():
        gradient = parameter.grad.flatten()
        entries[f"norms/{name}"] = gradient.double().norm()
        # A prime step visits every place in a kernel, and many channels.
        entries[f"samples/{name}"] = gradient[torch.arange(SAMPLES) * 1_000_003 % len(gradient)]
    entries |= {f"statistics/{name}": buffer for name, buffer in model.named_buffers()}
    return {name: tensor.detach().float() for name, tensor in entries.items()}


def main() -> None:
    """Writes reference.safetensors beside the script."""
    exact, single = (record(sys.argv[1], dtype) for dtype in (torch.float64, torch.float32))
    save_file(exact, Path(__file__).with_suffix(".safetensors"))
    errors = {name: (single[name] - one).abs().max() / one.abs().max() for name, one in exact.items()}
    for kind in ("logits", "norms", "samples", "statistics"):
        worst = max((float(error), name) for name, error in errors.items() if name.startswith(kind))
        print(f"{worst[0]:.1e}  {worst[1]}")


if __name__ == "__main__":
    main()
