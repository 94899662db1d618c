"""The `demo-roads` task: drawn street scenes, in bright flat colours and at a hazy, grainy dusk."""

from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image, ImageDraw, ImageFilter

from fdds.console import track
from fdds.data import cityscapes
from fdds.data.atomic import replacing, writing_to
from fdds.paths import cache_home

VERSION = 1
"""Raise it when the scenes change."""
WIDTH, HEIGHT = 256, 128
SOURCE_FRAMES = 300
TARGET_FRAMES = {"train": 200, "val": 50}

Colour = tuple[int, int, int]
Box = tuple[float, float, float, float]

_IDS = {label.name: label.id for label in cityscapes.LABELS}
_WALLS = [(190, 120, 95), (205, 190, 160), (150, 155, 170), (215, 205, 200)]
_PAINTS = [(210, 40, 40), (40, 80, 200), (235, 235, 235), (230, 190, 40), (35, 35, 45)]


def demo_roads() -> Path:
    """A folder with gta5/ and cityscapes/ in it, written on first use."""
    root = cache_home() / f"demo-roads-{VERSION}"
    with writing_to(root.parent), FileLock(f"{root}.lock"):
        if not root.exists():
            with replacing(root) as partial:
                _write(partial)
    return root


def _write(root: Path) -> None:
    rng = np.random.RandomState(0)
    palette = b"".join({label.id: label.colour.to_bytes(3) for label in cityscapes.LABELS}.values())
    parts = ["source"] * SOURCE_FRAMES + [part for part, count in TARGET_FRAMES.items() for _ in range(count)]
    for number, part in enumerate(track(parts, "Drawing street scenes", len(parts)), 1):
        scene = _Scene(rng)
        if part == "source":
            scene.mask.putpalette(palette)
            files = {f"gta5/images/{number:05}.png": scene.image, f"gta5/labels/{number:05}.png": scene.mask}
        else:
            frame = f"{part}/town/town_{number:06}_000019"
            files = {
                f"cityscapes/leftImg8bit/{frame}_leftImg8bit.png": _at_dusk(scene.image, rng),
                f"cityscapes/gtFine/{frame}_gtFine_labelIds.png": scene.mask,
            }
        for name, image in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            image.save(root / name, compress_level=1)


def _at_dusk(image: Image.Image, rng: np.random.RandomState) -> Image.Image:
    pixels: np.ndarray = np.asarray(image.filter(ImageFilter.GaussianBlur(0.6)), np.float32) / 255
    pixels = 0.6 * pixels + 0.4 * pixels.mean(2, keepdims=True)
    pixels = pixels**1.3 * np.array([0.78, 0.55, 0.42]) * rng.uniform(0.9, 1.1) + np.array([0.08, 0.06, 0.11])
    pixels += rng.normal(0, 0.015, (HEIGHT, WIDTH, 1))
    return Image.fromarray((pixels.clip(0, 1) * 255).round().astype(np.uint8))


class _Scene:
    """A picture and its label ids, drawn together from back to front."""

    def __init__(self, rng: np.random.RandomState) -> None:
        self.rng = rng
        self.image, self.mask = Image.new("RGB", (WIDTH, HEIGHT)), Image.new("L", (WIDTH, HEIGHT))
        self.horizon, self.vanishing = rng.uniform(0.42, 0.56) * HEIGHT, rng.uniform(0.35, 0.65) * WIDTH
        self._draw("rectangle", (0, 0, WIDTH, self.horizon), "sky", (125, 180, 240))
        self._draw("rectangle", (0, self.horizon, WIDTH, HEIGHT), "terrain", (135, 175, 80))
        self._skyline()
        self._strip(-1.55, 1.55, 0, 1, "sidewalk", (185, 178, 168))
        self._strip(-1, 1, 0, 1, "road", (85, 85, 92))
        for near in (0.1, 0.3, 0.55, 0.85):
            self._strip(-0.025, 0.025, near, near + 0.12, None, (235, 235, 225))
        things = (self._car, self._car, self._person, self._tree, self._sign)
        for near in np.sort(rng.uniform(0.15, 0.9, rng.randint(7, 12))):
            things[rng.randint(len(things))](near, rng.choice([-1, 1]))

    def _draw(
        self, shape: str, where: Box | list[tuple[float, float]], name: str | None, colour: Colour
    ) -> None:
        """With no name, this is a detail that keeps the label under it."""
        shade = np.clip(np.array(colour) + self.rng.randint(-12, 13) + self.rng.randint(-5, 6, 3), 0, 255)
        getattr(ImageDraw.Draw(self.image), shape)(where, fill=tuple(shade.tolist()))
        if name:
            getattr(ImageDraw.Draw(self.mask), shape)(where, fill=_IDS[name])

    def _ground(self, across: float, near: float) -> tuple[float, float]:
        """`across` is -1 and 1 at the kerbs; `near` is 0 at the horizon and 1 at the bottom edge."""
        x = self.vanishing + (WIDTH / 2 - self.vanishing) * near + across * (4 + 0.42 * WIDTH * near)
        return x, self.horizon + near * (HEIGHT - self.horizon)

    def _box(self, across: float, near: float, left: float, right: float, low: float, high: float) -> Box:
        x, y = self._ground(across, near)
        return x + left * near, y - high * near, x + right * near, y - low * near

    def _strip(
        self, left: float, right: float, far: float, near: float, name: str | None, colour: Colour
    ) -> None:
        corners = ((left, far), (right, far), (right, near), (left, near))
        self._draw("polygon", [self._ground(*corner) for corner in corners], name, colour)

    def _skyline(self) -> None:
        left = -self.rng.randint(20)
        while left < WIDTH:
            width, top = self.rng.randint(24, 56), int(self.horizon * self.rng.uniform(0.1, 0.7))
            if self.rng.rand() < 0.7:
                wall = _WALLS[self.rng.randint(len(_WALLS))]
                self._draw("rectangle", (left, top, left + width, self.horizon), "building", wall)
                for x in range(left + 4, left + width - 6, 10):
                    for y in range(top + 4, int(self.horizon) - 7, 11):
                        self._draw("rectangle", (x, y, x + 4, y + 5), None, (70, 90, 120))
            left += width + 1

    def _car(self, near: float, side: int) -> None:
        across, paint = side * self.rng.uniform(0.25, 0.65), _PAINTS[self.rng.randint(len(_PAINTS))]
        for left in (-26, 15):
            self._draw("ellipse", self._box(across, near, left, left + 11, -3, 12), "car", (20, 20, 20))
        self._draw("rectangle", self._box(across, near, -22, 22, 22, 42), "car", paint)
        self._draw("rectangle", self._box(across, near, -30, 30, 5, 25), "car", paint)
        self._draw("rectangle", self._box(across, near, -18, 18, 27, 38), None, (90, 130, 160))

    def _person(self, near: float, side: int) -> None:
        across, coat = side * self.rng.uniform(1.05, 1.4), _PAINTS[self.rng.randint(len(_PAINTS))]
        self._draw("rectangle", self._box(across, near, -7, 7, 0, 26), "person", (45, 55, 100))
        self._draw("rectangle", self._box(across, near, -10, 10, 26, 50), "person", coat)
        self._draw("ellipse", self._box(across, near, -7, 7, 50, 64), "person", (220, 170, 135))

    def _tree(self, near: float, side: int) -> None:
        across, near = side * self.rng.uniform(1.7, 3), 0.6 * near
        self._draw("rectangle", self._box(across, near, -6, 6, 0, 60), "vegetation", (95, 65, 40))
        for x, y in self.rng.uniform((-26, 60), (26, 105), (6, 2)):
            crown = self._box(across, near, x - 26, x + 26, y - 24, y + 24)
            self._draw("ellipse", crown, "vegetation", (45, 125, 50))

    def _sign(self, near: float, side: int) -> None:
        self._draw("rectangle", self._box(side * 1.1, near, -3, 3, 0, 75), "pole", (125, 125, 130))
        self._draw("ellipse", self._box(side * 1.1, near, -14, 14, 70, 98), "traffic sign", (245, 210, 30))
