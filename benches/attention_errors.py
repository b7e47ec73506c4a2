#!/usr/bin/env python3
"""Compares the errors of attention in bf16 with those of PyTorch's, both against f64.

    target/release/attention-results FOLDER && benches/attention_errors.py FOLDER

Each figure is the norm of our error over that of PyTorch's, for the output and the three gradients.
Exit status: 0 if none is over 2; else 1.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

INPUTS = ["query", "key", "value"]
MAX_RATIO = 2.0


def results(file: dict[str, Tensor], dtype: torch.dtype) -> list[Tensor]:
    query, key, value = inputs = [file[name].to(dtype).requires_grad_() for name in INPUTS]
    key, value = (each.repeat_interleave(query.size(1) // each.size(1), 1) for each in (key, value))
    bias = file["bias"].to(dtype).expand(*query.shape[:3], key.size(2)).contiguous()
    if "kept" in file:
        # PyTorch's own dropout cannot be given a mask. This rounds only where its kernels do.
        scores = query.double() @ key.double().mT / query.size(3) ** 0.5
        output = (scores.softmax(3) * file["kept"]).to(dtype) @ value
    else:
        output = F.scaled_dot_product_attention(query, key, value, bias if bias.any() else None)
    return [output, *torch.autograd.grad(output, inputs, file["seed"].to(dtype))]


def main() -> int:
    device, worst = "cuda" if torch.cuda.is_available() else "cpu", 0.0
    for path in sorted(Path(sys.argv[1]).glob("*.safetensors")):
        file = load_file(path, device=device)
        ours = [file["output"], *(file[f"{name}.gradient"] for name in INPUTS)]
        all_three = zip(ours, results(file, torch.bfloat16), results(file, torch.float64))
        errors = [((own - true).norm() / (peer - true).norm()) for own, peer, true in all_three]
        ratios = [error.nan_to_num(nan=torch.inf).item() for error in errors]
        print(path.stem, *(f"{ratio:.2f}" for ratio in ratios))
        worst = max(worst, *ratios)
    print(f"The worst is {worst:.2f}.")
    return 0 if 0 < worst <= MAX_RATIO else 1


if __name__ == "__main__":
    sys.exit(main())
