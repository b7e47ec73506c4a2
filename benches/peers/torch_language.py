"""The language workloads in PyTorch, for torch_workloads.py to time.

A variant of a model is `eager`, `compile`, `by-hand` (compiled, with every block checkpointed and the
loss in chunks) or `offload` (the same, with FSDP2 keeping weights, gradients and AdamW on the host).
"""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LOSS_ROWS = 2048

Step = Callable[[], None]


class Sizes(NamedTuple):
    layers: int
    width: int
    heads: int
    inner: int
    vocabulary: int


SIZES = {
    "gpt2": Sizes(12, 768, 12, 3072, 50_257),
    "llama-1b": Sizes(16, 2048, 32, 8192, 128_256),
    "llama-3b": Sizes(28, 3072, 24, 8192, 128_256),
    "llama-8b": Sizes(32, 4096, 32, 14_336, 128_256),
}


class Adapted(nn.Module):
    """A frozen linear layer, and a change to it of low rank."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.a = nn.Linear(frozen.in_features, rank, bias=False)
        self.b = nn.Linear(rank, frozen.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + 2 * self.b(self.a(x))


def split_heads(x: Tensor, size: int) -> Tensor:
    return x.unflatten(2, (-1, size)).transpose(1, 2)


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    is_grouped = query.size(1) != key.size(1)
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=is_grouped)


class Gpt2Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, self.size = sizes.width, sizes.width // sizes.heads
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.joint, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, sizes.inner), nn.Linear(sizes.inner, width)

    def forward(self, x: Tensor, _cos: Tensor, _sin: Tensor) -> Tensor:
        parts = self.joint(self.first_norm(x)).chunk(3, 2)
        heads = attend(*(split_heads(part, self.size) for part in parts))
        x = x + self.merge(heads.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second_norm(x)), approximate="tanh"))


class LlamaBlock(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, self.size = sizes.width, sizes.width // sizes.heads
        self.first_norm, self.second_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query, self.key, self.value, self.merge, self.gate, self.up = (
            nn.Linear(width, outputs, bias=False)
            for outputs in [width, 8 * self.size, 8 * self.size, width, sizes.inner, sizes.inner]
        )
        self.down = nn.Linear(sizes.inner, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotated(flat: Tensor) -> Tensor:
            low, high = split_heads(flat, self.size).chunk(2, 3)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], 3).to(flat.dtype)

        h = self.first_norm(x)
        value = split_heads(self.value(h), self.size)
        heads = attend(rotated(self.query(h)), rotated(self.key(h)), value)
        x = x + self.merge(heads.transpose(1, 2).flatten(2))
        h = self.second_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def summed_loss(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy((hidden @ head.T).float(), targets, reduction="sum")


class Decoder(nn.Module):
    def __init__(self, name: str, sizes: Sizes, length: int, variant: str) -> None:
        super().__init__()

        def table(rows: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(rows, sizes.width) * 0.02)

        is_gpt2 = name == "gpt2"
        self.tokens = table(sizes.vocabulary)
        self.own_head = table(sizes.vocabulary) if name == "llama-8b" else None
        self.positions = table(length) if is_gpt2 else None
        block = Gpt2Block if is_gpt2 else LlamaBlock
        self.blocks = nn.ModuleList(block(sizes) for _ in range(sizes.layers))
        self.norm = nn.LayerNorm(sizes.width) if is_gpt2 else nn.RMSNorm(sizes.width)
        pairs = sizes.width // sizes.heads // 2
        frequencies = 5e5 ** (torch.arange(pairs, dtype=torch.float32) / -pairs)
        angles = torch.arange(length)[:, None] * frequencies
        self.waves = angles.cos(), angles.sin()
        self.saves_memory = variant in ("by-hand", "offload")
        self.loss = summed_loss if variant == "eager" else torch.compile(summed_loss)

    def forward(self, text: Tensor) -> Tensor:
        x, targets = F.embedding(text[:, :-1], self.tokens), text[:, 1:].flatten()
        x = x if self.positions is None else x + self.positions
        for block in self.blocks:
            if self.saves_memory:
                x = checkpoint(block, x, *self.waves, use_reentrant=False)
            else:
                x = block(x, *self.waves)
        hidden = self.norm(x).flatten(0, 1)
        head: Tensor = self.tokens if self.own_head is None else self.own_head
        if not self.saves_memory:
            return self.loss(hidden, head, targets) / len(targets)
        head = head.bfloat16()
        losses = [
            checkpoint(self.loss, rows, head, own, use_reentrant=False)
            for rows, own in zip(hidden.split(LOSS_ROWS), targets.split(LOSS_ROWS))
        ]
        return torch.stack(losses).sum() / len(targets)


def keep_on_host(model: Decoder) -> None:
    from torch.distributed import HashStore, fsdp, init_process_group

    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    init_process_group("cuda:nccl,cpu:gloo", store=HashStore(), rank=0, world_size=1)
    types = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    for module in [*model.blocks, model]:
        fsdp.fully_shard(module, mp_policy=types, offload_policy=fsdp.CPUOffloadPolicy())


def language(
    name: str, variant: str, batch: int = 4, length: int = 2048, lora: int = 0, **changes: int
) -> Step:
    """`lora` is a rank. With it, the model's own weights are frozen and bf16."""
    sizes = SIZES[name]._replace(**{k: v for k, v in changes.items() if k != "bf16"})
    with torch.device(DEVICE):
        torch.set_default_dtype(torch.bfloat16 if lora else torch.float32)
        model = Decoder(name, sizes, length, variant).requires_grad_(not lora)
        torch.set_default_dtype(torch.float32)
        for block in model.blocks:
            for field, layer in list(block.named_children()):
                if lora and isinstance(layer, nn.Linear):
                    setattr(block, field, Adapted(layer, lora))
            if variant != "eager":
                block.compile()
        text = torch.randint(sizes.vocabulary, (batch, length + 1))
    if variant == "offload":
        keep_on_host(model)
    torch.cuda.empty_cache()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    adamw = torch.optim.AdamW(trained, 1e-4, fused=True)

    def step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=bool(changes.get("bf16"))):
            loss = model(text)
        loss.backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        adamw.step()
        adamw.zero_grad()
        loss.item()

    return step


def attention(
    variant: str,
    batch: int = 4,
    length: int = 4096,
    heads: int = 16,
    kv_heads: int = 16,
    size: int = 128,
    bf16: int = 1,
) -> Step:
    """Ten causal passes, forward and backward, by `cudnn`, `flash` or `flash-deterministic`."""
    torch.use_deterministic_algorithms(variant == "flash-deterministic")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    kernel = SDPBackend.CUDNN_ATTENTION if variant == "cudnn" else SDPBackend.FLASH_ATTENTION

    def random(count: int) -> Tensor:
        flat = torch.randn(batch, length, count * size, device=DEVICE, dtype=torch.bfloat16)
        return split_heads(flat, size)

    inputs = [random(count).requires_grad_() for count in (heads, kv_heads, kv_heads)]
    seed = random(heads)

    def step() -> None:
        with sdpa_kernel(kernel):
            for _ in range(10):
                torch.autograd.grad(attend(*inputs), inputs, seed)

    return step
