import copy
import dataclasses

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.workload import config_of, workload_of
from fdds.config import LOSSES, TRANSLATION, keys_of, read_settings
from fdds.engine.machine import Machine
from tests.tiny import CPU

SMALL = {
    "perceptual": "resnet18",
    "shifter_widths": (4, 8, 8, 8),
    "batch_size": 2,
    "translation_batch_size": 2,
}
SIZES = {"digits": {"input_size": (16, 16)}, "roads": {"crop": (32, 32), "model": "resnet10t"}}
ALL_OFF = dict.fromkeys(keys_of(LOSSES), 0.0)


def small(workload="digits", recipe="default", machine=CPU, stage="adapt", **settings):
    torch.manual_seed(0)
    return workload_of(config_of(workload, recipe, **SMALL | SIZES[workload] | settings), machine, stage)


def losses_of(workload):
    step = workload.step
    return step.objective(step.prepare(*workload.source, workload.target.images))[1]


def reached_by(loss, workload):
    """The networks that get a gradient from `loss`."""
    names, parameters = zip(
        *[(name, p) for name, p in workload.step.objective.networks.named_parameters() if p.requires_grad],
        strict=True,
    )
    gradients = torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True)
    return {name.split(".")[0] for name, g in zip(names, gradients, strict=True) if g is not None and g.any()}


def test_generator_and_discriminators_give_each_other_no_gradient():
    workload = small(recipe="paper")
    found = losses_of(workload)
    assert reached_by(found.pop("discriminators"), workload) == {
        "source_critic",
        "target_critic",
        "output_critic",
    }
    assert reached_by(found["gan"], workload) == {"translator", "shifter"}
    assert reached_by(sum(found.values()), workload) == {"translator", "shifter"}


@pytest.mark.parametrize("workload", ["digits", "roads"])
@pytest.mark.parametrize(("recipe", "stage"), [("default", "adapt"), ("paper", "restyle")])
def test_restyled_images_reach_the_models_weights(workload, recipe, stage):
    def trained(brightness):
        work = small(workload, recipe, stage=stage, **ALL_OFF | {"restyled_weight": 1.0})
        networks = work.step.objective.networks
        networks.translator.generator[-2].bias.data[0] += brightness
        work()
        return torch.cat([parameter.flatten() for parameter in networks.model.parameters()])

    assert torch.equal(trained(0), trained(0))
    assert not torch.equal(trained(0), trained(0.3))


@pytest.mark.parametrize("name", keys_of(LOSSES))
def test_each_loss_trains_alone(name):
    workload = small(mode="frozen", confidence=0.0, **ALL_OFF | {name: 1.0})
    torch.nn.init.normal_(workload.step.objective.networks.shifter.head.weight, std=0.1)
    found = losses_of(workload)
    assert set(found) - {"discriminators"} == {name.removesuffix("_weight")}
    assert reached_by(found[name.removesuffix("_weight")], workload) in ({"shifter"}, {"translator"})


@pytest.mark.parametrize("stride", [1, 4])
def test_the_guides_logits_lie_on_the_models_grid_and_show_no_border(stride):
    objective = small("roads", mode="frozen", **ALL_OFF | {"guide_weight": 1.0}).step.objective
    objective.guide, objective.guide_margin = torch.nn.AvgPool2d(3, stride, 1), 32
    images = torch.rand(1, 1, 32, 48)
    plain = objective.guide(images)
    assert torch.allclose(objective._guidance(images, plain)[..., 1:-1, 1:-1], plain[..., 1:-1, 1:-1])
    assert objective._guidance(torch.ones_like(images), plain).min() == 1


def test_a_loss_with_weight_zero_costs_nothing():
    def flops(work):
        with FlopCounterMode(display=False) as counter:
            work()
        return counter.get_total_flops()

    workload = small(**ALL_OFF | {"task_weight": 1.0})
    networks = workload.step.objective.networks
    bare = flops(lambda: networks.model(networks.shifter(workload.source.images)))
    assert flops(lambda: losses_of(workload)) == bare


def test_histogram_restyling_trains_the_model_and_needs_no_translation_network():
    workload = small("roads", restyler="histogram", **ALL_OFF | {"restyled_weight": 1.0})
    assert not workload.step.stage.translates
    before = losses_of(workload)["restyled"]
    assert reached_by(before, workload) == {"model", "shifter"}
    workload.target.images.pow_(4)
    assert losses_of(workload)["restyled"] != before


def test_each_network_runs_as_seldom_as_the_maths_allows():
    workload, calls = small(recipe="paper"), []
    objective = workload.step.objective
    watched = dict(objective.networks.named_children()) | dict(objective.networks.translator.named_children())
    for name, network in (watched | {"perceptual": objective.perceptual}).items():
        network.register_forward_hook(lambda *_, name=name: calls.append(name))
    workload()
    # The second runs are on translated images, which exist only after the first.
    assert {name for name in calls if calls.count(name) > 1} == {
        "shifter",
        "encoder",
        "separator",
        "perceptual",
    }
    assert max(map(calls.count, calls)) == 2


class HostReads(TorchDispatchMode):
    """Notes the ops that would make the host wait for a GPU, or copy a Python value to it."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(
            word in str(op)
            for word in ("_local_scalar_dense", "nonzero", "masked_select", "unique", "lift_fresh")
        ):
            self.seen.append(op)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("workload", "settings"),
    [
        ("digits", {"mode": "frozen", "statistics_weight": 1.0}),
        ("roads", {"recipe": "paper", "mode": "tuned", "pseudo_weight": 1.0}),
    ],
    ids=["digits", "roads"],
)
def test_step_is_one_graph_that_neither_recompiles_nor_reads_the_device(workload, settings):
    torch.compiler.reset()
    work = small(workload, machine=Machine(CPU.device, torch.bfloat16, kernels=True), **settings)
    counter = CompileCounterWithBackend("aot_eager")
    work.step.forward = torch.compile(work.step.objective, backend=counter, fullgraph=True, dynamic=False)
    for _ in range(20):
        found = work()
    assert counter.frame_count == 1
    assert all(loss.isfinite() for loss in found.values())

    # Dispatch modes make torch.compile stand aside, so the same step is watched in eager mode.
    work.step.forward = work.step.objective
    with HostReads() as reads:
        for _ in range(20):
            work()
    assert reads.seen == []


@pytest.mark.parametrize("kernels", [False, True])
def test_fp16_step_stays_finite_where_a_naive_gram_matrix_overflows(kernels):
    work = small(machine=Machine(CPU.device, torch.float16, kernels), style_weight=1e-6, content_weight=0.0)
    objective = work.step.objective
    objective.perceptual.network.bn1.bias.data += 100
    features = objective.perceptual(work.target.images).style[0].flatten(2).half()
    assert (features @ features.mT).isinf().any()
    before = copy.deepcopy(objective.networks.translator.omega)
    for _ in range(12):
        assert all(loss.isfinite() for loss in work().values())
    assert all(parameter.isfinite().all() for parameter in objective.networks.parameters())
    assert not torch.equal(before, objective.networks.translator.omega)


@pytest.mark.parametrize(("stage", "settings"), [("adapt", {}), ("source", {"source_optimizer": "sgd"})])
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_overflowed_step_is_skipped(stage, settings, where):
    half = dataclasses.replace(CPU, dtype=torch.float16)
    work = small(machine=half, stage=stage, source_batch_size=2, standardise=False, **settings)
    step, scale = work.step, 2.0**60 if where == "backward" else 1.0
    step.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    if where == "forward":
        work.source.images.mul_(1e6)
    parameters = list(step.objective.networks.parameters())
    before = copy.deepcopy(parameters)
    work()
    assert all(map(torch.equal, before, parameters))
    assert step.scaler.get_scale() == scale / 2
    assert all(tensor.isfinite().all() for tensor in step.objective.state_dict().values())
    assert not any(moment.any() for kept in step.optimizer.state.values() for moment in kept.values())


def test_a_classifier_adapts_on_its_share_of_the_source_images_and_learns_the_source_on_all():
    def counts(stage):
        workload = small(stage=stage, batch_size=8, source_batch_size=8, source_share=0.5)
        inputs = workload.step.prepare(*workload.source, workload.target and workload.target.images)
        return [len(part) for part in (inputs.source, inputs.labels, inputs.augmented) if part is not None]

    assert (counts("adapt"), counts("source")) == ([4, 4, 8], [8, 8])


def test_a_classifier_translates_only_when_asked():
    assert not small().step.stage.translates
    assert small(restyled_weight=0.25).step.stage.weights.keys() >= TRANSLATION


def test_the_paper_recipe_takes_nothing_from_the_default_for_small_images():
    config = config_of("digits", "paper")
    assert (config.distort, config.affine, config.dropout, config.source_share) == (0, 0, True, 1)
    assert config.loss_weights.keys().isdisjoint({"pseudo", "information"})


@pytest.mark.parametrize("setting", [{"restyle_steps": 5}, {"nonlinear": False}, {"domain_scale": False}])
def test_a_setting_of_the_translation_network_switches_it_on(setting):
    assert config_of("digits", "default", **setting).loss_weights.keys() >= TRANSLATION


@pytest.mark.parametrize("workload", ["digits", "roads"])
def test_the_histogram_restyler_alone_restyles_without_a_generator(workload):
    assert config_of(workload, "default", restyler="histogram").loss_weights.keys() & TRANSLATION == {
        "restyled"
    }


def test_images_from_a_generator_that_cannot_learn_are_warned_of(capsys):
    config_of("digits", "default", **ALL_OFF | {"restyled_weight": 1.0})
    assert "generator that learns nothing" in " ".join("".join(capsys.readouterr()).split())


def test_a_stored_config_that_lacks_newer_keys_reruns_without_their_presets(tmp_path):
    (tmp_path / "config.toml").write_text("format_version = 1\n")
    config = config_of("digits", "default", **read_settings(tmp_path / "config.toml"))
    assert (config.distort, config.dropout, config.source_share) == (0, True, 1)
