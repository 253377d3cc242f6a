"""The result for one image: its class probabilities, parts and evidence."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from partnet.data.images import Size
from partnet.data.samples import Sample
from partnet.errors import PartnetError
from partnet.inference.decisions import NO_DECISION, Decision
from partnet.inference.drawing import add_legend, draw_part_boxes, encode_jpeg, format_fraction
from partnet.inference.heatmap import MAX_HEATMAP_SIDE, NO_EVIDENCE, Evidence, compute_heatmap

type PixelBox = tuple[int, int, int, int]

# A deciding part gives at least these fractions of the margin over the runner-up, and of the evidence for the label.
MIN_DECIDING_MARGIN_FRACTION = 0.2
MIN_DECIDING_SHARE = 0.05
DRAWN_HEATMAP_SIDE = 400


@dataclass(frozen=True)
class Part:
    """The box that one part detector found, and the contribution of its regions."""

    number: int  # From 1. A number identifies the same detector in every image.
    box: PixelBox  # Left, top, right and bottom, in pixels of the upright original image.
    label: str  # The class that these regions favor.
    vote: float  # Their probability for that class.
    share: float  # The fraction of the evidence for the predicted class that comes from them.
    lead: float  # Their contribution to the predicted class minus that to the runner-up, in the unit of `share`.
    feature: np.ndarray = field(repr=False, compare=False)
    present: bool = True  # False if the detector did not find its part. `box` is then only its best candidate.


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """Construction only stores its arguments. `probabilities` and the heatmaps are computed on first use."""

    label: str
    confidence: float
    calibrated: bool
    unfamiliar: bool | None  # Out of distribution. None if the model is not calibrated.
    runner_up: str
    parts: list[Part]
    other_shares: dict[str, float]  # With the parts' shares, these sum to 1.
    decision: Decision = field(default=NO_DECISION, repr=False)
    class_names: Sequence[str] = field(repr=False, compare=False)  # Shared between predictions, not copied.
    class_probabilities: np.ndarray = field(repr=False, compare=False)  # (C,) in the order of `class_names`.
    member_probabilities: dict[str, np.ndarray] = field(repr=False, compare=False)  # As in `Model.categories`.
    margin: float = field(default=1.0, repr=False)  # The whole model's `lead`. 1 is its upper bound.
    evidence: Evidence = field(default=NO_EVIDENCE, repr=False, compare=False)
    novelty: float | None = field(repr=False)  # The out-of-distribution score: 0 is typical, above 1 is unfamiliar.
    background: PixelBox | None = field(repr=False)  # The background detector's best region.
    size: Size = field(repr=False)
    sample: Sample = field(repr=False, compare=False)

    @property
    def path(self) -> str | None:
        return self.sample.file

    @property
    def needs_review(self) -> bool | None:
        """Whether the image is unfamiliar or below `min_confidence`. None if no threshold applies."""
        return self.decision.needs_review

    @property
    def taxon(self) -> str | None:
        """The finest taxon that reaches `min_confidence`. None without a taxonomy, or if no rank does."""
        return self.decision.taxon

    @property
    def taxon_rank(self) -> str | None:
        return self.decision.taxon_rank

    @property
    def taxon_confidence(self) -> float | None:
        return self.decision.taxon_confidence

    @cached_property
    def probabilities(self) -> dict[str, float]:
        """The probability of each class, in descending order."""
        return self.get_top_classes(len(self.class_names))

    @cached_property
    def heatmap(self) -> np.ndarray:
        """(H, W) float32 signed evidence for `label` over the whole image, scaled down to at most 2048 pixels."""
        return self.compute_heatmap()

    @cached_property
    def margin_heatmap(self) -> np.ndarray:
        """Like `heatmap`, for `label` against `runner_up`: negative values favor the runner-up."""
        return self.compute_heatmap(margin=True)

    @property
    def has_evidence(self) -> bool:
        return len(self.evidence.boxes) > 0

    @property
    def deciding_part(self) -> Part | None:
        """The part with the largest lead, among those that vote for `label` and give enough of the margin."""
        candidates = (
            part
            for part in self.parts
            if part.present
            and part.label == self.label
            and part.share >= MIN_DECIDING_SHARE
            and part.lead > 0
            and part.lead >= MIN_DECIDING_MARGIN_FRACTION * self.margin
        )
        return max(candidates, key=lambda part: part.lead, default=None)

    def get_top_classes(self, count: int) -> dict[str, float]:
        """Return the `count` most probable classes and their probabilities, in descending order."""
        indices = np.argsort(-self.class_probabilities, kind="stable")[:count]
        names = [self.class_names[index] for index in indices.tolist()]
        return dict(zip(names, self.class_probabilities[indices].tolist(), strict=True))

    def compute_heatmap(self, *, margin: bool = False, max_side: int = MAX_HEATMAP_SIDE) -> np.ndarray:
        """Return `heatmap`, or with `margin` `margin_heatmap`, at a resolution of at most `max_side` pixels."""
        if not self.has_evidence:
            raise PartnetError("This prediction has no evidence regions, so it has no heatmap.")
        contributions = self.evidence.margin_contributions if margin else self.evidence.label_contributions
        return compute_heatmap(self.evidence.boxes, contributions, self.size, max_side)

    def draw(self, background: bool = False, *, heatmap: bool = False) -> Image.Image:
        """Draw the image with its part boxes and a legend.

        Args:
            background: Also draw the background detector's box.
            heatmap: Overlay the evidence for `label`.
        """
        heading = f"{self.label}  {format_fraction(self.confidence)}"
        if self.unfamiliar:
            heading = f"Unfamiliar  (nearest class: {self.label})"
        elif not self.calibrated:
            heading += "  (not calibrated)"
        lines = {
            part.number: f"votes {part.label}; {format_fraction(part.share)} of the evidence"
            if part.present
            else "absent"
            for part in self.parts
        }
        background_box = self.background if background else None
        if background_box:
            lines[0] = "background detector"
        image = draw_part_boxes(
            self.sample,
            [part.box for part in self.parts],
            background=background_box,
            absent_numbers=[part.number for part in self.parts if not part.present],
            heatmap=self.compute_heatmap(max_side=DRAWN_HEATMAP_SIDE) if heatmap else None,
        )
        return add_legend(image, heading, lines, "Red: evidence for this class. Blue: against." if heatmap else "")

    def as_json(self) -> dict[str, Any]:
        """Return the record that `predict` writes as one line of JSONL."""
        top_classes = self.get_top_classes(5)
        runner_up_confidence = top_classes.get(self.runner_up) or self.probabilities[self.runner_up]
        record = describe_sample(self.sample) | {
            "label": self.label,
            "confidence": round(self.confidence, 6),
            "calibrated": self.calibrated,
            "unfamiliar": self.unfamiliar,
            "runner_up": self.runner_up,
            "runner_up_confidence": round(runner_up_confidence, 6),
            "top5": {name: round(value, 6) for name, value in top_classes.items()},
            "size": list(self.size),
            "parts": [
                {
                    "number": part.number,
                    "box": list(part.box),
                    "label": part.label,
                    "vote": round(part.vote, 6),
                    "share": round(part.share, 6),
                    "lead": round(part.lead, 6),
                    "present": part.present,
                }
                for part in self.parts
            ],
            "other_shares": {name: round(share, 6) for name, share in self.other_shares.items()},
        }
        return record | self.decision.as_json()

    def _repr_jpeg_(self) -> bytes:
        return encode_jpeg(self.draw())


@dataclass(frozen=True)
class Failure:
    """The result for an image that could not be read, or that has a `sample.skip_reason` such as "blank"."""

    sample: Sample
    error: str

    def as_json(self) -> dict[str, Any]:
        empty_fields: dict[str, Any] = {"label": None, "confidence": None, "unfamiliar": None, "parts": []}
        reason = self.sample.skip_reason
        cause: dict[str, Any] = {"skipped": reason} if reason else {"error": self.error}
        # Nothing has examined an image on which the detector failed.
        return (
            describe_sample(self.sample) | empty_fields | cause | ({"needs_review": True} if reason == "failed" else {})
        )


def describe_sample(sample: Sample) -> dict[str, Any]:
    """Return the fields of a record that come from the input rather than from the model."""
    optional_fields = {"box": list(sample.box or []), "columns": dict(sample.columns)}
    return {"path": sample.file} | {name: value for name, value in optional_fields.items() if value}
