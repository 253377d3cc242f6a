"""Scoring predictions against labels, whichever method made them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np

from partnet.data.class_lists import Taxonomy
from partnet.data.samples import Sample
from partnet.evaluation.metrics import HeldOut, compute_accuracy_interval, compute_calibration_error, compute_percentage
from partnet.evaluation.part_metrics import AnnotatedParts, PartMetrics, compute_part_metrics, make_fixed_boxes

type Record = dict[str, Any]  # One prediction, as a line of `predict`'s JSONL.
type LabeledRecords = tuple[list[Sample], list[Record]]

# The confusion matrix grows with the square of the class count.
MAX_MATRIX_CLASSES = 1000
NOT_IN_JSON = {"json": False}


@dataclass(frozen=True)
class ClassScore:
    photos: int
    precision: float | None  # None if the class was never predicted.
    recall: float | None  # None if it has no images.


@dataclass(frozen=True)
class RankScore:
    photos: int  # Images whose label has a taxon at this rank.
    top1: float | None  # How often the predicted class belongs to that taxon.
    assigned: int  # Images whose `taxon` is of this rank.
    precision: float | None  # How often that `taxon` is correct.


@dataclass(frozen=True)
class Threshold:
    """The confidence that reached the target precision on held-out images, and its result on the evaluated ones."""

    target: float
    confidence: float | None  # None if no confidence reached it.
    kept: float
    precision: float | None
    kept_count: int
    correct_count: int


class ErrorCount(NamedTuple):
    """One nonzero cell of the confusion matrix, off its diagonal."""

    label: str
    predicted: str
    photos: int


@dataclass(frozen=True)
class Evaluation:
    """Rates are in percent. A metric is None where the predictions or the data do not allow it."""

    photos: int
    top1: float
    interval: tuple[float, float]
    top5: float | None
    balanced: float
    members: dict[str, float]
    calibrated: bool
    calibration_error: float | None
    threshold: Threshold | None
    unfamiliar: float | None
    trained_on: int  # How many of the images the model trained on.
    parts: PartMetrics | None
    fixed_boxes: PartMetrics | None
    ranks: dict[str, RankScore]  # Empty without a taxonomy.
    warnings: list[str]
    categories: dict[str, ClassScore] = field(repr=False)
    # Rows are labels and columns are predictions, both as in `categories`. None above `MAX_MATRIX_CLASSES`.
    confusion: list[list[int]] | None = field(repr=False)
    errors: list[ErrorCount] = field(repr=False)  # The most frequent first.
    samples: list[Sample] = field(repr=False, metadata=NOT_IN_JSON)
    records: list[Record] = field(repr=False, metadata=NOT_IN_JSON)
    groups: np.ndarray = field(repr=False, metadata=NOT_IN_JSON)
    model_name: str = field(default="", repr=False, metadata=NOT_IN_JSON)
    model_id: str = field(default="", repr=False, metadata=NOT_IN_JSON)
    # The `Model`, if one made the predictions. Its class is defined in a higher layer.
    model: Any = field(default=None, repr=False, compare=False, metadata=NOT_IN_JSON)
    data_name: str = field(default="", repr=False, metadata=NOT_IN_JSON)

    @property
    def correct(self) -> np.ndarray:
        return _compute_correct_mask(self.samples, [record["label"] for record in self.records])

    def as_json(self) -> dict[str, Any]:
        def convert(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: convert(item) for name, item in value.items()}
            return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value

        values = {item.name: convert(getattr(self, item.name)) for item in fields(self) if not item.metadata}
        return values | {"errors": [error._asdict() for error in self.errors]}


def score_predictions(
    samples: list[Sample],
    records: list[Record],
    groups: np.ndarray,
    *,
    training: LabeledRecords = ([], []),
    class_names: Sequence[str] = (),
    held_out: HeldOut | None = None,
    target_precision: float = 95,
    trained_on: int = 0,
    taxonomy: Taxonomy | None = None,
    warnings: Sequence[str] = (),
    model_name: str = "",
    model_id: str = "",
    model: Any = None,
    data_name: str = "",
) -> Evaluation:
    """Score one record per sample.

    Args:
        groups: A group index per sample. Images of one group are not independent.
        training: Predictions for training images, used only to fit the keypoint regression.
        class_names: The model's classes.
    """

    def get_column(name: str) -> list[Any]:
        values = [record.get(name) for record in records]
        return [] if None in values else values

    predicted = get_column("label")
    correct, confidence = _compute_correct_mask(samples, predicted), np.array(get_column("confidence"))
    cells = Counter(zip((sample.label for sample in samples), predicted, strict=True))
    class_scores = _score_classes(cells, class_names if len(class_names) <= MAX_MATRIX_CLASSES else ())
    top5, members, unfamiliar = get_column("top5"), get_column("members"), get_column("unfamiliar")
    in_top5 = [sample.label in names for sample, names in zip(samples, top5, strict=False)]
    has_matrix = len(class_scores) <= MAX_MATRIX_CLASSES
    return Evaluation(
        photos=len(samples),
        top1=compute_percentage(correct),
        interval=compute_accuracy_interval(correct, groups),
        top5=compute_percentage(np.array(in_top5)) if top5 else None,
        balanced=float(np.mean([score.recall for score in class_scores.values() if score.recall is not None])),
        members={
            name: compute_percentage(_compute_correct_mask(samples, [labels.get(name) for labels in members]))
            for name in (members[0] if members else ())
        },
        calibrated=bool(records[0].get("calibrated")),
        calibration_error=compute_calibration_error(confidence, correct) if len(confidence) else None,
        threshold=_score_threshold(held_out, target_precision, confidence, correct) if held_out else None,
        unfamiliar=compute_percentage(np.array(unfamiliar)) if unfamiliar else None,
        trained_on=trained_on,
        parts=_score_parts((samples, records), training, use_fixed_boxes=False),
        fixed_boxes=_score_parts((samples, records), training, use_fixed_boxes=True),
        ranks=_score_ranks(samples, records, taxonomy) if taxonomy else {},
        warnings=list(warnings),
        categories=class_scores,
        confusion=[[cells[row, column] for column in class_scores] for row in class_scores] if has_matrix else None,
        errors=[ErrorCount(*cell, count) for cell, count in cells.most_common() if cell[0] != cell[1]],
        samples=samples,
        records=records,
        groups=groups,
        model_name=model_name,
        model_id=model_id,
        model=model,
        data_name=data_name,
    )


def _compute_correct_mask(samples: list[Sample], predicted: list[str]) -> np.ndarray:
    return np.array([sample.label == name for sample, name in zip(samples, predicted, strict=True)])


def _compute_rate(count: int, total: int) -> float | None:
    return 100 * count / total if total else None


def _score_classes(cells: Counter[tuple[str, str]], class_names: Sequence[str]) -> dict[str, ClassScore]:
    """Score `class_names` and every class in `cells`, which counts (label, prediction) pairs."""
    label_counts, predicted_counts = Counter[str](), Counter[str]()
    for (label, predicted), count in cells.items():
        label_counts[label] += count
        predicted_counts[predicted] += count
    return {
        name: ClassScore(
            label_counts[name],
            _compute_rate(cells[name, name], predicted_counts[name]),
            _compute_rate(cells[name, name], label_counts[name]),
        )
        for name in sorted({*class_names, *label_counts, *predicted_counts})
    }


def _score_threshold(held_out: HeldOut, target: float, confidence: np.ndarray, correct: np.ndarray) -> Threshold:
    threshold = held_out.find_threshold(target)
    # Records round their confidence to six decimals.
    kept_mask = confidence >= (np.inf if threshold is None else round(threshold, 6))
    kept_count, correct_count = int(kept_mask.sum()), int(correct[kept_mask].sum())
    precision = _compute_rate(correct_count, kept_count)
    return Threshold(target, threshold, compute_percentage(kept_mask), precision, kept_count, correct_count)


def _score_ranks(samples: list[Sample], records: list[Record], taxonomy: Taxonomy) -> dict[str, RankScore]:
    scores = {}
    for index, rank in enumerate(taxonomy.ranks):
        pairs = list(zip((taxonomy.get_taxon(sample.label, index) for sample in samples), records, strict=True))
        correct = [taxon == taxonomy.get_taxon(record["label"], index) for taxon, record in pairs if taxon]
        assigned = [taxon == record["taxon"] for taxon, record in pairs if record.get("taxon_rank") == rank]
        scores[rank] = RankScore(
            len(correct),
            _compute_rate(sum(correct), len(correct)),
            len(assigned),
            _compute_rate(sum(assigned), len(assigned)),
        )
    return scores


def _score_parts(test: LabeledRecords, training: LabeledRecords, use_fixed_boxes: bool) -> PartMetrics | None:
    def collect_parts(samples: list[Sample], records: list[Record]) -> AnnotatedParts | None:
        annotations = [sample.annotation for sample in samples if sample.annotation]
        part_counts = {len(record.get("parts") or []) for record in records}
        if not annotations or len(annotations) < len(samples) or len(part_counts) > 1 or 0 in part_counts:
            return None
        if use_fixed_boxes:
            return AnnotatedParts(make_fixed_boxes(np.array([record["size"] for record in records])), annotations)
        return AnnotatedParts(np.array([[part["box"] for part in record["parts"]] for record in records]), annotations)

    test_parts = collect_parts(*test)
    return compute_part_metrics(test_parts, collect_parts(*training)) if test_parts else None
