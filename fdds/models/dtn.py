"""The paper's 3.1 M parameter digit classifier, which it calls LeNet: CyCADA's DTN."""

import math
from collections.abc import Sequence

from torch import Tensor, nn


class DTN(nn.Module):
    def __init__(
        self, channels: int, classes: int, size: Sequence[int], standardise: bool = True, dropout: bool = True
    ) -> None:
        super().__init__()
        self.standardise = standardise
        layers: list[nn.Module] = []
        for inputs, outputs, rate in ((channels, 64, 0.1), (64, 128, 0.3), (128, 256, 0.5)):
            conv = nn.Conv2d(inputs, outputs, 5, stride=2, padding=2, bias=False)
            layers += [conv, nn.BatchNorm2d(outputs), nn.Dropout2d(rate * dropout), nn.ReLU()]
        self.features = nn.Sequential(*layers)
        self.classifier = nn.Sequential(
            nn.Linear(256 * math.prod(math.ceil(side / 8) for side in size), 512, bias=False),
            nn.BatchNorm1d(512),
            nn.ReLU(),
            nn.Dropout(0.5 * dropout),
            nn.Linear(512, classes),
        )

    def forward(self, images: Tensor) -> Tensor:
        if self.standardise:
            centred = images - images.mean((1, 2, 3), keepdim=True)
            images = centred * (centred.square().mean((1, 2, 3), keepdim=True) + 1e-4).rsqrt()
        # Flattened in the order in which channels_last stores it, which makes this a view.
        return self.classifier(self.features(images).permute(0, 2, 3, 1).flatten(1))
