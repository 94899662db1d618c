"""`docs/results.md`, from the result files that `tools/reproduce.py` writes."""

import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.workload import config_of
from fdds.engine.networks import build_shifter
from fdds.engine.scoring import METHODS
from fdds.models.task_model import build_model
from tools.experiments import PAPER_PARAMETERS, TABLES, Row, Table
from tools.performance_page import table as markdown

Result = dict[str, Any]

INTRODUCTION = """# Results

`python tools/reproduce.py NAME ... --data DIR` runs a table or a row and writes this page from the files in
`benchmarks/results/accuracy/`, each of which holds its command, commit and hardware. `--full` runs the whole
schedules where a row is otherwise cut to suit two cores, and `--jobs N` runs N at a time.

Scores are source / target in percent, from the final weights; with several seeds, the mean and the
range on the target. Target labels serve for these scores only. Seconds are the whole run's: any source
training and compiling, adaptation, and scoring. **No Cityscapes score has been measured.**
"""


def label_of(row: Row, full: bool) -> str:
    return row.name + "-full" * (full and row.short != "")


def results_of(row: Row, folder: Path) -> Iterator[tuple[str, list[Result]]]:
    """The row's short runs and its full ones, where there are any."""
    for label in sorted({label_of(row, full) for full in (False, True)}):
        if results := [json.loads(file.read_text()) for file in sorted(folder.glob(f"{label}-seed*.json"))]:
            yield label, results


def score_cell(results: list[Result], method: str) -> str:
    sources, targets = ([result[method][domain] for result in results] for domain in ("source", "target"))
    if None in targets:
        return "no BatchNorm"
    spread = f" ({min(targets):.2f} to {max(targets):.2f})" if len(results) > 1 else ""
    return f"{statistics.mean(sources):.2f} / {statistics.mean(targets):.2f}{spread}"


def time_cell(results: list[Result]) -> str:
    """The mean seconds on each machine."""
    seconds: dict[str, list[float]] = {}
    for result in results:
        stamp, jobs = result["stamp"], result["jobs"]
        machine = f"{stamp['threads']} vCPU of " * (stamp["device"] == "cpu") + stamp["hardware"]
        machine += f", {jobs} at a time" * (jobs > 1) + ", uncompiled" * ("--no-compile" in result["command"])
        seconds.setdefault(machine, []).append(result["total_seconds"])
    return "; ".join(f"{statistics.mean(found):.0f} on {machine}" for machine, found in seconds.items())


def by_class(table: Table, folder: Path) -> str:
    """The adapted target's IoU for each class, with any figures of the paper's above ours."""
    lines: dict[str, dict[str, float | None]] = {}
    for row in table.rows:
        if row.paper_by_class:
            lines[f"The paper, for `{row.name}`"] = dict(row.paper_by_class)
        lines |= {f"`{label}`": results[0]["per_class"] for label, results in results_of(row, folder)}
    classes = list(next(iter(lines.values()), {}))
    cells = (
        [name, *("absent" if line[c] is None else f"{line[c]:.1f}" for c in classes)]
        for name, line in lines.items()
    )
    return markdown(["Target IoU", *classes], cells) if lines else ""


def section(name: str, table: Table, folder: Path) -> Iterator[str]:
    yield f"## {table.title} (`{name}`)\n\n{table.text}\n"
    found = {row.name: list(results_of(row, folder)) for row in table.rows}
    lines = [
        [f"`{label}`", row.paper or "", *(score_cell(runs, m) for m in METHODS), len(runs), time_cell(runs)]
        for row in table.rows
        for label, runs in found[row.name]
    ]
    if lines:
        yield markdown(["Row", "Paper", *METHODS.values(), "Seeds", "Seconds"], lines)
    if missing := [f"`{row}`" for row, runs in found.items() if not runs]:
        yield f"Not run: {', '.join(missing)}.\n"
    if table.by_class and (classes := by_class(table, folder)):
        yield classes


def parameters() -> str:
    def millions(network: nn.Module) -> float:
        return sum(parameter.numel() for parameter in network.parameters()) / 1e6

    lines = []
    for workload, (name, *papers) in PAPER_PARAMETERS.items():
        config = config_of(workload, "paper")
        with torch.device("meta"):
            ours = millions(build_model(config, pretrained=False)), millions(build_shifter(config))
        cells = (
            f"{model:.1f} M | {shifter:.2f} M | {shifter / model:.2%}" for model, shifter in (ours, papers)
        )
        lines.append([name, *cells])
    return markdown(["", "Model", "Shifter", "Share", "The paper's model", "Shifter", "Share"], lines)


def page(folder: Path) -> str:
    parts = [part for name, table in TABLES.items() for part in section(name, table, folder)]
    sizes = "## Parameters\n\nCounted from the networks, beside the paper's Table 5.\n"
    return "\n".join([INTRODUCTION, *parts, sizes, parameters()])
