import dataclasses

import pytest
import torch

from benchmarks.workload import config_of, workload_of
from fdds.engine.machine import Machine

pytestmark = pytest.mark.gpu
ROADS = {"crop": (56, 56), "source_crop": (56, 56)}
CASES = {
    "digits": ("digits", "default", "adapt", {}),
    "paper": ("digits", "paper", "adapt", {"batch_size": 8, "schedule": "cosine"}),
    "sgd": ("roads", "paper", "source", ROADS | {"schedule": "cosine"}),
    "roads": ("roads", "default", "adapt", ROADS),
    "guided": (
        "roads",
        "default",
        "adapt",
        ROADS | {"model": "resnet18", "mode": "frozen", "guide_weight": 1.0},
    ),
    "convnext": ("roads", "default", "source", ROADS | {"model": "convnext_atto"}),
    "swin": ("digits", "default", "source", {"model": "torchvision/swin_t", "source_batch_size": 4}),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("case", CASES)
def test_replayed_steps_follow_new_batches_seeds_and_rates(case, dtype):
    workload, recipe, stage, settings = CASES[case]
    config = config_of(workload, recipe, steps=8, source_steps=8, **settings)

    def history(machine):
        torch.manual_seed(0)
        work, found = workload_of(config, machine, stage), []
        work.step.scaler = torch.amp.GradScaler(init_scale=16, enabled=dtype == torch.float16)
        for _ in range(8):
            work.source = work.source._replace(images=work.source.images.roll(1, 0) * 0.9)
            before = torch.cat([p.detach().flatten() for p in work.step.objective.parameters()])
            losses = torch.stack(list(work().values()))
            after = torch.cat([p.detach().flatten() for p in work.step.objective.parameters()])
            found.append((losses, (after - before).abs().mean()))
        assert (work.step.replay is not None) == machine.cuda_graphs
        return [torch.stack(series) for series in zip(*found, strict=True)]

    plain = Machine(torch.device("cuda", 0), dtype, kernels=True)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        (losses, moves), wanted = history(dataclasses.replace(plain, cuda_graphs=True)), history(plain)
    assert moves[2:7].all() and moves[7] == 0  # The cosine ends at zero.
    torch.testing.assert_close([losses, moves], wanted, rtol=0.03, atol=1e-9)
