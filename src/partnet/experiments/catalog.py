"""The arms of each of the paper's studies."""

from dataclasses import dataclass, field
from typing import Any

from partnet.errors import PartnetError

type Overrides = dict[str, Any]

PARTNET_ONLY: Overrides = {"network.members": ["partnet"], "partnet.svb": False}
IMAGE_LEVEL = PARTNET_ONLY | {"network.members": ["image"]}
SELECTIVE_SEARCH: Overrides = {"network.proposer": "selective-search"}


@dataclass(frozen=True)
class Arm:
    name: str
    overrides: Overrides = field(default_factory=dict)
    baseline: str | None = None  # The name of the arm that this one is compared with.
    recipe: str | None = None  # Replaces the study's recipe.


@dataclass(frozen=True)
class Study:
    name: str
    question: str
    recipe: str
    arms: list[Arm]
    # Whether to score each member and their combinations, besides the whole ensemble.
    scores_members: bool = False

    @property
    def is_figure(self) -> bool:
        return self.name.isdigit()

    @property
    def title(self) -> str:
        return f"{'Figure' if self.is_figure else 'Table'} {self.name}"


def _create_sweep_arms(symbol: str, key: str, values: list[int]) -> list[Arm]:
    baseline = f"{symbol} = {values[0]}"
    return [
        Arm(f"{symbol} = {value}", PARTNET_ONLY | {key: value}, baseline if value != values[0] else None)
        for value in values
    ]


def _create_resolution_arms() -> list[Arm]:
    arms = []
    for model, overrides in (("Image-level", IMAGE_LEVEL), ("PartNet", PARTNET_ONLY | {"network.boxes": 14})):
        for initialization, pretrained in (("pretrained", True), ("from scratch", False)):
            plain, shared = f"{model}, {initialization}, plain", overrides | {"pretrained": pretrained}
            arms.append(Arm(plain, shared | {"network.dilated": False}))
            arms.append(Arm(f"{model}, {initialization}, dilated", shared | {"network.dilated": True}, plain))
    return arms


RESNET_RECIPE, VGG_RECIPE = "paper-resnet34", "paper-vgg19"
FULL_ARMS = [Arm("PartNet-Full")]
STUDIES = {
    study.name: study
    for study in [
        Study(
            "II",
            "Does the detection stream help?",
            RESNET_RECIPE,
            [
                Arm("Image-level", IMAGE_LEVEL),
                Arm(
                    "Degenerate PartNet", PARTNET_ONLY | SELECTIVE_SEARCH | {"network.degenerate": True}, "Image-level"
                ),
                Arm("PartNet", PARTNET_ONLY | SELECTIVE_SEARCH, "Degenerate PartNet"),
            ],
        ),
        Study("III", "How many detectors?", RESNET_RECIPE, _create_sweep_arms("P", "network.detectors", [1, 3, 5, 10])),
        Study("IV", "How many boxes?", RESNET_RECIPE, _create_sweep_arms("K", "network.boxes", [3, 7, 14, 28])),
        Study(
            "V",
            "Which proposals?",
            RESNET_RECIPE,
            [
                Arm("Selective Search", PARTNET_ONLY | SELECTIVE_SEARCH, "DPP"),
                Arm(
                    "Filtered Selective Search", PARTNET_ONLY | {"network.proposer": "filtered-selective-search"}, "DPP"
                ),
                Arm("DPP", PARTNET_ONLY),
            ],
        ),
        Study("VI", "Does map resolution help?", RESNET_RECIPE, _create_resolution_arms()),
        Study(
            "VII",
            "Does singular value bounding help?",
            RESNET_RECIPE,
            [Arm("Without SVB", PARTNET_ONLY), Arm("With SVB", PARTNET_ONLY | {"partnet.svb": True}, "Without SVB")],
        ),
        Study("VIII", "What does each member add?", VGG_RECIPE, FULL_ARMS, scores_members=True),
        Study(
            "IX",
            "How good is PartNet-Full on CUB-200-2011?",
            VGG_RECIPE,
            [
                Arm("PartNet-Full"),
                Arm("PartNet-Full, Dilated ResNet-34", baseline="PartNet-Full", recipe=RESNET_RECIPE),
            ],
        ),
        Study("X", "How good is PartNet-Full on Flowers 102?", VGG_RECIPE, FULL_ARMS),
        Study("XI", "How good is PartNet-Full on Oxford-IIIT Pet?", VGG_RECIPE, FULL_ARMS),
        Study(
            "6", "Where does part detection fail?", VGG_RECIPE, [Arm("PartNet", PARTNET_ONLY | {"partnet.svb": True})]
        ),
        Study("7", "What does each detector find?", VGG_RECIPE, [Arm("PartNet", PARTNET_ONLY | {"partnet.svb": True})]),
    ]
}


def find_study(name: str) -> Study:
    key = name.upper()
    for prefix in ("TABLE", "FIGURE", "FIG"):
        key = key.removeprefix(prefix).strip(" .-_")
    if key not in STUDIES:
        raise PartnetError(f"'{name}' is not one of the paper's studies. Give a table from II to XI, or figure 6 or 7.")
    return STUDIES[key]
