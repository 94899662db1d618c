"""The rows of `docs/results.md`: the flags of each run, and the paper's figure for it."""

from typing import NamedTuple

from fdds.data import TASKS
from fdds.data.cityscapes import CLASSES
from tools.cuts import CUTS


class Row(NamedTuple):
    name: str
    flags: str
    """Those of `fdds train`. DATA stands for the data folder."""
    paper: float | None = None
    seeds: int = 1
    source_from: str | None = None
    """The row whose source model this one reuses."""
    short: str | None = ""
    """Flags that cut the schedule to suit two cores, unless --full. None if only --full makes sense."""
    cut: str | None = None
    """The target of `tools/cuts.py` that CUT stands for."""
    paper_by_class: tuple[tuple[str, float], ...] = ()


class Table(NamedTuple):
    title: str
    text: str
    rows: list[Row]
    by_class: bool = False


DIGITS = {"mnist2usps": 98.1, "usps2mnist": 97.6, "svhn2mnist": 96.9}
TARGET_ONLY = {"USPS": 97.8, "MNIST": 99.1}
PAPER_PARAMETERS = {"digits": ("DTN", 3.1, 0.19), "roads": ("DRN-26", 20.6, 0.06)}
TABLE_2 = {
    "adapted": "84.1 35.7 80.9 23.5 20.7 26.7 29 27.5 84.5 33.9 79.6 52.9 15.3 75.8 21.8 31.3 9.7 20.9 26.7",
    "target-only": "97.3 79.8 88.6 32.5 48.2 56.3 63.6 73.3 89 58.9 93 78.2 55.2 92.2 45 67.3 39.6 49.9 73.6",
}
TRANSLATION = "--restyled-weight 0.25"
PAPER_SOURCE = "--source-steps 600"
PAPER_SOURCES = {"mnist2usps": "mnist-target-only", "usps2mnist": "usps-target-only"}
CAMVID = (
    "--source DATA/camvid/day/train --target DATA/camvid/dusk/train "
    "--source-val DATA/camvid/day/val --target-val DATA/camvid/dusk/val"
)
RESNET = f"{CAMVID} --model resnet18.tv_in1k --backbone-lr-scale 0.3"


def task(name: str, flags: str = "") -> str:
    return f"--task {name} --data DATA {flags}".strip()


def ablation(name: str, base: str, flags: str, paper: float | None = None, shared: bool = True) -> Row:
    source_from = base if shared else None
    return Row(f"{base}-{name}", task(base, flags), paper, source_from=source_from, short="--steps 250")


def awkward(base: str) -> list[Row]:
    """`base`'s source model, adapted to its own domain and to each cut of its target."""
    source, target, _ = TASKS[base]
    on_cut = task(base, "--target CUT/train --target-val CUT/test")
    return [
        Row(f"{base}-itself", task(base, f"--target DATA/{source}"), source_from=base),
        *(Row(f"{base}-{cut}", on_cut, source_from=base, cut=f"{target}-{cut}") for cut in CUTS),
    ]


def table_2(row: str) -> tuple[tuple[str, float], ...]:
    return tuple(zip(CLASSES, map(float, TABLE_2[row].split()), strict=True))


TABLES = {
    "demos": Table(
        "Demos",
        "Both sources are generated, and so is the target of `demo-roads`: these are no benchmark scores.",
        [Row("demo", "--task demo"), Row("demo-roads", "--task demo-roads")],
    ),
    "digits": Table(
        "Digits, default recipe",
        "Accuracy on the whole test sets, beside the paper's Table 1. The default recipe adds augmentation "
        "and self-training to the paper's method, so its source-only is far above the paper's, and it does "
        "without translation. The frozen rows' gains are the shifter's, by self-training. In the tuned rows "
        "the model takes up the whole shift, and the shifter ends as the identity. The SVHN copy holds "
        "20,000 of the 73,257 training images, and its source scores are on a hold-out, not the official "
        "test set. The paper's Table 4 has SVHN accuracy fall from 94.1 to 92.6 under adaptation; compare "
        "`svhn2mnist`'s source scores. SHOT has 98.0, 98.4 and 98.9. USPS's test set is harder than its "
        "training set: the paper's model has 97.8 on it when given USPS's labels.",
        [
            *(Row(name, task(name), paper, seeds=3) for name, paper in DIGITS.items()),
            *(
                Row(f"{name}-frozen", task(name, "--mode frozen"), paper, source_from=name)
                for name, paper in DIGITS.items()
            ),
        ],
    ),
    "awkward": Table(
        "Digits, awkward targets",
        "Where self-training could do harm. The target is the source `itself`; is `uneven`, at up to 20:1; "
        "is `lacking` five classes; has `both` faults; or has `fifty` images. Each is scored on its own mix "
        "of classes, from the test set.",
        [row for name in DIGITS for row in awkward(name)],
    ),
    "paper-digits": Table(
        "Digits, paper recipe",
        "The paper's Table 1. Without `--full` these train for under 1,200 steps, where the paper takes 200 "
        "epochs. On SVHN the adapted model ends below source-only. A target-only row trains on "
        "the target's labels, so read its source score.",
        [
            *(
                Row(
                    f"{name}-paper",
                    task(name, "--recipe paper"),
                    paper,
                    source_from=PAPER_SOURCES.get(name),
                    short=f"{PAPER_SOURCE} --restyle-steps 400 --steps 100 --batch-size 16 "
                    "--translation-batch-size 8",
                )
                for name, paper in DIGITS.items()
            ),
            *(
                Row(
                    f"{name.lower()}-target-only",
                    task("mnist2usps", f"--recipe paper --source DATA/{name} --steps 0"),
                    paper,
                    short=PAPER_SOURCE,
                )
                for name, paper in TARGET_ONLY.items()
            ),
        ],
    ),
    "ablations": Table(
        "Ablations",
        "The default recipe for 250 steps. Its classifiers do without translation, so those rows that study "
        'it switch it on. The paper\'s figures are its Table 3, whose "normalization" can mean the '
        "standardising of images or ω; both are here. Attention is studied with the model frozen, where the "
        "shifter does all the work. Neither translation nor attention gains anything in runs this short, and "
        "the MNIST to USPS rows lie within the spread of one row's seeds.",
        [
            ablation("translation", "mnist2usps", TRANSLATION, 98.1),
            ablation("linear", "mnist2usps", f"{TRANSLATION} --no-nonlinear", 91.6),
            ablation("no-omega", "mnist2usps", f"{TRANSLATION} --no-domain-scale", 97.3),
            ablation("unstandardised", "mnist2usps", f"{TRANSLATION} --no-standardise", 97.3, shared=False),
            ablation(
                "linear-no-omega", "mnist2usps", f"{TRANSLATION} --no-nonlinear --no-domain-scale", 12.7
            ),
            ablation("no-translation", "mnist2usps", ""),
            ablation("translation", "svhn2mnist", TRANSLATION),
            ablation("no-translation", "svhn2mnist", ""),
            ablation("attention", "svhn2mnist", "--mode frozen"),
            ablation("no-attention", "svhn2mnist", "--mode frozen --no-attention"),
            ablation(
                "no-self-training", "svhn2mnist", f"{TRANSLATION} --pseudo-weight 0 --information-weight 0"
            ),
        ],
    ),
    "roads": Table(
        "Roads: CamVid, day to dusk",
        "mIoU over 11 classes at 480x360. Dusk is CamVid's sequence 0001TP and day the rest: 305 day and 62 "
        "dusk frames to train on, and 57 and 62 of the official test split to score on. CamVid is by "
        "Brostow, Fauqueur and Cipolla, in the 11-class form of the SegNet authors.",
        [
            Row("camvid", CAMVID),
            Row("camvid-frozen", f"{CAMVID} --mode frozen", source_from="camvid"),
            Row("camvid-resnet", RESNET),
            Row(
                "camvid-resnet-frozen",
                f"{RESNET} --mode frozen --guide-weight 1",
                source_from="camvid-resnet",
            ),
        ],
    ),
    "cityscapes": Table(
        "Roads: GTA5 to Cityscapes",
        "mIoU over 19 classes, beside the paper's Table 2, whose source-only is 21.7. These need `--full`, a "
        "GPU and both data sets. The target-only row trains on Cityscapes' labels. The paper recipe departs "
        "from the paper here:\n\n"
        "- DRN-26 starts from ImageNet ResNet-18, not CyCADA's model, unless `--drn-weights` is given.\n"
        '- Source training takes 30,000 steps, not "120 iterations". "20 epochs" are 59,500 steps.\n'
        "- The restyled source images come from FDDS's generator, in a stage of 14,875 steps.\n"
        "- The loss weights are ours, since the paper gives none. The translation network learns at 1e-3.\n"
        "- The discriminators and the other networks are updated together.\n"
        "- Cityscapes is scored at its own 2048x1024.",
        [
            Row("gta2city", task("gta2city"), short=None),
            Row(
                "gta2city-paper",
                task("gta2city", "--recipe paper"),
                41.1,
                short=None,
                paper_by_class=table_2("adapted"),
            ),
            Row(
                "cityscapes-target-only",
                task("gta2city", "--recipe paper --source DATA/cityscapes --steps 0"),
                67.4,
                short=None,
                paper_by_class=table_2("target-only"),
            ),
        ],
        by_class=True,
    ),
}
ROWS = {row.name: row for table in TABLES.values() for row in table.rows}
