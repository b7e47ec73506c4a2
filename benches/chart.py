#!/usr/bin/env python3
"""Draws the README's chart from the log of compare.py.

    benches/compare.py --log log.jsonl && benches/chart.py log.jsonl >docs/benchmarks.svg
"""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

WIDTH, TOP, ROW = 860, 62, 26
SPEED_AT, MEMORY_AT, PANEL = 210, 560, 230
OURS, THEIRS, INK = "#2f63b8", "#c9ced8", "#1c2430"


@dataclass(frozen=True)
class Result:
    """Ours against PyTorch's fastest variant."""

    label: str
    speed: float
    our_mib: float
    their_mib: float


def results(reports: list[dict[str, Any]]) -> Iterator[Result]:
    for ours in (report for report in reports if report["case"][2] == "ours"):
        case = ours["case"][:2]
        peers = [peer for peer in reports if peer["case"][:2] == case and "torch" in peer]
        best = min(peers, key=lambda peer: peer["step_ms"])
        name = case[0].split()[0] + (" BatchNorm" if "batchnorm=1" in case[0] else "")
        precision = case[1].replace("tf32", "TF32")
        speed, mib = best["step_ms"] / ours["step_ms"], ours["peak_reserved_bytes"] / 2**20
        yield Result(f"{name}, {precision}", speed, mib, best["peak_reserved_mib"])


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def bar(x: float, y: float, width: float, colour: str, height: int = 16) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{height}" rx="2" fill="{colour}"/>'


def chart(rows: list[Result], setting: str) -> Iterator[str]:
    bottom = TOP + ROW * len(rows)
    height, bold = bottom + 30, 'font-weight="600" font-size="15"'
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
        f'font-family="system-ui, sans-serif" font-size="13" fill="{INK}">'
    )
    yield f'<rect width="{WIDTH}" height="{height}" rx="8" fill="white"/>'
    yield text(SPEED_AT, 28, "Speed, as a multiple of PyTorch's", bold)
    yield text(SPEED_AT, 46, "Longer is faster. The line is PyTorch.")
    yield text(MEMORY_AT, 28, "Peak memory reserved, in MiB", bold)
    yield text(MEMORY_AT, 46, "Shorter is smaller. Grey is PyTorch.")
    unit = PANEL / max(1.0, *(row.speed for row in rows))
    for number, row in enumerate(rows):
        y, scale = TOP + ROW * number, 0.75 * PANEL / max(row.our_mib, row.their_mib)
        yield text(SPEED_AT - 12, y + 13, row.label, 'text-anchor="end"')
        yield bar(SPEED_AT, y, row.speed * unit, OURS)
        yield text(SPEED_AT + max(row.speed, 1) * unit + 8, y + 13, f"{row.speed:.2f}×")
        yield bar(MEMORY_AT, y, row.our_mib * scale, OURS, 10)
        yield bar(MEMORY_AT, y + 11, row.their_mib * scale, THEIRS, 6)
        words = f"{row.our_mib:,.0f} / {row.their_mib:,.0f}"
        yield text(MEMORY_AT + 0.75 * PANEL + 8, y + 13, words)
    yield f'<path d="M{SPEED_AT + unit:.1f} {TOP - 5}V{bottom - 5}" stroke="{INK}"/>'
    yield text(SPEED_AT, bottom + 14, setting, 'font-size="12"')
    yield "</svg>"


def main() -> None:
    reports = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
    peer = next(report for report in reports if "torch" in report)
    setting = f"{peer['device']}, against the fastest variant of each in PyTorch {peer['torch']}."
    print(*chart(list(results(reports)), setting), sep="\n")


if __name__ == "__main__":
    main()
