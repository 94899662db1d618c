"""Profile the adaptation step of a run: time by network and by op, waiting for data, memory, and a trace.

It takes the flags of `fdds train`, reads the real data and gives the networks random weights. Open the
trace at https://ui.perfetto.dev. For Nsight Systems, run it under `nsys profile` with --nvtx.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from rich.table import Table
from torch.profiler import profile, record_function

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.common import peak_bytes
from benchmarks.workload import workload_of
from fdds.cli import add_settings, keep_freed_memory, parser_for, reporting_errors, settings_from
from fdds.config import KEYS, Config
from fdds.console import say
from fdds.engine.loop import WARM_UP_STEPS, batch_pairs
from fdds.engine.machine import cudnn_settings, machine_for
from fdds.engine.objective import Objective
from fdds.engine.sides import domains_of
from fdds.tasks import resolve

PREFIX = "network: "


@contextmanager
def named_networks(objective: Objective) -> Iterator[None]:
    """Put a named range around each call of each network."""
    networks = dict(objective.networks.named_children())
    networks |= dict(networks.pop("translator").named_children())
    networks |= {"perceptual": objective.perceptual, "teacher": objective.teacher}
    ranges: list[record_function] = []
    with ExitStack() as stack:
        for name, network in networks.items():
            if network is not None:

                def enter(*_: object, name: str = name) -> None:
                    ranges.append(record_function(PREFIX + name).__enter__())

                stack.enter_context(network.register_forward_pre_hook(enter))
                stack.enter_context(
                    network.register_forward_hook(lambda *_: ranges.pop().__exit__(None, None, None))
                )
        yield


def by_network(events: Any, own_time: Callable[[Any], float]) -> Counter[str]:
    """Each op's time under its network. A backward op is tied to its forward op by their sequence number."""

    def lineage(event: Any) -> Iterator[Any]:
        while event is not None:
            yield event
            event = event.cpu_parent

    def network(event: Any) -> str | None:
        return next((e.name.removeprefix(PREFIX) for e in lineage(event) if e.name.startswith(PREFIX)), None)

    def backward_node(event: Any) -> Any:
        return next((e for e in lineage(event) if e.name.startswith("autograd::engine")), None)

    owners = {e.sequence_nr: network(e) for e in events if e.sequence_nr >= 0 and not backward_node(e)}
    totals: Counter[str] = Counter()
    for event in events:
        node = backward_node(event)
        phase = next(
            (e.name[6:] for e in lineage(event) if e.name in ("fdds: augment", "fdds: update")), None
        )
        owner = owners.get(node.sequence_nr) if node else network(event) or phase
        totals[owner or "losses and the rest"] += own_time(event)
    return totals


def show(title: str, microseconds: Mapping[str, float], steps: int) -> None:
    table, total = Table(title, "ms a step", "share"), sum(microseconds.values())
    for name, spent in Counter(microseconds).most_common(15):
        table.add_row(name[:60], f"{spent / steps / 1e3:.1f}", f"{spent / total:.0%}")
    say(table)


def main() -> None:
    parser = parser_for("train", __doc__)
    parser.prog = "profile_step.py"
    parser.add_argument("--profiled-steps", type=int, default=3, metavar="N")
    parser.add_argument("--trace", type=Path, default=Path("trace.json"), metavar="FILE")
    parser.add_argument("--nvtx", action="store_true", help="only run the steps, with NVTX ranges")
    add_settings(parser, KEYS)
    arguments = parser.parse_args()
    settings, count = settings_from(arguments), arguments.profiled_steps
    domains = domains_of(Config(**settings))
    config = resolve(settings, domains)
    machine = machine_for(config)
    keep_freed_memory()
    workload, on_gpu = workload_of(config, machine), machine.device.type == "cuda"

    def own_time(event: Any) -> float:
        if not on_gpu:
            return event.self_cpu_time_total
        return event.self_device_time_total if event.device_type == torch.autograd.DeviceType.CPU else 0.0

    with cudnn_settings(), batch_pairs(workload.step, domains, 0) as pairs:

        def run(steps: int) -> float:
            """Returns the seconds spent waiting for data."""
            waited = 0.0
            for _ in range(steps):
                started = time.perf_counter()
                with record_function("fdds: data"):
                    workload.source, workload.target = next(pairs)
                waited += time.perf_counter() - started
                workload()
            torch.get_device_module(machine.device).synchronize()
            return waited

        run(WARM_UP_STEPS)
        if arguments.nvtx:
            with torch.autograd.profiler.emit_nvtx():
                run(count)
            return
        with profile() as real:
            started = time.perf_counter()
            waited = run(count)
            elapsed = time.perf_counter() - started
        # Compiled code runs across the networks' borders, so those are timed on the same step uncompiled.
        workload.step.forward = workload.step.objective
        peak = peak_bytes(workload, machine.device)
        with named_networks(workload.step.objective), profile() as eager:
            run(count)

    real.export_chrome_trace(str(arguments.trace))
    by_op: Counter[str] = Counter()
    for event in real.events():
        by_op[event.name] += own_time(event)
    show("Network (not compiled)", by_network(eager.events(), own_time), count)
    show("Op", by_op, count)
    say(f"{machine.describe()}: {elapsed / count * 1e3:.1f} ms a step")
    say(f"Waiting for data: {waited / count * 1e3:.1f} ms a step")
    say(f"Peak memory of a step, not compiled, beyond the weights: {peak / 2**20:.0f} MB")
    say(f"Trace: {arguments.trace}")


if __name__ == "__main__":
    with reporting_errors():
        main()
