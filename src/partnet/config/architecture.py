"""The `[network]` table of a recipe. Model directories store it, so renaming a key requires a migration."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

type Member = Literal["partnet", "image", "parts", "closer"]
type Precision = Literal["auto", "float32", "bfloat16", "int8"]
type Pixels = Annotated[int, Field(ge=16, le=4096)]

LOCALIZED_VIEWS = ("subject", "auto")

# Half-extents (x, y) of the paper's 28 boxes, in locations of a 28x28 map.
PAPER_EXTENTS = [
    *[(1, 1), (2, 2), (1, 3), (3, 1), (3, 3), (2, 4), (4, 2), (4, 4), (3, 5), (5, 3)],
    *[(5, 5), (4, 7), (7, 4), (6, 6), (4, 8), (8, 4), (7, 7), (5, 10), (10, 5), (8, 8)],
    *[(6, 11), (11, 6), (9, 9), (7, 12), (12, 7), (10, 10), (7, 14), (14, 7)],
]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Architecture(Settings):
    """The network's structure. docs/recipes.md defines each key."""

    backbone: str
    frozen: bool = False
    dilated: bool = False
    depth: NonNegativeInt = 0

    canvas: Pixels = 512
    size: Pixels = 448
    view: Literal["centre", "whole", "subject", "auto"] = "centre"
    glance: Pixels = 112
    tokens: NonNegativeInt = 0
    closer_backbone: str | None = None
    closer_size: Pixels = 280
    closer_tokens: NonNegativeInt = 0

    proposer: Literal["dpp", "selective-search", "filtered-selective-search"] = "dpp"
    cells: Annotated[int, Field(ge=1, le=32)] = 4
    extents: Annotated[list[tuple[NonNegativeInt, NonNegativeInt]], Field(min_length=1)] = PAPER_EXTENTS
    boxes: NonNegativeInt = 0
    pool: Annotated[int, Field(ge=1, le=14)] = 3

    detectors: Annotated[int, Field(ge=1, le=64)] = 3
    degenerate: bool = False
    sharpness: Annotated[float, Field(gt=0)] = 1.0
    hidden: Annotated[int, Field(ge=0, le=65536)] = 4096
    members: Annotated[list[Member], Field(min_length=1)] = ["partnet", "image", "parts"]
    steady: bool = True
    early_answer: bool = False

    @property
    def regions(self) -> int:
        return self.cells**2 * (self.boxes or len(self.extents))

    @property
    def localizes(self) -> bool:
        """Whether a localization pass selects the crop. Training replaces 'auto' by 'subject' or 'whole'."""
        return self.view in LOCALIZED_VIEWS

    @property
    def needs_streams(self) -> bool:
        """Part-level models need PartNet's detectors even if PartNet is not an ensemble member."""
        return "partnet" in self.members or "parts" in self.members

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.boxes > len(self.extents):
            raise ValueError(f"network.boxes={self.boxes} is invalid: network.extents lists only {len(self.extents)}")
        if self.degenerate and "parts" in self.members:
            raise ValueError("network.degenerate=true has no part detectors: remove 'parts' from network.members")
        if self.tokens and not self.localizes:
            raise ValueError(
                f"network.view='{self.view}' has no localization pass to select tokens: set network.tokens=0, "
                "or network.view='subject'"
            )
        if set(self.members) == {"closer"}:
            raise ValueError("network.members=['closer'] is invalid: add 'partnet' or 'image'")
        return self
