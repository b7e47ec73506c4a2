"""The everyday models in PyTorch. `torch_workloads.py NAME` times and weighs them.

Each draws its own input, and is trained with Adam to shrink the mean square of its output.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Gru(nn.Module):
    def __init__(self, length: int = 1024, batch: int = 256, hidden: int = 256) -> None:
        super().__init__()
        self.shape, self.gru = (length, batch, 8), nn.GRU(8, hidden, num_layers=2)

    def forward(self) -> Tensor:
        _, last = self.gru(torch.randn(self.shape))
        return last


class BiLstm(nn.Module):
    def __init__(self, length: int = 1024, batch: int = 256, hidden: int = 256) -> None:
        super().__init__()
        self.shape = (length, batch, 8)
        self.lstm = nn.LSTM(8, hidden, num_layers=2, bidirectional=True)

    def forward(self) -> Tensor:
        output, _ = self.lstm(torch.randn(self.shape))
        return output


class Residual(nn.Module):
    def __init__(self, layers: int = 64, batch: int = 16384, width: int = 512) -> None:
        super().__init__()
        self.shape = (batch, width)
        self.first = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.second = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self) -> Tensor:
        x = torch.randn(self.shape)
        for first, second in zip(self.first, self.second):
            x = x + second(F.silu(first(x.tanh())))
        return x


class Leapfrog(nn.Module):
    def __init__(self, length: int = 400, width: int = 2**20) -> None:
        super().__init__()
        self.length, self.stiffness = length, nn.Parameter(torch.randn(width))

    def forward(self) -> Tensor:
        x, v = torch.randn_like(self.stiffness), torch.randn_like(self.stiffness)
        for _ in range(self.length):
            v = v - x.sin() * self.stiffness * 0.01
            x = x + v * 0.01
        return x


def convolutions(channels: list[int]) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in pairwise(channels):
        layers.append(nn.Conv2d(inputs, outputs, 3, padding=1))
        layers.append(nn.GroupNorm(2, outputs)).append(nn.SiLU())
    return layers


class UNet(nn.Module):
    def __init__(self, batch: int = 16, size: int = 256) -> None:
        super().__init__()
        self.shape, widths = (batch, 16, size, size), [16, 32, 64, 128]
        self.before_pool = nn.ModuleList(convolutions([c] * 4) for c in widths)
        self.after_pool = nn.ModuleList(convolutions([c, 2 * c]) for c in widths)
        self.before_join = nn.ModuleList(convolutions([2 * c, c]) for c in widths[::-1])
        self.after_join = nn.ModuleList(convolutions([2 * c, c, c, c]) for c in widths[::-1])

    def forward(self) -> Tensor:
        x, skips = torch.randn(self.shape), []
        for before, after in zip(self.before_pool, self.after_pool):
            skips.append(before(x))
            x = after(F.max_pool2d(skips[-1], 2))
        for before, after in zip(self.before_join, self.after_join):
            x = F.interpolate(before(x), size=skips[-1].shape[2:])
            x = after(torch.cat([x, skips.pop()], dim=1))
        return x


class Depthwise(nn.Module):
    def __init__(self, layers: int = 8, batch: int = 64, size: int = 56) -> None:
        super().__init__()
        self.shape, self.blocks = (batch, size, size, 64), nn.ModuleList()
        for _ in range(layers):
            widen = nn.Conv2d(64, 256, 1, bias=False), nn.BatchNorm2d(256), nn.SiLU()
            mix = nn.Conv2d(256, 256, 3, padding=1, groups=256, bias=False), nn.BatchNorm2d(256)
            narrow = nn.SiLU(), nn.Conv2d(256, 64, 1, bias=False), nn.BatchNorm2d(64)
            self.blocks.append(nn.Sequential(*widen, *mix, *narrow))

    def forward(self) -> Tensor:
        x = torch.randn(self.shape).permute(0, 3, 1, 2)
        for block in self.blocks:
            x = x + block(x)
        return x


class Graph(nn.Module):
    def __init__(self, layers: int = 24, nodes: int = 16384, width: int = 128) -> None:
        super().__init__()
        self.nodes, self.width = nodes, width
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self) -> Tensor:
        x = torch.randn(self.nodes, self.width)
        sources, targets = torch.randint(self.nodes, (2, 8 * self.nodes))
        for layer in self.layers:
            message = layer(x.index_select(0, sources) - x.index_select(0, targets)).tanh() * 0.1
            x = x.index_add(0, targets, message)
        return x


class Mixture(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, 4)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for shares, expert in zip(self.gate(x).softmax(-1).unbind(1), self.experts):
            share, rows = shares.topk(len(x) // 2)
            y = y.index_add(0, rows, F.gelu(expert(x.index_select(0, rows))) * share.unsqueeze(1))
        return y


class Experts(nn.Module):
    def __init__(self, layers: int = 16, batch: int = 16384, width: int = 256) -> None:
        super().__init__()
        self.shape = (batch, width)
        self.layers = nn.Sequential(*(Mixture(width) for _ in range(layers)))

    def forward(self) -> Tensor:
        return self.layers(torch.randn(self.shape))


class Embedding(nn.Module):
    def __init__(self, entries: int = 1_000_000, batch: int = 8192) -> None:
        super().__init__()
        self.shape = (batch, 26)
        self.table, self.head = nn.Embedding(entries, 64), nn.Linear(26 * 64, 1)

    def forward(self) -> Tensor:
        indices = torch.randint(self.table.num_embeddings, self.shape)
        return self.head(self.table(indices).flatten(1))


MODELS: dict[str, type[nn.Module]] = {
    model.__name__.lower(): model
    for model in (Graph, Embedding, Experts, Gru, Depthwise, BiLstm, UNet, Residual, Leapfrog)
}
