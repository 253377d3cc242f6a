"""What each image is delivered as: a class, or the reason why it has none."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from partnet.data.columns import REVIEW_STATUS_COLUMN, find_column
from partnet.data.labels import parse_label
from partnet.errors import PartnetError
from partnet.evaluation.scoring import Record
from partnet.inference.prediction import Failure, Prediction

UNFAMILIAR, UNREADABLE = "unfamiliar", "unreadable"

type Result = Prediction | Failure | Record


class Outcome(NamedTuple):
    name: str  # A class or, unless `is_class`, a reason such as "unfamiliar", "unreadable", "blank" or "person".
    is_class: bool
    needs_review: bool
    coarser_taxon: str | None = None  # The confident taxon of an image whose class is doubtful.


def to_record(result: Result) -> Record:
    return result if isinstance(result, dict) else result.as_json()


def get_reviewed_label(record: Record) -> str | None:
    """Return the label that a person chose in `partnet review`, if the record comes from such a manifest."""
    cells = record.get("columns", {})
    if not find_column(cells, REVIEW_STATUS_COLUMN):
        return None
    for column in find_column(cells, "label"):
        with suppress(ValueError):
            return parse_label(cells[column])
    return None


def get_outcome(record: Record) -> Outcome:
    if label := get_reviewed_label(record):
        return Outcome(label, True, False)
    if record["label"] is None:
        return Outcome(record.get("skipped", UNREADABLE), False, "error" in record or bool(record.get("needs_review")))
    if record["unfamiliar"]:
        return Outcome(UNFAMILIAR, False, True)
    needs_review = bool(record.get("needs_review"))
    return Outcome(record["label"], True, needs_review, record.get("taxon") if needs_review else None)


def get_image_path(record: Record) -> str:
    if record["path"] is None:
        raise PartnetError("This output needs the images' paths, but an image was given in memory. Give its file.")
    return str(record["path"])


def group_outcomes(results: Iterable[Result]) -> dict[str, list[Outcome]]:
    """Return the outcomes of each image path: one for each of its boxes."""
    outcomes: dict[str, list[Outcome]] = {}
    for record in map(to_record, results):
        outcomes.setdefault(get_image_path(record), []).append(get_outcome(record))
    return outcomes
