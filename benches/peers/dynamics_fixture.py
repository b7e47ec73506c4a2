"""Writes dynamics_fixture.json: a small `dynamics` before and after ten steps of the peer."""

import inspect
import json
from pathlib import Path

import torch
from torch_workloads import dynamics

STEPS = 10


def entry(tensor: torch.Tensor) -> list[list]:
    """The shape, and the elements to the nine digits that identify a float32."""
    return [list(tensor.shape), [float(f"{x:.9g}") for x in tensor.flatten().tolist()]]


def main() -> None:
    torch.manual_seed(0)
    step = dynamics("eager", n=9)
    scope = inspect.getclosurevars(step).nonlocals
    weights = dict(zip("abc", scope["adam"].param_groups[0]["params"]))
    with torch.no_grad():
        # Only where a state is near 0 is the L1 penalty large enough to decide an update.
        scope["states"][:, 0] = 0
        scope["states"][:, 1] *= 1e-4
    fixture = {name: entry(scope[name][: STEPS + 1]) for name in ("states", "u", "p")}
    fixture |= {name: entry(weight) for name, weight in weights.items()}
    for _ in range(STEPS):
        step()
    fixture |= {f"{name}_after": entry(weight) for name, weight in weights.items()}
    lines = ",\n".join(f'"{name}": {json.dumps(value)}' for name, value in fixture.items())
    Path(__file__).with_suffix(".json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
