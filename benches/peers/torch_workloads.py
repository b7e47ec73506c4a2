"""The reference workloads in PyTorch, timed and weighed.

    python3 torch_workloads.py NAME [VARIANT] [key=value ...]

Keys: the workload's sizes, and steps, tf32. Prints one JSON line.
One process per measurement, so that peaks do not mix. With a first argument of --wait it does its
imports, prints "ready", and leaves the GPU alone until a line arrives on standard input.
"""

import importlib
import inspect
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch_language import SIZES, attention, language
from torch_models import MODELS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MIB = 2**20

Step = Callable[[], None]


def conv(variant: str, batch: int = 16, dilation: int = 64, length: int = 110250) -> Step:
    """The channels-last variant is the same model rewritten as Conv2d on transposed data."""
    torch.backends.cudnn.benchmark = True
    x = torch.randn(batch, 32, length, device=DEVICE)
    if variant == "channels-last":
        layers = [nn.Conv2d(32, 32, (1, 2), dilation=(1, dilation)) for _ in range(5)]
        model = nn.Sequential(*layers).to(DEVICE, memory_format=torch.channels_last)
        x = x[:, :, None].contiguous(memory_format=torch.channels_last)
    else:
        layers = [nn.Conv1d(32, 32, 2, dilation=dilation) for _ in range(5)]
        model = nn.Sequential(*layers).to(DEVICE)
    if variant == "compile":
        model = torch.compile(model)
    x.requires_grad_()

    def step() -> None:
        x.grad = None
        model.zero_grad()
        y = model(x)
        y.backward(y.detach())

    return step


def dynamics(variant: str, n: int = 15888) -> Step:
    """Variants: eager (stock Adam), fused (fused Adam), compile (fused Adam too)."""
    a, b = (nn.Parameter(0.5 * torch.randn(n, n, device=DEVICE)) for _ in range(2))
    c = nn.Parameter(0.5 * torch.randn(n, device=DEVICE))
    adam = torch.optim.Adam([a, b, c], lr=1e-3, fused=None if variant == "eager" else True)
    states, u, p = (torch.rand(s, device=DEVICE) for s in [(2826, n), (2826,), (2826,)])

    def loss_of(u: Tensor, p: Tensor, x: Tensor, target: Tensor) -> Tensor:
        predicted = x + (a + p * b) @ x + u * c
        return F.mse_loss(predicted, target) + 1e-4 * a.norm(1) + 1e-6 * b.norm(1)

    if variant == "compile":
        loss_of = torch.compile(loss_of)
    clock = iter(range(2825))

    def step() -> None:
        t = next(clock)
        adam.zero_grad()
        loss_of(u[t], p[t], states[t], states[t + 1]).backward()
        adam.step()

    return step


def lstm(variant: str, length: int = 400, batch: int = 200, hidden: int = 512) -> Step:
    """Sampled feedback, one time step a call.

    Variants: eager (nn.LSTM, samples pass through the host), cell (nn.LSTMCell, samples stay
    on the device), graph (cell, replayed as a CUDA graph), compile-graph (the same, with each
    time step compiled), checkpoint (cell, in sqrt segments).
    """
    rnn = (nn.LSTM if variant == "eager" else nn.LSTMCell)(10, hidden).to(DEVICE)
    head = nn.Linear(hidden, 10).to(DEVICE)
    params = [*rnn.parameters(), *head.parameters()]
    graphed = variant.endswith("graph")
    adam = torch.optim.Adam(params, lr=0.01, fused=True, capturable=graphed)
    targets = torch.randint(10, (length, batch), device=DEVICE)
    first = torch.randint(10, (batch,), device=DEVICE)
    eye = torch.eye(10, device=DEVICE)

    def advance(tokens: Tensor, h: Tensor, c: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        if variant == "eager":
            _, (h, c) = rnn(eye[tokens][None], (h[None], c[None]))
            h, c = h[0], c[0]
        elif variant == "compile-graph":
            gates = F.linear(eye[tokens], rnn.weight_ih, rnn.bias_ih)
            i, f, g, o = (gates + F.linear(h, rnn.weight_hh, rnn.bias_hh)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        else:
            h, c = rnn(eye[tokens], (h, c))
        logits = head(h)
        weights = logits.detach().softmax(1)
        if variant == "eager":
            tokens = torch.multinomial(weights, 1)[:, 0].cpu().to(DEVICE)
        else:
            tokens = (weights / torch.empty_like(weights).exponential_()).argmax(1)
        return F.cross_entropy(logits, target), tokens, h, c

    if variant == "compile-graph":
        advance = torch.compile(advance)

    def span(start: int, stop: int, tokens: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        total = 0
        for t in range(start, stop):
            loss, tokens, h, c = advance(tokens, h, c, targets[t])
            total = total + loss
        return total, tokens, h, c

    def step() -> None:
        adam.zero_grad()
        state = [first, *(torch.zeros(batch, hidden, device=DEVICE) for _ in range(2))]
        total: Any
        if variant == "checkpoint":
            total, stride = 0, int(length**0.5)
            for start in range(0, length, stride):
                stop = min(start + stride, length)
                part, *state = checkpoint(span, start, stop, *state, use_reentrant=False)
                total = total + part
        else:
            total, *_ = span(0, length, *state)
        total.backward()
        adam.step()

    return as_graph(step) if graphed else step


def lstm_seq(variant: str, length: int = 400, batch: int = 200, hidden: int = 512) -> Step:
    """Teacher forcing, the whole sequence in one call. Variant: eager (cuDNN's RNN)."""
    rnn, head = nn.LSTM(10, hidden).to(DEVICE), nn.Linear(hidden, 10).to(DEVICE)
    adam = torch.optim.Adam([*rnn.parameters(), *head.parameters()], lr=0.01, fused=True)
    tokens = torch.randint(10, (length + 1, batch), device=DEVICE)

    def step() -> None:
        adam.zero_grad()
        logits = head(rnn(F.one_hot(tokens[:-1], 10).float())[0])
        F.cross_entropy(logits.flatten(0, 1), tokens[1:].flatten()).backward()
        adam.step()

    return step


def wgan(variant: str, batch: int = 50, batchnorm: int = 0) -> Step:
    """Five critic updates with gradient penalty, then one generator update.

    Variants: eager, graph. batchnorm=1 uses a convolutional critic with BatchNorm2d.
    """
    torch.backends.cudnn.benchmark = True
    project = nn.Linear(128, 4096)
    up = [nn.ConvTranspose2d(256, 128, 5), nn.ConvTranspose2d(128, 64, 5)]
    out = nn.ConvTranspose2d(64, 1, 8, stride=2)
    generator = nn.ModuleList([project, *up, out]).to(DEVICE)
    if batchnorm:
        layers = [nn.Unflatten(1, (1, 28, 28))]
        for i, o in [(1, 64), (64, 128), (128, 256)]:
            layers += [nn.Conv2d(i, o, 5, 2, 2), nn.BatchNorm2d(o), nn.ReLU()]
        layers.append(nn.Flatten())
    else:
        layers = [m for i in [784] + [4096] * 4 for m in (nn.Linear(i, 4096), nn.ReLU())]
    critic = nn.Sequential(*layers, nn.Linear(4096, 1)).to(DEVICE)
    options = {"lr": 1e-4, "betas": (0.5, 0.9), "fused": True, "capturable": variant == "graph"}
    g_adam, c_adam = (torch.optim.Adam(m.parameters(), **options) for m in (generator, critic))
    real = torch.rand(batch, 784, device=DEVICE)

    def generate() -> Tensor:
        x = project(torch.randn(batch, 128, device=DEVICE)).relu().view(batch, 256, 4, 4)
        x = up[1](up[0](x).relu()[:, :, :7, :7]).relu()
        return out(x).sigmoid().view(batch, 784)

    def step() -> None:
        for _ in range(5):
            c_adam.zero_grad()
            with torch.no_grad():
                fake = generate()
            mixed = torch.lerp(fake, real, torch.rand(batch, 1, device=DEVICE)).requires_grad_()
            (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
            penalty = (slope.norm(2, dim=1) - 1).square().mean()
            (critic(fake).mean() - critic(real).mean() + 10 * penalty).backward()
            c_adam.step()
        g_adam.zero_grad()
        (-critic(generate()).mean()).backward(inputs=list(generator.parameters()))
        g_adam.step()

    return as_graph(step) if variant == "graph" else step


def resnet18(variant: str, batch: int = 256, bf16: int = 0) -> Step:
    """An ordinary model, as a control. Variants: eager, channels-last."""
    import torchvision

    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if variant == "channels-last" else torch.contiguous_format
    model = torchvision.models.resnet18().to(DEVICE, memory_format=layout)
    sgd = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
    images = torch.randn(batch, 3, 224, 224).to(DEVICE, memory_format=layout)
    labels = torch.randint(1000, (batch,), device=DEVICE)

    def step() -> None:
        sgd.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=bool(bf16)):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        sgd.step()

    return step


def as_graph(step: Step) -> Step:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(2):
            step()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    # The default argument keeps the captured tensors alive.
    def replay(keep: Step = step) -> None:
        graph.replay()

    return replay


def everyday(name: str, variant: str, **sizes: int) -> Step:
    torch.backends.cudnn.benchmark = True
    torch.set_default_device(DEVICE)
    model = MODELS[name](**sizes)
    adam = torch.optim.Adam(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        model().square().mean().backward()
        adam.step()
        adam.zero_grad()

    return step


def timed(step: Step) -> float:
    start = time.perf_counter()
    step()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start)


WORKLOADS: dict[str, tuple[Callable[..., Step], list[str]]] = {
    "conv": (conv, ["eager", "compile", "channels-last"]),
    "dynamics": (dynamics, ["eager", "fused", "compile"]),
    "lstm": (lstm, ["eager", "cell", "graph", "compile-graph", "checkpoint"]),
    "lstm-seq": (lstm_seq, ["eager"]),
    "wgan": (wgan, ["eager", "graph"]),
    "resnet18": (resnet18, ["eager", "channels-last"]),
    **{name: (partial(everyday, name), ["eager"]) for name in MODELS},
    "attention": (attention, ["flash", "flash-deterministic", "cudnn"]),
    **{name: (partial(language, name), ["eager", "compile", "by-hand", "offload"]) for name in SIZES},
}


def wait_for_turn(name: str, variant: str) -> None:
    """Does the slow imports that would otherwise come with the first optimizer or model."""
    importlib.import_module("torch._dynamo")
    if "compile" in variant or variant in ("by-hand", "offload"):
        importlib.import_module("torch._inductor.compile_fx")
    if name == "resnet18":
        importlib.import_module("torchvision")
    print("ready", flush=True)
    if not sys.stdin.readline():
        sys.exit(1)


def main() -> None:
    wait = sys.argv[1:2] == ["--wait"]
    arguments = sys.argv[1 + wait :]
    name, variant = [*(arg for arg in arguments if "=" not in arg), "eager"][:2]
    build, variants = WORKLOADS[name]
    if variant not in variants:
        sys.exit(f"{name} has the variants {variants}, not {variant!r}")
    if wait:
        wait_for_turn(name, variant)
    sizes = {k: int(v) for k, v in (arg.split("=") for arg in arguments if "=" in arg)}
    steps, tf32 = sizes.pop("steps", 10), bool(sizes.pop("tf32", 0))
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    call = inspect.signature(build).bind(variant, **sizes)
    call.apply_defaults()
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu"
    row: dict[str, Any] = {"workload": name, **call.arguments, "tf32": tf32, "device": device}
    row["torch"] = torch.__version__
    step = build(*call.args, **call.kwargs)
    row["first_step_ms"] = round(timed(step), 1)
    timed(step)
    if DEVICE == "cuda":
        row["warmup_peak_reserved_mib"] = torch.cuda.max_memory_reserved() // MIB
        torch.cuda.reset_peak_memory_stats()
    row["step_ms"] = round(statistics.median(timed(step) for _ in range(steps)), 2)
    if DEVICE == "cuda":
        free, total = torch.cuda.mem_get_info()
        row["peak_live_mib"] = torch.cuda.max_memory_allocated() // MIB
        row["peak_reserved_mib"] = torch.cuda.max_memory_reserved() // MIB
        row["card_used_mib"] = (total - free) // MIB
    print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
