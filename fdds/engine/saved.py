"""A finished run, opened from its folder. Nothing that the folder names is imported, unpickled or fetched."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fdds.config import Config, is_code
from fdds.engine.folder import RunFolder
from fdds.engine.inference import Predictor
from fdds.engine.networks import build_shifter, build_translator, placed
from fdds.engine.served import Adapted
from fdds.engine.storage import load_tensors
from fdds.errors import UserError
from fdds.models.brought import BroughtModel
from fdds.models.copying import copy_of
from fdds.models.loading import OBJECT, Model, load_network
from fdds.models.shifter import Shifter
from fdds.models.task_model import TaskModel, build_model
from fdds.models.translator import Translator
from fdds.models.weights import read_weights

SIGNATURE_TOLERANCE = 0.02
"""As a share of the largest logit: well above what devices differ by, and below what another model does."""


def load_into[M: nn.Module](module: M, *files: Path) -> M:
    """`module` with the weights in `files`, of which later ones override earlier ones."""
    try:
        module.load_state_dict({name: value for file in files for name, value in load_tensors(file).items()})
    except RuntimeError as error:
        raise UserError(
            f"{files[0]} does not fit the network that the run's settings describe: {error}"
        ) from error
    return module


def holds(network: nn.Module, file: Path) -> bool:
    """Whether `network` has exactly the tensors in `file`."""
    own, saved = network.state_dict(), load_tensors(file)
    return own.keys() == saved.keys() and all(
        torch.equal(own[name].cpu().to(value.dtype), value) for name, value in saved.items()
    )


@torch.no_grad()
def signature(model: TaskModel, image: Tensor) -> Tensor:
    """A few numbers that tell this model from one with the same weights and other code."""
    logits = model(image.float())
    return (logits if logits.dim() == 2 else F.adaptive_avg_pool2d(logits, 8)).cpu()


def must_name(config: Config, folder: Path) -> UserError:
    named = config.model.startswith(OBJECT)
    return UserError(
        f"The run in {folder} was made with the model {config.model.removeprefix(OBJECT)}. Loading "
        "that runs its code, which fdds does only if you name it yourself: pass "
        + ("--model package.module:factory" if named else f"--model {config.model}, if you trust it")
        + " (in Python, model=...)."
    )


class SavedRun:
    """Builds each network on demand, in eval mode on `device`.

    `model` and `weights` are the user's own, for a run made with a factory, a .pt2 file or a module.
    """

    def __init__(
        self, path: Path, device: torch.device, model: Model | None = None, weights: Path | None = None
    ) -> None:
        self.folder, self.device = RunFolder(path), device
        self.config = replace(self.folder.read_config(), cache=None)
        if not self.folder.model_after.exists():
            raise self._unfinished()
        self._model, self._weights = model, weights
        if not is_code(self.config.model) and isinstance(model, str) and model == self.config.model:
            self._model = None
        if self._model is not None and not self.config.brought:
            raise UserError(f"The run in {path} holds its own model, {self.config.model}. Leave out --model.")

    def _unfinished(self) -> UserError:
        path = self.folder.path
        return UserError(f"The run in {path} has not finished. Go on with: fdds train --out {path} --resume")

    def metrics(self) -> dict[str, Any]:
        if not self.folder.metrics.exists():
            raise self._unfinished()
        return self.folder.read_metrics()

    @cached_property
    def samples(self) -> dict[str, Tensor]:
        """A few of the run's images, as pixels: `frames` of the target, and one crop of each domain."""
        return {
            name: value.to(self.device, torch.float32)
            for name, value in load_tensors(self.folder.samples).items()
        }

    @cached_property
    def _brought(self) -> nn.Module:
        """The user's network, once it is known to be the one that the run was made with."""
        config, folder, model = self.config, self.folder, self._model
        if model is None and is_code(config.model):
            raise must_name(config, folder.path)
        # A module, a .pt2 file and a factory that came without weights have their own. Others get ours.
        self_made = config.weights is None and not config.model.startswith(OBJECT)
        has_weights = self_made or isinstance(model, nn.Module) or str(model).endswith(".pt2")
        weights = read_weights(self._weights) if self._weights else None
        if weights is None and not has_weights:
            weights = load_tensors(folder.model_before)
        network = load_network(config.model if model is None else model, weights, self.device)
        if not (holds(network, folder.model_before) or holds(network, folder.model_after)):
            raise UserError(
                f"This is not the model that the run in {folder.path} was made with: its weights differ from "
                f"{folder.model_before.name}, and the shifter was trained for those. Pass that file as "
                "--weights (in Python, pass a function that builds the model) to use them."
            )
        if model is not None and folder.samples.exists():
            self._check_signature(network)
        return network

    def _check_signature(self, network: nn.Module) -> None:
        model = BroughtModel(load_into(copy_of(network), self.folder.model_before), self.config)
        found = signature(model.to(self.device).eval(), self.samples["target"])
        saved = self.samples["signature"].cpu()
        if (
            found.shape != saved.shape
            or (found - saved).abs().max() > SIGNATURE_TOLERANCE * saved.abs().max()
        ):
            raise UserError(
                f"This is not the model that the run in {self.folder.path} was made with: it has the same "
                "weights, but other outputs. Has its code changed?"
            )

    def _network(self, *files: Path) -> nn.Module:
        if self.config.brought:
            return load_into(copy_of(self._brought), *files)
        return placed(load_into(build_model(self.config, pretrained=False).network, *files), self.device)

    def _task_model(self, *files: Path) -> TaskModel:
        network = self._network(*files)
        model = placed(
            BroughtModel(network, self.config) if self.config.brought else TaskModel(network), self.device
        )
        model.settle_layout()
        return model.eval()

    def shifter(self, kernels: bool = True) -> Shifter:
        shifter = build_shifter(self.config, kernels and self.config.fused)
        return placed(load_into(shifter, self.folder.shifter), self.device).eval()

    def translator(self) -> Translator | None:
        """None if the run trained no translation."""
        if not self.folder.translator.exists():
            return None
        return placed(load_into(build_translator(self.config), self.folder.translator), self.device).eval()

    def source_only(self) -> Predictor:
        return Predictor(self.config, self._task_model(self.folder.source_model(self.config)))

    def bn_only(self) -> Predictor | None:
        """The source-only model with the target's BatchNorm statistics; None if it has no BatchNorm."""
        if not self.folder.bn_only.exists():
            return None
        return Predictor(
            self.config, self._task_model(self.folder.source_model(self.config), self.folder.bn_only)
        )

    def adapted(self, kernels: bool = True) -> Predictor:
        return Predictor(self.config, self._task_model(self.folder.model_after), self.shifter(kernels))

    def served(self) -> Adapted:
        """The adapted model in plain PyTorch, for its user to trace, compile or export."""
        module = Adapted(self.config, self._network(self.folder.model_after), self.shifter(kernels=False))
        return module.to(self.device).requires_grad_(False).eval()
