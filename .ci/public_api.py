#!/usr/bin/env python3
"""Compares the public API, as `cargo doc --workspace --all-features` last wrote it, with api/.

    .ci/public_api.py            fails if they differ
    .ci/public_api.py --write    makes api/ agree

A line that goes or changes breaks programs that depend on a release. A new line is harmless.
"""

import html
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DOC = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "doc"
CRATES = ["cuda_sys", "gpu_alloc", "gpu_tensor", "gpu_nn", "gpu_train"]
# Where a page starts to list what follows from other items.
DERIVED = re.compile(r'id="(blanket-implementations|implementors|foreign-impls)"')
SECTION = re.compile(r'<h2 id="([a-z-]+)')
HEADER = re.compile(r'<h([34]) class="code-header">(.*?)</h\1>', re.DOTALL)


def text(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>|<a [^>]*class=\"tooltip\".*?</a>", "", markup)
    return html.unescape(re.sub(r"<[^>]*>", "", re.sub(r"</?div[^>]*>", "\n", markup)))


def one_line(code: str) -> str:
    code = re.sub(r"/\*.*?\*/|// .*", "", code)
    return re.sub(r",? \)", ")", " ".join(code.split()).replace("( ", "(")).rstrip(",; ")


def declaration(path: str, code: str) -> Iterator[str]:
    """Its head, then each field, variant or method of a trait by itself."""
    head, _, body = code.partition("{\n")
    yield f"{path}: {one_line(head)}"
    for member in re.split(r"(?<=[,;}])\n+(?=    [^ })])", body.rstrip().removesuffix("}")):
        if line := one_line(member):
            yield f"{path}: {line}"


def item(path: str, page: str) -> Iterator[str]:
    page = DERIVED.split(page)[0]
    # A second one is what an alias stands for.
    for code in re.findall(r'<pre class="rust item-decl">(.*?)</pre>', page, re.DOTALL)[:1]:
        yield from declaration(path, text(code))
    parts = SECTION.split(page)
    for section, part in zip(parts[1::2], parts[2::2]):
        for level, markup in HEADER.findall(part):
            line = one_line(text(markup))
            if section == "synthetic-implementations":
                wanted = re.search(r" (Send|Sync) for ", line) is not None
            elif section == "trait-implementations":
                wanted = level == "3" and "StructuralPartialEq" not in line
            else:
                wanted = section == "implementations" and level == "4"
            if wanted:
                yield f"{path}: {line}"


def listing(crate: str) -> list[str]:
    index = (DOC / crate / "all.html").read_text()
    lines: set[str] = set()
    for link, name in re.findall(r'<li><a href="([^"#]+\.html)">(.*?)</a>', index):
        # The generated bindings are checked against NVIDIA's headers instead.
        if not link.startswith("sys/"):
            lines.update(item(text(name), (DOC / crate / link).read_text()))
    return sorted(lines)


def main() -> int:
    differs = False
    for crate in CRATES:
        file, now = ROOT / "api" / f"{crate.replace('_', '-')}.txt", listing(crate)
        if sys.argv[1:] == ["--write"]:
            file.write_text("".join(f"{line}\n" for line in now))
        before = file.read_text().splitlines()
        for word, these, others in [("gone", before, now), ("new", now, before)]:
            for line in sorted(set(these) - set(others)):
                print(f"{word}: {crate}::{line}")
                differs = True
    if differs:
        print("Put back what is gone. To list what is new, run .ci/public_api.py --write.")
    return int(differs)


if __name__ == "__main__":
    sys.exit(main())
