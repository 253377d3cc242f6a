"""The evaluation report: one HTML file that embeds a bounded number of images."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from partnet.data.sources import PathArgument
from partnet.evaluation.metrics import compute_calibration_bins
from partnet.evaluation.scoring import Evaluation
from partnet.evaluation.summary import get_calibration_notes, get_part_metric_rows
from partnet.inference.drawing import crop_sample, draw_part_boxes
from partnet.output_files import write_output_text
from partnet.reports.charts import Chart, create_axis, create_history_charts, create_line_chart
from partnet.reports.explanation import Heatmaps, draw_heatmaps
from partnet.reports.pages import render_template

MAX_CONFUSIONS = 6
MAX_IMAGES_PER_COLUMN = 3
MAX_DETECTOR_IMAGES = 12
MAX_ERRORS = 12
CROP_SIZE = 160
IMAGE_SIZE = 480
HEATMAP_SIZE = 320


@dataclass(frozen=True)
class PartCrop:
    image: Image.Image
    present: bool


type PartRows = list[tuple[PartCrop, ...]]  # One row for each detector, one column for each image.


@dataclass(frozen=True)
class Confusion:
    true_class: str
    predicted_class: str
    count: int
    misclassified: PartRows
    correct: dict[str, PartRows]  # For those of the two classes that have correctly classified images.


@dataclass(frozen=True)
class Misclassification:
    file_name: str
    record: dict[str, Any]
    image: Image.Image
    heatmaps: Heatmaps | None


def write_report(evaluation: Evaluation, path: PathArgument, *, overwrite: bool = False) -> None:
    """Write an HTML report of the result of `Model.evaluate`. It embeds some of the evaluated images.

    `overwrite` allows replacing a file that was edited or that partnet did not write.
    """
    correct, model = evaluation.correct, evaluation.model
    confidences = np.array([record["confidence"] for record in evaluation.records])
    ranking = np.argsort(-confidences, kind="stable")
    image_step = max(1, len(ranking) // MAX_DETECTOR_IMAGES)
    evaluated_classes = [(name, score) for name, score in evaluation.categories.items() if score.photos]
    page = render_template(
        "report.html",
        evaluation=evaluation,
        notes=get_calibration_notes(evaluation),
        part_metric_rows=get_part_metric_rows(evaluation),
        confusions=[_create_confusion(evaluation, ranking, *error) for error in evaluation.errors[:MAX_CONFUSIONS]],
        evaluated_classes=sorted(evaluated_classes, key=lambda item: item[1].recall or 0),
        calibration_chart=Chart(create_axis("Confidence, %", [0, 100]), create_axis("Accuracy, %", [0, 100]), {}),
        calibration_bins=compute_calibration_bins(confidences, correct, 10).tolist(),
        selective_chart=_create_selective_accuracy_chart(correct[ranking]),
        history_charts=create_history_charts(model.history if model else []),
        detector_rows=_crop_parts(evaluation, list(range(0, len(ranking), image_step))[:MAX_DETECTOR_IMAGES]),
        errors=[_create_misclassification(evaluation, index) for index in ranking[~correct[ranking]][:MAX_ERRORS]],
    )
    write_output_text(path, page, overwrite=overwrite)


def _crop_parts(evaluation: Evaluation, indices: list[int]) -> PartRows:
    columns = [
        [
            PartCrop(crop_sample(evaluation.samples[index], part["box"], CROP_SIZE), part.get("present", True))
            for part in evaluation.records[index].get("parts", [])
        ]
        for index in indices
    ]
    return list(zip(*columns, strict=False))


def _create_confusion(
    evaluation: Evaluation, ranking: np.ndarray, true_class: str, predicted_class: str, count: int
) -> Confusion:
    def crop_most_confident(label: str, predicted_label: str) -> PartRows:
        indices = [
            index
            for index in ranking.tolist()
            if evaluation.samples[index].label == label and evaluation.records[index]["label"] == predicted_label
        ]
        return _crop_parts(evaluation, indices[:MAX_IMAGES_PER_COLUMN])

    correct = {name: rows for name in (true_class, predicted_class) if (rows := crop_most_confident(name, name))}
    return Confusion(true_class, predicted_class, count, crop_most_confident(true_class, predicted_class), correct)


def _create_misclassification(evaluation: Evaluation, index: int) -> Misclassification:
    sample, record = evaluation.samples[index], evaluation.records[index]
    parts = record.get("parts", [])
    absent_numbers = [number for number, part in enumerate(parts, 1) if not part.get("present", True)]
    image = draw_part_boxes(sample, [part["box"] for part in parts], IMAGE_SIZE, absent_numbers=absent_numbers)
    heatmaps = None
    if evaluation.model:
        # Records hold no evidence, so these few images are predicted again. Rounding can change a low-margin result.
        prediction = evaluation.model.predict(sample)
        if (prediction.label, prediction.runner_up) == (record["label"], record["runner_up"]):
            heatmaps = draw_heatmaps(prediction, HEATMAP_SIZE)
    return Misclassification(sample.path.name, record, image, heatmaps)


def _create_selective_accuracy_chart(correct: np.ndarray) -> Chart:
    """Plot accuracy against the percentage rejected. `correct` is in descending order of confidence."""
    kept_counts = {rejected: max(1, round(len(correct) * (1 - rejected / 100))) for rejected in range(0, 81, 2)}
    points = [(rejected, 100 * float(correct[:count].mean())) for rejected, count in kept_counts.items()]
    return create_line_chart("Images checked by a person, %", "Accuracy on the rest, %", {"accuracy": points})
