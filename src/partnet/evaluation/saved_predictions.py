"""Scoring the predictions that any method saved as JSON lines."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from partnet.data.class_lists import Taxonomy, read_taxonomy
from partnet.data.groups import index_samples
from partnet.data.images import decode_image
from partnet.data.samples import Box, Sample, normalize_text
from partnet.data.sources import PathArgument, Reading, read_dataset
from partnet.errors import PartnetError
from partnet.evaluation.scoring import Evaluation, Record, score_predictions
from partnet.files import read_text


class _SavedPart(BaseModel):
    box: Box


class _SavedPrediction(BaseModel, allow_inf_nan=False, coerce_numbers_to_str=True):
    path: str
    label: str | None  # None for an image that `predict` skipped or could not read.
    box: Box | None = None
    confidence: float | None = None
    calibrated: bool = False
    unfamiliar: bool | None = None
    top5: list[str] | dict[str, float] | None = None
    members: dict[str, str] | None = None
    size: tuple[int, int] | None = None
    parts: list[_SavedPart] = []
    taxon: str | None = None
    taxon_rank: str | None = None


def evaluate_answers(
    answers: PathArgument,
    data: PathArgument,
    *,
    reading: Reading = Reading(),
    group: str | None = None,
    taxonomy: PathArgument | Taxonomy | None = None,
) -> Evaluation:
    """Score the JSONL file `answers`, whose paths are relative to the working directory or to the data set's."""
    path, data_path = Path(answers).expanduser(), Path(data).expanduser()
    predictions = _read_predictions(path, data_path if data_path.is_dir() else data_path.parent)

    def get_record(sample: Sample) -> Record:
        prediction = predictions.get((sample.path.resolve(), sample.box))
        if prediction is None or prediction.label is None:
            raise PartnetError(f"{path}: there is no prediction for {sample.name}. Every test image needs one.")
        size = prediction.size or (decode_image(sample.source, lambda _: 0.01).size if sample.annotation else None)
        return prediction.model_dump() | {"label": normalize_text(prediction.label), "size": size}

    dataset = read_dataset(data, reading)
    samples = dataset.get_test_samples()
    records = list(map(get_record, samples))
    training_samples = [
        sample
        for sample in dataset.get_training_samples()
        if sample.annotation and (sample.path.resolve(), sample.box) in predictions
    ]
    if taxonomy is not None and not isinstance(taxonomy, Taxonomy):
        labels = sorted({sample.label for sample in samples})
        taxonomy = read_taxonomy(Path(taxonomy).expanduser(), labels, (record["label"] for record in records))
    return score_predictions(
        samples,
        records,
        index_samples(samples, group).groups,
        training=(training_samples, list(map(get_record, training_samples))),
        taxonomy=taxonomy,
        model_name=path.name,
        data_name=data_path.name,
    )


def _read_predictions(path: Path, root: Path) -> dict[tuple[Path, Box | None], _SavedPrediction]:
    predictions: dict[tuple[Path, Box | None], _SavedPrediction] = {}
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        location = f"{path}, line {line_number}"
        try:
            prediction = _SavedPrediction.model_validate_json(line)
        except ValidationError as error:
            first_error = error.errors()[0]
            raise PartnetError(
                ": ".join([location, *map(str, first_error["loc"]), first_error["msg"]]) + "."
            ) from error
        image_path = Path(prediction.path.replace("\\", "/"))
        key = (image_path if image_path.exists() else root / image_path).resolve(), prediction.box
        if predictions.setdefault(key, prediction).label != prediction.label:
            raise PartnetError(f"{location}: {prediction.path} has two different predictions. Keep one.")
    return predictions
