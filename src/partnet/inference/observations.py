"""One prediction for several images of the same observation."""

import base64
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from partnet.data.columns import find_column
from partnet.data.samples import Sample, normalize_text
from partnet.data.sources import get_column_values
from partnet.errors import PartnetError
from partnet.evaluation.scoring import Record
from partnet.inference.decisions import DecisionRule
from partnet.inference.spool import RecordSpool

PROBABILITIES_FIELD = "probabilities"


def check_observation_names(samples: list[Sample], column: str) -> None:
    names = get_column_values(samples, column)
    if "" in names:
        raise PartnetError(f"{samples[names.index('')].name}: its '{column}' is blank. Fill it in, or remove the row.")


def encode_probabilities(probabilities: np.ndarray) -> str:
    """Encode a probability vector for a record's `PROBABILITIES_FIELD`."""
    return base64.b64encode(probabilities.astype("<f4").tobytes()).decode()


def pool_observations(records: RecordSpool, column: str, rule: DecisionRule) -> Iterator[Record]:
    """Yield one record for each value of the manifest's `column`, in order of first appearance."""
    indices_by_name = defaultdict(list)
    for index, record in enumerate(records):
        cells = record["columns"]
        indices_by_name[normalize_text(cells[find_column(cells, column)[0]])].append(index)
    for name, indices in indices_by_name.items():
        yield {"columns": {column: name}} | pool_records([records[index] for index in indices], rule)


def pool_records(records: list[Record], rule: DecisionRule) -> Record:
    """Average the probability vectors of one observation.

    Images of one animal are not independent, so their probabilities are averaged rather than multiplied. Unfamiliar
    images, such as empty frames, vote only if there are no others.
    """
    predicted = [record for record in records if record["label"] is not None]
    voters = [record for record in predicted if not record["unfamiliar"]] or predicted
    pooled: Record = {"photos": len(predicted), "voted": len(voters), "label": None, "confidence": None}
    if voters:
        vectors = (np.frombuffer(base64.b64decode(record[PROBABILITIES_FIELD]), "<f4") for record in voters)
        mean = sum(vectors, np.zeros(len(rule.class_names))) / len(voters)
        top5 = {rule.class_names[index]: round(float(mean[index]), 6) for index in np.argsort(-mean, kind="stable")[:5]}
        label, runner_up, *_ = top5
        # A confident image needs review only if it is unfamiliar, or probably of an excluded class.
        is_reliable = not voters[0]["unfamiliar"] and not all(
            record.get("needs_review") and record["confidence"] >= (rule.min_confidence or 0) for record in voters
        )
        pooled |= {
            "label": label,
            "confidence": top5[label],
            "calibrated": False,
            "unfamiliar": voters[0]["unfamiliar"],
            "runner_up": runner_up,
            "runner_up_confidence": top5[runner_up],
            "top5": top5,
        } | rule.decide_one(mean, is_reliable).as_json()
    elif reasons := dict.fromkeys(record["skipped"] for record in records if "skipped" in record):
        pooled["skipped"] = ", ".join(reasons)
    if errors := [record["error"] for record in records if "error" in record]:
        pooled["error"] = " ".join(errors)
    return pooled
