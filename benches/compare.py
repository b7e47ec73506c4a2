#!/usr/bin/env python3
"""Runs the reference workloads here and in PyTorch, in turn, and prints a Markdown table.

    benches/compare.py
    benches/compare.py lstm:cell,graph lstm-seq --precision f32,tf32
    benches/compare.py conv:eager:batch=32,dilation=512 wgan::batchnorm=1 lstm:none:budget=160MiB

A case is NAME[:VARIANTS[:KEYS]]. VARIANTS are PyTorch's: all of them if empty, or `none`.
KEYS go to both sides, except those that only `workloads` has: literal=1, channels_last=1,
budget=SIZE, host-budget=SIZE, no-recompute, no-fusion and no-replay.

Exit status: 0 if every run finished, nothing leaked and every dry run gave the GPU's peaks and
transfers; else 1.
"""

import argparse
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

HERE = Path(__file__).resolve().parent
MIB = 2**20
EVERYDAY = [
    "graph",
    "embedding",
    "experts",
    "gru",
    "depthwise",
    "bilstm",
    "unet",
    "residual",
    "leapfrog",
]
LANGUAGE = ["gpt2", "llama-1b", "llama-3b", "llama-8b"]
VARIANTS = {
    "conv": ["eager", "compile", "channels-last"],
    "dynamics": ["eager", "fused", "compile"],
    "lstm": ["eager", "cell", "graph", "compile-graph", "checkpoint"],
    "lstm-seq": ["eager"],
    "wgan": ["eager", "graph"],
    "resnet18": ["eager", "channels-last"],
    "conv-sweep": [],
    "oom": [],
    **{name: ["eager"] for name in EVERYDAY},
    "tree": [],
    "lora": [],
    "attention": ["flash", "flash-deterministic", "cudnn"],
    **{name: ["eager", "compile", "by-hand", "offload"] for name in LANGUAGE},
}
# The cases of docs/benchmarks.md, with their precisions.
HEADLINE = [
    ("conv", "f32,tf32"),
    ("lstm:cell,graph,compile-graph", "f32,tf32"),
    ("lstm-seq", "f32,tf32"),
    ("wgan", "f32,tf32"),
    ("wgan:graph:batchnorm=1", "f32,tf32"),
    ("dynamics", "f32"),
    ("resnet18::channels_last=1", "tf32,bf16"),
    ("gpt2:compile:batch=16,length=1024", "bf16"),
    ("llama-1b:compile", "bf16"),
]
OUR_FLAGS = {"budget", "host-budget", "no-recompute", "no-fusion", "no-replay"}
FORETOLD = ["peak_live_bytes", "peak_host_bytes", "uploaded_bytes", "downloaded_bytes"]
OUR_KEYS = {"literal", "channels_last"}
COLUMNS = [
    "Workload",
    "Precision",
    "Side",
    "Step, ms",
    "Time / ours",
    "First step, ms",
    "Live peak, MiB",
    "Reserved peak, MiB",
    "Notes",
]

# A program's last line of output, or {"error": why}.
Report = dict[str, Any]


@dataclass(frozen=True)
class Case:
    name: str
    variants: tuple[str, ...]
    keys: tuple[str, ...]

    def our_arguments(self) -> list[str]:
        flagged = (f"--{key}" if key.split("=")[0] in OUR_FLAGS else key for key in self.keys)
        return [self.name, *flagged]

    def peer_keys(self) -> list[str]:
        return [key for key in self.keys if key.split("=")[0] not in OUR_FLAGS | OUR_KEYS]


def parse_case(text: str) -> Case:
    name, _, rest = text.partition(":")
    chosen, _, keys = rest.partition(":")
    if name not in VARIANTS:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {list(VARIANTS)}")
    variants = {"": VARIANTS[name], "none": []}.get(chosen, chosen.split(","))
    if not set(variants) <= set(VARIANTS[name]):
        raise argparse.ArgumentTypeError(f"{name} has the variants {VARIANTS[name]}")
    pairs: list[str] = []
    for piece in filter(None, keys.split(",")):
        if piece.isdigit() and pairs:  # It continues a list, as in order=512,256.
            pairs[-1] += f",{piece}"
        else:
            pairs.append(piece)
    return Case(name, tuple(variants), tuple(pairs))


def parse_precisions(text: str) -> list[str]:
    precisions = text.split(",")
    if not set(precisions) <= {"f32", "tf32", "bf16"}:
        raise argparse.ArgumentTypeError("expected f32, tf32 or bf16, or several with commas")
    return precisions


def failure(status: int, errors: str) -> Report:
    """Shows a failed program's last words, and keeps one line of them for the table."""
    lines = errors.strip().splitlines() or [""]
    print(*lines[-15:], sep="\n", file=sys.stderr, flush=True)
    cause = next((line for line in lines if line.startswith("error")), lines[-1])
    return {"error": f"exit status {status}: {cause[:200]}"}


def run_ours(command: list[str], timeout: float) -> Report:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return {"error": str(error)}
    if done.returncode != 0:
        return failure(done.returncode, done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


class Peer:
    """A PyTorch process that does its imports now, and its measurement when asked."""

    def __init__(self, arguments: list[str], options: argparse.Namespace, stack: ExitStack) -> None:
        self.timeout = options.timeout
        self.errors = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        script = HERE / "peers" / "torch_workloads.py"
        self.process = subprocess.Popen(
            [options.python, script, "--wait", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            bufsize=0,
            start_new_session=True,
        )
        stack.callback(self.stop)

    def line_starting(self, prefix: bytes) -> bytes | None:
        output = self.process.stdout
        assert output is not None
        while select.select([output], [], [], self.timeout)[0] and (line := output.readline()):
            if line.startswith(prefix):
                return line
        return None

    def wait_until_ready(self) -> None:
        if self.line_starting(b"ready") is None:
            self.stop()

    def measure(self) -> Report:
        assert self.process.stdin is not None
        with suppress(BrokenPipeError):
            self.process.stdin.write(b"\n")
        line = self.line_starting(b"{")
        self.stop()
        if line is not None:
            return json.loads(line)
        self.errors.seek(0)
        return failure(self.process.returncode, self.errors.read())

    def stop(self) -> None:
        """Ends it and its compiler workers, so that the next run has the card to itself."""
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Table:
    """Prints each row as soon as it is known, and remembers whether anything went wrong."""

    def __init__(self, log: IO[str] | None) -> None:
        self.log = log
        self.all_well = True
        self.setting: set[str] = set()
        self.print_row(COLUMNS)
        self.print_row(["---"] * 3 + ["--:"] * 5 + ["---"])

    @staticmethod
    def print_row(cells: list[str]) -> None:
        print("|", " | ".join(cell.replace("|", "\\|") for cell in cells), "|", flush=True)

    def add(self, labels: list[str], report: Report, ours: Report, notes: list[str]) -> None:
        if self.log:
            print(json.dumps({"case": labels, **report}), file=self.log, flush=True)
        if "error" in report:
            self.all_well = False
            self.print_row([*labels, *[""] * 5, f"FAILED: {report['error']}"])
            return
        if "torch" in report:
            self.setting.add(f"PyTorch {report['torch']}")
            peaks = [report.get(f"peak_{kind}_mib") for kind in ("live", "reserved")]
        else:
            self.setting.add(report["description"])
            peaks = [report[f"peak_{kind}_bytes"] / MIB for kind in ("live", "reserved")]
        step = report["step_ms"]
        ratio = f"{step / ours['step_ms']:.2f}" if ours.get("step_ms") else ""
        times = [f"{step:.2f}", ratio, f"{report['first_step_ms']:.0f}"]
        sizes = ["" if peak is None else f"{peak:,.0f}" for peak in peaks]
        self.print_row([*labels, *times, *sizes, "; ".join(notes)])

    def add_ours(self, labels: list[str], ours: Report, dry_run: Report | None) -> None:
        faults, notes = [], []
        if "error" not in ours:
            notes = [f"{ours['launches']:,} launches", f"checksum {ours['checksum']}"]
            if ours["recomputed_ops"]:
                notes.append(f"{ours['recomputed_ops']:,} ops recomputed")
            if ours["peak_host_bytes"]:
                host, up, down = (f"{ours[key] / MIB:,.0f}" for key in FORETOLD[1:])
                notes.append(f"{host} MiB on the host, {up} up and {down} down")
            if "depths" in ours:
                notes.append(f"failed at layer {sorted(set(ours['depths']))}")
            if ours["leaked_bytes"]:
                faults.append(f"LEAKED {ours['leaked_bytes']:,} bytes")
            if dry_run and "error" in dry_run:
                faults.append(f"DRY RUN FAILED: {dry_run['error']}")
            elif dry_run and (wrong := [key for key in FORETOLD if dry_run[key] != ours[key]]):
                faults += [f"DRY RUN OFF by {dry_run[k] - ours[k]:+,} in {k}" for k in wrong]
            elif dry_run:
                notes.append("dry run exact")
        self.all_well &= not faults
        self.add([*labels, "ours"], ours, ours, faults + notes)


def compare(runs: list[tuple[Case, str]], options: argparse.Namespace, table: Table) -> None:
    """All that is not timed goes first and side by side; then one measurement at a time."""

    def ours(run: tuple[Case, str], device: str) -> Report:
        case, precision = run
        flags = [f"--device={device}", f"--precision={precision}", f"--steps={options.steps}"]
        flags.append(f"--seed={options.seed}")
        return run_ours([options.workloads, *case.our_arguments(), *flags], options.timeout)

    def dry_run(run: tuple[Case, str]) -> Report | None:
        # With no budget, `oom` stops where the card is full, which a dry run cannot know.
        fills_card = run[0].name == "oom" and not any("budget=" in key for key in run[0].keys)
        wanted = options.device.startswith("cuda") and not options.no_dry_run and not fills_card
        return ours(run, "dry-run") if wanted else None

    def peers_of(case: Case, precision: str) -> list[Peer]:
        keys = [*case.peer_keys(), f"steps={options.steps}", f"tf32={int(precision != 'f32')}"]
        keys += ["bf16=1"] if precision == "bf16" else []
        return [Peer([case.name, variant, *keys], options, stack) for variant in case.variants]

    with ExitStack() as stack:
        peers = [peers_of(*run) for run in runs]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            dry_runs = list(pool.map(dry_run, runs))
        for group in peers:
            for peer in group:
                peer.wait_until_ready()
        for (case, precision), group, predicted in zip(runs, peers, dry_runs):
            labels = [" ".join(case.our_arguments()), precision]
            report = ours((case, precision), options.device)
            table.add_ours(labels, report, predicted)
            for variant, peer in zip(case.variants, group):
                table.add([*labels, f"PyTorch {variant}"], peer.measure(), report, [])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", type=parse_case, metavar="CASE", help="default: the headline cases")
    add("--workloads", default=str(HERE.parent / "target/release/workloads"), help="the program")
    add("--python", default=sys.executable, help="an interpreter that has PyTorch")
    add("--device", default="cuda:0", choices=["cuda:0", "cpu"])
    add("--precision", type=parse_precisions, help="such as f32,tf32; for a CASE, f32 by default")
    add("--steps", default=10, type=int, help="timed steps")
    add("--seed", default=1, type=int, help="ours; on some, lstm diverges within 20 steps")
    add("--timeout", default=180, type=float, help="seconds for one run")
    add("--ahead", default=16, type=int, help="about how many PyTorch processes wait at once")
    add("--no-dry-run", action="store_true", help="do not check the dry run's peak")
    add("--log", type=Path, help="a file to append every report to, as a line of JSON")
    options = parser.parse_intermixed_args()
    if not os.access(options.workloads, os.X_OK):
        parser.error(f"no program at {options.workloads}: cargo build --release -p gpu-benches")
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    groups: list[list[tuple[Case, str]]] = [[]]
    chosen = [(case, "f32") for case in options.cases]
    for case, usual in chosen or [(parse_case(case), usual) for case, usual in HEADLINE]:
        for precision in options.precision or parse_precisions(usual):
            waiting = sum(len(other.variants) for other, _ in groups[-1])
            if waiting + len(case.variants) > options.ahead:
                groups.append([])
            groups[-1].append((case, precision))

    with ExitStack() as stack:
        table = Table(stack.enter_context(options.log.open("a")) if options.log else None)
        for runs in groups:
            compare(runs, options, table)
    print(f"\n{', '.join(sorted(table.setting))}. The median of {options.steps} steps.", flush=True)
    return 0 if table.all_well else 1


if __name__ == "__main__":
    sys.exit(main())
