"""`history.csv`: one row for each epoch of each gradient-trained stage."""

import csv
import io
from collections.abc import Iterable

from pydantic import BaseModel

HISTORY_FILE = "history.csv"


class EpochRecord(BaseModel, frozen=True):
    """The metrics of one epoch. Accuracies are top-1 percentages. docs/gradient-training.md defines each column."""

    stage: str
    epoch: int
    learning_rate: float
    loss: float
    train_accuracy: float
    validation_loss: float | None = None
    validation_accuracy: float | None = None
    gradient_norm: float
    detector_entropy: float | None = None


def serialize_history(records: Iterable[EpochRecord]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(EpochRecord.model_fields)
    for record in records:
        writer.writerow(f"{value:.6g}" if isinstance(value, float) else value for _, value in record)
    return text.getvalue().encode()


def parse_history(content: bytes) -> list[EpochRecord]:
    rows = csv.DictReader(io.StringIO(content.decode()))
    return [EpochRecord.model_validate({column: cell or None for column, cell in row.items()}) for row in rows]
