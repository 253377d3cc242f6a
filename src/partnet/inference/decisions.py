"""From class probabilities to decisions: which classes are allowed, what needs review, and the confident taxon."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from partnet.data.class_lists import Taxonomy, read_class_list, read_taxonomy, select_classes
from partnet.errors import PartnetError
from partnet.evaluation.metrics import HeldOut

logger = logging.getLogger(__name__)

AUTO_PRECISION = 95
# The threshold that a taxonomy or `--sort` uses where "auto" is unavailable.
FALLBACK_MIN_CONFIDENCE = 0.9
# Below this total probability for the allowed classes, the image probably shows an excluded class.
MIN_ALLOWED_PROBABILITY = 0.1

type MinConfidence = float | Literal["auto"] | None
type ClassesArgument = str | os.PathLike[str] | Iterable[str] | None
type TaxonomyArgument = str | os.PathLike[str] | Taxonomy | None


@dataclass(frozen=True)
class Decision:
    needs_review: bool | None = None  # None if no confidence threshold applies.
    has_taxonomy: bool = False
    taxon: str | None = None  # The finest confident taxon. None if no rank is confident.
    taxon_rank: str | None = None
    taxon_confidence: float | None = None

    def as_json(self) -> dict[str, Any]:
        record: dict[str, Any] = {"needs_review": self.needs_review}
        if self.has_taxonomy:
            confidence = self.taxon_confidence and round(self.taxon_confidence, 6)
            record |= {"taxon": self.taxon, "taxon_rank": self.taxon_rank, "taxon_confidence": confidence}
        return record


NO_DECISION = Decision()


@dataclass(frozen=True, eq=False)
class DecisionRule:
    """Applies to a model of C classes, of which A are allowed. `build_decision_rule` makes one."""

    class_names: Sequence[str]  # The allowed classes.
    class_indices: np.ndarray  # (A,) their indices among the model's classes, ascending.
    min_confidence: float | None = None
    taxonomy: Taxonomy | None = None

    def restrict(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the (B, A) probabilities of the allowed classes, renormalized, from the model's (B, C)."""
        if len(self.class_indices) == probabilities.shape[1]:
            return probabilities
        allowed = np.maximum(probabilities[:, self.class_indices], np.finfo(np.float32).tiny, dtype=np.float64)
        return np.asarray(allowed / allowed.sum(axis=1, keepdims=True), np.float32)

    def decide(self, probabilities: np.ndarray, unfamiliar: Sequence[bool | None]) -> list[Decision]:
        """Return a decision for each row of the model's (B, C) probabilities."""
        if self.min_confidence is None:
            return [NO_DECISION] * len(probabilities)
        excluded_mask = probabilities[:, self.class_indices].sum(axis=1) < MIN_ALLOWED_PROBABILITY
        return [
            self.decide_one(row, is_reliable=not (is_unfamiliar or is_excluded))
            for row, is_unfamiliar, is_excluded in zip(
                self.restrict(probabilities), unfamiliar, excluded_mask, strict=True
            )
        ]

    def decide_one(self, probabilities: np.ndarray, is_reliable: bool) -> Decision:
        """Decide from the (A,) allowed probabilities. Unreliable ones always need review, and give no taxon."""
        if self.min_confidence is None:
            return NO_DECISION
        needs_review = not is_reliable or float(probabilities.max()) < self.min_confidence
        if self.taxonomy and is_reliable:
            for rank_index, rank in enumerate(self.taxonomy.ranks):
                taxon, confidence = self.find_top_taxon(probabilities, rank_index)
                if taxon and confidence >= self.min_confidence:
                    return Decision(needs_review, True, taxon, rank, confidence)
        return Decision(needs_review, self.taxonomy is not None)

    def find_top_taxon(self, probabilities: np.ndarray, rank_index: int) -> tuple[str, float]:
        """Return the taxon of one rank whose classes have the highest total probability, and that total."""
        taxa, taxon_indices = self._taxa_by_rank[rank_index]
        totals = np.bincount(taxon_indices, weights=probabilities)
        return str(taxa[totals.argmax()]), min(1.0, float(totals.max()))

    @cached_property
    def _taxa_by_rank(self) -> list[tuple[np.ndarray, np.ndarray]]:
        assert self.taxonomy
        return [
            np.unique([self.taxonomy.get_taxon(name, index) for name in self.class_names], return_inverse=True)
            for index in range(len(self.taxonomy.ranks))
        ]


def build_decision_rule(
    class_names: Sequence[str],
    held_out: HeldOut | None = None,
    *,
    min_confidence: MinConfidence = None,
    classes: ClassesArgument = None,
    taxonomy: TaxonomyArgument = None,
    needs_threshold: bool = False,
) -> DecisionRule:
    """Validate a user's arguments for a model with these `class_names` and `held_out` predictions.

    Args:
        min_confidence: From 0 to 1, or "auto" for the lowest confidence with 95% precision on held-out images.
        classes: A file that lists the allowed classes, or their names.
        taxonomy: A taxonomy, or its file.
        needs_threshold: Choose a threshold if `min_confidence` is None. A taxonomy implies this.
    """
    allowed, indices = class_names, np.arange(len(class_names))
    if classes is not None:
        if isinstance(classes, str | os.PathLike):
            allowed = read_class_list(Path(classes).expanduser(), class_names)
        else:
            allowed = select_classes(classes, class_names, "classes")
        indices = np.flatnonzero(np.isin(class_names, allowed))
    if isinstance(taxonomy, str | os.PathLike):
        taxonomy = read_taxonomy(Path(taxonomy).expanduser(), allowed)
    if min_confidence is None and (taxonomy or needs_threshold):
        threshold = held_out.find_threshold(AUTO_PRECISION) if held_out else None
        min_confidence = FALLBACK_MIN_CONFIDENCE if threshold is None else threshold
    return DecisionRule(allowed, indices, _resolve_min_confidence(min_confidence, held_out), taxonomy)


def _resolve_min_confidence(min_confidence: MinConfidence, held_out: HeldOut | None) -> float | None:
    if min_confidence == "auto":
        threshold = held_out.find_threshold(AUTO_PRECISION) if held_out else None
        if threshold is None:
            cause = f"no confidence reached {AUTO_PRECISION}% precision on" if held_out else "it has no"
            raise PartnetError(
                f"--min-confidence auto cannot be used with this model: {cause} held-out images. "
                "Give a number from 0 to 1."
            )
        return threshold
    if isinstance(min_confidence, str) or not (min_confidence is None or 0 <= min_confidence <= 1):
        raise PartnetError(
            f"--min-confidence is {min_confidence!r}. Give a number from 0 to 1, such as 0.8 for 80%, or 'auto'."
        )
    return min_confidence
