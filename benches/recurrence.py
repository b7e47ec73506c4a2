#!/usr/bin/env python3
"""Times the cases of the `recurrence` program in PyTorch too, and prints a Markdown table.

    target/release/recurrence | benches/recurrence.py

Times are microseconds for a time step, forward and backward.
"""

import json
import sys
import time
from typing import Any

import torch

RUNS = 5
OUR_PATHS = ["ours", "on_chip", "by_steps"]


def time_pytorch(case: dict[str, Any]) -> float:
    torch.backends.cudnn.allow_tf32 = case["precision"] != "f32"
    dtype = torch.bfloat16 if case["precision"] == "bf16" else torch.float32
    kind = torch.nn.LSTM if case["cell"] == "lstm" else torch.nn.GRU
    layer = kind(case["width"], case["width"], device="cuda", dtype=dtype)
    x = torch.randn(case["length"], case["batch"], case["width"], device="cuda", dtype=dtype)
    times = []
    for _ in range(RUNS):
        layer.zero_grad()
        torch.cuda.synchronize()
        start = time.perf_counter()
        layer(x)[0].square().mean().backward()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times) * 1e6 / len(x)


def main() -> None:
    # All are read first, so that the two sides never share the card.
    cases = [json.loads(line) for line in sys.stdin]
    print("| Cell | Precision | Width | Batch | Ours | On chip | By steps | PyTorch | Ratio |")
    print("|---|---|" + "--:|" * 7)
    for case in cases:
        theirs = time_pytorch(case)
        labels = [str(case[key]) for key in ("cell", "precision", "width", "batch")]
        times = [f"{value:.1f}" for value in [*(case[path] for path in OUR_PATHS), theirs]]
        print("|", " | ".join([*labels, *times, f"{theirs / case['ours']:.2f}"]), "|", flush=True)


if __name__ == "__main__":
    main()
