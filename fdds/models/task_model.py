"""The classifier or segmenter that is adapted, behind one interface."""

from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fdds.config import Config
from fdds.console import say
from fdds.errors import UserError
from fdds.models.backbones import Classifier, Segmenter
from fdds.models.drn import DRN26, from_resnet18
from fdds.models.dtn import DTN
from fdds.models.weights import read_weights, timm_model


class TaskModel(nn.Module):
    """Takes pixels in [0, 1] and returns logits: (N, K), or (N, K, h, w) at the network's own stride."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def settle_layout(self) -> None:
        """Called once the model is on its device. fdds's own networks all run in channels_last."""

    def batch_norms(self) -> Iterator[_BatchNorm]:
        """The BatchNorm layers that keep running statistics."""
        return (
            layer for layer in self.modules() if isinstance(layer, _BatchNorm) and layer.track_running_stats
        )


def build_model(config: Config, pretrained: bool) -> TaskModel:
    """The model that `config` names. Only with `pretrained` are its starting weights read or fetched."""
    classes, segments = len(config.classes), config.kind == "segmentation"
    if config.model == "dtn":
        if segments or len(config.input_size) != 2:
            raise UserError(
                "--model dtn classifies images of one size: it needs class folders and --input-size H W."
            )
        return TaskModel(DTN(config.channels, classes, config.input_size, config.standardise, config.dropout))
    if config.model == "drn26":
        if not segments:
            raise UserError("--model drn26 is a segmenter, but the data is for classification.")
        return TaskModel(_drn(config, pretrained))
    network = (Segmenter if segments else Classifier)(
        config.model, classes, pretrained, config.backbone_weights
    )
    return TaskModel(network)


def _drn(config: Config, pretrained: bool) -> DRN26:
    drn, file = DRN26(len(config.classes)), config.backbone_weights
    if not pretrained:
        return drn
    origin = file or "resnet18.tv_in1k"
    weights = (
        read_weights(file) if file else timm_model(str(origin), True, None, "--backbone-weights").state_dict()
    )
    is_drn = "layer8.0.conv1.weight" in weights
    share = drn.start_from(weights if is_drn else from_resnet18(weights))
    if share < 0.5:
        raise UserError(f"--backbone-weights {file} holds neither a DRN-C-26 nor a ResNet-18.")
    say(f"DRN-26 starts with {share:.0%} of its weights from {origin}.")
    return drn
