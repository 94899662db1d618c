"""Every setting of a run, in one flat table. Each key is a flag and a line of `config.toml`.

Nothing here imports torch, so that `--help` and a mistyped flag answer at once.
"""

import difflib
import json
import math
import tomllib
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

from fdds.errors import UserError

FORMAT_VERSION = 1
LATER_KEYS = ("distort", "dropout", "source_share", "zoom")
"""Keys with presets that a stored run may lack. Their defaults are what it did."""

Task = Literal["demo", "demo-roads", "mnist2usps", "usps2mnist", "svhn2mnist", "mnist2mnistm", "gta2city"]
Kind = Literal["classification", "segmentation"]
Settings = dict[str, Any]


def _key(group: str, default: Any, text: str, low: float = 0, high: float = math.inf) -> Any:
    return field(default=default, metadata={"group": group, "help": text, "low": low, "high": high})


def is_code(model: str) -> bool:
    """Whether loading this model runs code of its own, so that only the user may ask for it, never a file."""
    return model.endswith(".pt2") or ":" in model


DATA, MODEL, METHOD, LOSSES, MACHINE = "data", "model", "training", "loss weights", "machine"
TRANSLATION = frozenset({"reconstruction", "gan", "consistency", "content", "style", "restyled"})


@dataclass(frozen=True)
class Config:
    """`fdds.tasks` lays the presets over these defaults. A key that a stored run lacks takes its default."""

    task: Task | None = _key(DATA, None, "a built-in pair of domains")
    data: Path | None = _key(DATA, None, "folder that holds the task's data sets, as downloaded")
    source: Path | None = _key(DATA, None, "labelled images of the domain that the model knows")
    target: tuple[Path, ...] = _key(DATA, (), "images of the new domain or domains; no labels needed")
    source_val: Path | None = _key(DATA, None, "labelled source images to score on; else a part is held out")
    target_val: tuple[Path, ...] = _key(DATA, (), "labelled target images, used only for the final scores")
    label_map: Path | None = _key(DATA, None, "file that maps label ids or colours to classes")
    eval_classes: tuple[str, ...] = _key(DATA, (), "classes that mIoU averages over; default all")
    skip_broken: bool = _key(DATA, False, "go on without the files that cannot be read")
    score_split: Literal["test", "train"] = _key(DATA, "test", "split of a task's target that is scored")

    model: str = _key(MODEL, "dtn", "dtn, drn26, a timm or torchvision name, module:factory or FILE.pt2")
    weights: Path | None = _key(MODEL, None, "weights of your trained model; source training is skipped")
    backbone_weights: Path | None = _key(MODEL, None, "local file to start source training from")
    from_run: Path | None = _key(MODEL, None, "reuse the source model of this run")
    kind: Kind | None = _key(MODEL, None, "what the model does; worked out from the data")
    classes: tuple[str, ...] = _key(MODEL, (), "classes in the model's order: names, a file or a count")
    channels: Literal[1, 3] = _key(MODEL, 3, "channels of the model's input")
    input_size: tuple[int, ...] = _key(MODEL, (32, 32), "H W, the shorter side, or none for own scale", 1)
    mean: tuple[float, ...] = _key(MODEL, (), "what your model's inputs in [0, 1] have subtracted", -math.inf)
    std: tuple[float, ...] = _key(MODEL, (), "what they are then divided by", 1e-12)
    takes_files: bool = _key(MODEL, True, "mean and std are your model's; false after Datasets alone")
    white: int = _key(MODEL, 65535, "value in a 16-bit file that stands for white", 1, 65535)
    span: float = _key(MODEL, 1.0, "share of [0, 1] that the pixels fill: 1/16 for 12 bits in 16", 1e-3, 1)
    probabilities: bool = _key(MODEL, False, "your model ends in a sigmoid or softmax; found by trial")
    pad_to: tuple[int, ...] = _key(MODEL, (), "H W that your segmenter's sides must be multiples of", 1)
    check_source: bool = _key(MODEL, True, "stop if your model scores near chance on the source")
    tile: tuple[int, ...] = _key(MODEL, (1024, 1024), "H W; larger frames are segmented in tiles", 32)
    shifter_widths: tuple[int, ...] = _key(MODEL, (16, 32, 64, 80), "channels at the shifter's 4 scales", 2)
    attention: bool = _key(MODEL, True, "attention on the shifter's skips (Eq. 1)")
    nonlinear: bool = _key(MODEL, True, "activations in the separator (Table 3)")
    domain_scale: bool = _key(MODEL, True, "learn the separator's ω (Eq. 7)")
    standardise: bool = _key(MODEL, True, "DTN standardises each image (Table 3)")
    dropout: bool = _key(MODEL, True, "DTN trains with dropout")
    perceptual: str = _key(MODEL, "resnet18.tv_in1k", "timm name of the perceptual network, or random")
    perceptual_weights: Path | None = _key(MODEL, None, "local file of the perceptual network's weights")

    recipe: Literal["default", "paper"] = _key(METHOD, "default", "preset of networks, losses and rates")
    mode: Literal["frozen", "tuned"] = _key(METHOD, "tuned", "whether the model learns beside the shifter")
    seed: int = _key(METHOD, 0, "seed of every random choice", 0, 2**32 - 1)
    source_steps: int = _key(METHOD, 1500, "steps of source training")
    restyle_steps: int = _key(METHOD, 0, "steps on restyled source images before the model is frozen")
    steps: int = _key(METHOD, 1000, "steps of adaptation")
    source_batch_size: int = _key(METHOD, 128, "images in a step of source training", 1)
    batch_size: int = _key(METHOD, 64, "source and target pairs in a step of adaptation", 1)
    translation_batch_size: int = _key(METHOD, 8, "how many of those pairs are translated", 1)
    source_share: float = _key(METHOD, 1.0, "share of the pairs whose source image a classifier sees", 0, 1)
    source_crop: tuple[int, ...] = _key(METHOD, (), "H W of the random crops in source training", 16)
    crop: tuple[int, ...] = _key(METHOD, (), "H W of the random crops in adaptation", 16)
    flip: bool = _key(METHOD, False, "mirror training images at random")
    colour: float = _key(METHOD, 0.0, "strength of the colour jitter on source images", 0, 1)
    affine: float = _key(METHOD, 1.0, "strength of a classifier's random affine warps", 0, 2)
    distort: float = _key(METHOD, 0.0, "strength of its random bends, stroke widths and blur", 0, 1)
    zoom: float = _key(METHOD, 1.0, "factor by which half of its source images are enlarged", 0.25, 4)
    invert: bool = _key(METHOD, False, "invert a classifier's training images at random")
    rare_classes: float = _key(METHOD, 0.0, "temperature of rare-class sampling; 0 samples evenly")
    source_optimizer: Literal["adam", "sgd"] = _key(METHOD, "adam", "optimiser of source training")
    source_lr: float = _key(METHOD, 2e-3, "learning rate of source training", 1e-12)
    model_lr: float = _key(METHOD, 1e-3, "learning rate of a tuned model", 1e-12)
    backbone_lr_scale: float = _key(METHOD, 1.0, "factor on both rates for a pretrained backbone")
    shifter_lr: float = _key(METHOD, 1e-3, "learning rate of the shifter")
    translation_lr: float = _key(METHOD, 1e-3, "learning rate of E, S, G and the discriminators")
    schedule: Literal["cosine", "constant"] = _key(METHOD, "cosine", "course of the rates in each stage")
    coupled: bool = _key(METHOD, False, "the translation losses also train the shifter (Eq. 10, 12)")
    restyler: Literal["generator", "histogram"] = _key(METHOD, "generator", "what restyles source images")
    confidence: float = _key(METHOD, 0.9, "probability above which a pseudo-label counts", 0, 1)
    teacher_decay: float = _key(METHOD, 0.95, "decay of the average that gives the pseudo-labels", 0, 1)

    task_weight: float = _key(LOSSES, 1.0, "task loss on shifted source images (Eq. 2)")
    restyled_weight: float = _key(LOSSES, 0.25, "task loss on source images restyled as the target")
    identity_weight: float = _key(LOSSES, 1.0, "the shifter leaves source images alone (Eq. 3)")
    pixel_gan_weight: float = _key(LOSSES, 0.0, "shifted target images pass for source images (Eq. 4)")
    output_gan_weight: float = _key(LOSSES, 0.0, "their predictions pass for source predictions (Eq. 2)")
    reconstruction_weight: float = _key(LOSSES, 5.0, "reconstruction (Eq. 12)")
    gan_weight: float = _key(LOSSES, 0.25, "translated images pass for real ones (Eq. 13)")
    consistency_weight: float = _key(LOSSES, 1.0, "content and style survive translation (Eq. 14)")
    content_weight: float = _key(LOSSES, 5.0, "perceptual content (Eq. 16)")
    style_weight: float = _key(LOSSES, 2e4, "perceptual style (Eq. 16)")
    pseudo_weight: float = _key(LOSSES, 1.0, "self-training on the target")
    information_weight: float = _key(LOSSES, 0.3, "target predictions are confident and spread out")
    statistics_weight: float = _key(LOSSES, 0.0, "target activations match a frozen model's BatchNorm")
    guide_weight: float = _key(LOSSES, 0.0, "target predictions follow your model's BatchNorm-only ones")

    device: str = _key(MACHINE, "auto", "auto, cpu, cuda or cuda:N")
    fused: bool = _key(MACHINE, True, "fdds's kernels, torch.compile and mixed precision")
    precision: Literal["auto", "fp32", "fp16", "bf16"] = _key(MACHINE, "auto", "overrides that of --fused")
    compile: bool | None = _key(MACHINE, None, "overrides whether the step is compiled")
    cuda_graphs: bool = _key(MACHINE, True, "replay the compiled step as CUDA graphs")
    optimizer: Literal["torch", "apex"] = _key(MACHINE, "torch", "whose fused Adam to use")
    loader: Literal["auto", "dali", "torch"] = _key(MACHINE, "auto", "auto is DALI on CUDA, if installed")
    workers: int | None = _key(MACHINE, None, "threads or processes that read images")
    cache: Path | None = _key(MACHINE, None, "folder for decoded pixels, of any size")
    checkpoint_seconds: float = _key(MACHINE, 120.0, "time between checkpoints")

    def __post_init__(self) -> None:
        lengths = {"input_size": (0, 1, 2), "crop": (0, 2), "source_crop": (0, 2), "tile": (2,)}
        for name, allowed in (lengths | {"shifter_widths": (4,), "pad_to": (0, 2)}).items():
            if len(getattr(self, name)) not in allowed:
                counts = " or ".join(map(str, allowed))
                raise UserError(f"{flag(name)} takes {counts} numbers, not {len(getattr(self, name))}.")

    @property
    def brought(self) -> bool:
        """Whether the model came trained, rather than being trained by the run."""
        return self.weights is not None or is_code(self.model)

    @property
    def loss_weights(self) -> dict[str, float]:
        """The losses that are switched on."""
        weights = {name: getattr(self, name) for name in keys_of(LOSSES)}
        return {name.removesuffix("_weight"): weight for name, weight in weights.items() if weight}

    def to_toml(self) -> str:
        # JSON spells strings, numbers, booleans and lists as TOML does, but for the character DEL.
        values = {"format_version": FORMAT_VERSION} | asdict(self)
        return "".join(
            f"{name} = {json.dumps(value, default=str, ensure_ascii=False)}\n".replace("\x7f", "\\u007f")
            for name, value in values.items()
            if value is not None
        )


KEYS = {key.name: key for key in fields(Config) if key.default is not MISSING}


def keys_of(group: str) -> list[str]:
    return [name for name, key in KEYS.items() if key.metadata["group"] == group]


def flag(name: str) -> str:
    return "--from" if name == "from_run" else "--" + name.replace("_", "-")


def shape_of(name: str) -> tuple[type, bool, tuple[Any, ...]]:
    """A key's element type, whether it is a list, and its choices if it has any."""
    hint: Any = KEYS[name].type
    if isinstance(hint, UnionType) or NoneType in get_args(hint):
        hint = get_args(hint)[0]
    if get_origin(hint) is Literal:
        return type(get_args(hint)[0]), False, get_args(hint)
    return (get_args(hint)[0], True, ()) if get_origin(hint) is tuple else (hint, False, ())


def checked(settings: Mapping[str, Any], base: Path | None = None) -> Settings:
    """`settings` with each value checked and in its key's type. Paths become absolute, from `base`."""
    result = {}
    for name, value in settings.items():
        if name not in KEYS:
            near = difflib.get_close_matches(name, KEYS, n=1)
            hint = f"Did you mean '{near[0]}'?" if near else "`fdds train --help` lists them."
            raise UserError(f"There is no setting '{name}'. {hint}")
        if value is None:
            continue
        if shape_of(name)[1]:
            items = value if isinstance(value, list | tuple) else [value]
            result[name] = tuple(_checked_value(name, item, base) for item in items)
        else:
            result[name] = _checked_value(name, value, base)
    return result


def _checked_value(name: str, value: Any, base: Path | None) -> Any:
    kind, _, choices = shape_of(name)
    accepted: dict[type, Any] = {Path: str | Path, float: int | float}
    if not isinstance(value, accepted.get(kind, kind)) or isinstance(value, bool) != (kind is bool):
        words = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}
        raise UserError(f"{flag(name)} takes {words[kind]}, not {value!r}.")
    if choices and value not in choices:
        raise UserError(f"{flag(name)} is one of {', '.join(map(str, choices))}, not {value!r}.")
    if kind is Path:
        return ((base or Path.cwd()) / Path(value).expanduser()).resolve()
    low, high = KEYS[name].metadata["low"], KEYS[name].metadata["high"]
    if kind in (int, float) and not (math.isfinite(value) and low <= value <= high):
        bounds = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise UserError(f"{flag(name)} must be finite and {bounds}, not {value}.")
    return kind(value)


def read_settings(path: Path) -> Settings:
    """The settings in a TOML file. Relative paths in it start at the file's folder."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from error
    if "format_version" in values:  # A run's own file, whose rerun must not take newer presets.
        values = {name: KEYS[name].default for name in LATER_KEYS} | values
    version = values.pop("format_version", FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format version {version}, and this fdds reads up to {FORMAT_VERSION}. Upgrade fdds."
        )
    try:
        return checked({name.replace("-", "_"): value for name, value in values.items()}, path.parent)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
