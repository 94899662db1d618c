"""Run tables or single rows of `docs/results.md`, and write that page from the result files.

A row that has a result file is skipped, and an interrupted one is resumed. With no names, only the page is
written.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.common import write_result  # noqa: E402
from fdds.engine.machine import pick_device  # noqa: E402
from fdds.engine.scoring import METHODS  # noqa: E402
from tools.cuts import write_cut  # noqa: E402
from tools.experiments import ROWS, TABLES, Row  # noqa: E402
from tools.results_page import by_class, label_of, page  # noqa: E402

RESULTS, PAGE = ROOT / "benchmarks" / "results" / "accuracy", ROOT / "docs" / "results.md"


def run_name(row: Row, seed: int, options: argparse.Namespace) -> str:
    return f"{label_of(row, options.full)}-seed{seed}"


def train(row: Row, seed: int, options: argparse.Namespace) -> list[str]:
    """Bring the row's run to its end, and return its flags."""
    flags = [*row.flags.split(), *("" if options.full else row.short or "").split(), "--seed", str(seed)]
    flags += ["--no-compile"] * options.no_compile
    flags += ["--backbone-weights", "DRN"] * bool(options.drn_weights and row.paper_by_class)
    places = {"DATA": options.data, "DRN": options.drn_weights}
    if row.cut:
        places["CUT"] = write_cut(row.cut, options.data, options.runs / "cuts")
    parted = (word.partition("/") for word in flags)
    command = [f"{places.get(first, first)}{slash}{rest}" for first, slash, rest in parted]
    if row.source_from:
        command += ["--from", str(options.runs / run_name(ROWS[row.source_from], 0, options))]
    command += ["--device", options.device, "--out", str(options.runs / run_name(row, seed, options))]
    environment = os.environ | {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // options.jobs, 1))}
    command = [sys.executable, "-m", "fdds.train", *command, "--resume"]
    if status := subprocess.run(command, env=environment).returncode:
        raise SystemExit(status)
    return flags


def reproduce(row: Row, seed: int, options: argparse.Namespace, donor: Future[None] | None) -> None:
    if donor:
        donor.result()
    name = run_name(row, seed, options)
    flags = train(row, seed, options)
    if (file := RESULTS / f"{name}.json").exists():  # It ran only to lend its source model.
        return
    metrics = json.loads((options.runs / name / "metrics.json").read_text(encoding="utf-8"))
    kept = {key: metrics[key] for key in ("metric", *METHODS, "backends", "step_seconds", "total_seconds")}
    kept["per_class"] = metrics["details"]["adapted"]["target"]["per_class"]
    origin = {"command": " ".join(["fdds", "train", *flags]), "source_from": row.source_from}
    write_result(file, pick_device(options.device), origin | {"jobs": options.jobs} | kept)


def reproduce_all(rows: list[Row], options: argparse.Namespace) -> None:
    wanted = []
    for row in rows:
        for seed in range(min(row.seeds, options.seeds)):
            if (file := RESULTS / f"{run_name(row, seed, options)}.json").exists():
                print(f"{file.stem} has a result. Delete {file} to run it again.")
            else:
                wanted.append((row.name, seed))
    donors = [(donor, 0) for name, _ in wanted if (donor := ROWS[name].source_from)]
    runs: dict[tuple[str | None, int], Future[None]] = {}
    pool = ThreadPoolExecutor(options.jobs)
    try:
        # Those that wait for a source model come last, so that they hold up no others.
        for name, seed in sorted(
            dict.fromkeys(donors + wanted), key=lambda run: bool(ROWS[run[0]].source_from)
        ):
            donor_run = runs.get((ROWS[name].source_from, 0))
            runs[name, seed] = pool.submit(reproduce, ROWS[name], seed, options, donor_run)
        for run in runs.values():
            run.result()
    finally:
        pool.shutdown(cancel_futures=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"a row, or one of the tables {', '.join(TABLES)}")
    add("--data", type=Path, default=Path("data"), help="holds the data sets (default: %(default)s)")
    add("--runs", type=Path, default=Path("runs/reproduce"), help="for the run folders")
    add("--full", action="store_true", help="the whole schedules, for a GPU")
    add("--seeds", type=int, default=3, metavar="N", help="run at most this many of a row's seeds")
    add("--jobs", type=int, default=1, metavar="N", help="runs at a time")
    add("--no-compile", action="store_true", help="pass this to each run; on a GPU, short ones end sooner")
    add("--drn-weights", type=Path, metavar="FILE", help="DRN-C-26 weights for the paper's road runs")
    add("--device", default="auto")
    options = parser.parse_args()
    if unknown := set(options.names) - {*TABLES, *ROWS}:
        parser.error(f"there is no table or row {', '.join(sorted(unknown))}; {PAGE} lists them")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    rows = [row for name in options.names for row in (TABLES[name].rows if name in TABLES else [ROWS[name]])]
    if not options.full and (long := [row.name for row in rows if row.short is None]):
        parser.error(f"{', '.join(long)}: pass --full, on a GPU")
    tables = [table for table in TABLES.values() if any(row in rows for row in table.rows)]
    for table in tables:
        print(f"{table.title}\n{table.text}\n", flush=True)
    try:
        reproduce_all(rows, options)
    finally:
        PAGE.write_text(page(RESULTS), encoding="utf-8")
    for table in tables:
        print(by_class(table, RESULTS) if table.by_class else "", end="")


if __name__ == "__main__":
    main()
