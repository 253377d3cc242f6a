"""An evaluation as plain text."""

from partnet.evaluation.scoring import Evaluation, Threshold

MAX_LISTED_ERRORS = 5
MAX_PRINTED_MATRIX_CLASSES = 12
MIN_THRESHOLD_IMAGES = 20  # With fewer, a single error changes the precision by more than 5 points.
MEMBER_TITLES = {"partnet": "partnet (regions and parts)", "image": "image (image-level model)"}
PART_METRIC_FORMATS = {
    "on_object": ("Centers on the object, %", ".1f"),
    "overlap": ("Mean pairwise IoU", ".2f"),
    "keypoint_error": ("Keypoint error", ".1f"),
    "nmi": ("NMI with keypoints", ".1f"),
    "ari": ("ARI with keypoints", ".1f"),
}


def summarize_evaluation(evaluation: Evaluation) -> str:
    class_rows = [
        [name, str(score.photos), format_percent(score.precision), format_percent(score.recall)]
        for name, score in evaluation.categories.items()
        if score.photos or score.precision is not None
    ]
    member_rows = [[MEMBER_TITLES.get(name, name), format_percent(top1)] for name, top1 in evaluation.members.items()]
    tables = [
        [["Class", "Images", "Precision", "Recall"], *class_rows],
        _get_confusion_rows(evaluation),
        [["Ensemble member", "Top-1"], *member_rows],
        [["Parts", "Model", "Fixed boxes"], *get_part_metric_rows(evaluation)],
        [["Rank", "Images", "Top-1", "Assigned as taxon", "Precision"], *get_rank_rows(evaluation)],
    ]
    # The headline comes last, where it stays visible in a terminal.
    headline = "\n".join([_format_headline(evaluation), *get_calibration_notes(evaluation), *evaluation.warnings])
    return "\n\n".join([*(format_table(rows) for rows in tables if len(rows) > 1), headline])


def format_percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}%"


def format_table(rows: list[list[str]]) -> str:
    """Align the first column to the left and the others to the right."""
    first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(first_width), *map(str.rjust, row[1:], widths, strict=True)]) for row in rows
    )


def get_part_metric_rows(evaluation: Evaluation) -> list[list[str]]:
    return [
        [title, f"{getattr(evaluation.parts, name):{spec}}", f"{getattr(evaluation.fixed_boxes, name):{spec}}"]
        for name, (title, spec) in PART_METRIC_FORMATS.items()
        if getattr(evaluation.parts, name, None) is not None
    ]


def get_rank_rows(evaluation: Evaluation) -> list[list[str]]:
    return [
        [rank, str(score.photos), format_percent(score.top1), str(score.assigned), format_percent(score.precision)]
        for rank, score in evaluation.ranks.items()
    ]


def get_calibration_notes(evaluation: Evaluation) -> list[str]:
    notes = []
    if evaluation.calibration_error is not None:
        prefix = "" if evaluation.calibrated else "Confidence is not calibrated. "
        notes.append(f"{prefix}Expected calibration error: {evaluation.calibration_error:.1f}%.")
    if evaluation.threshold:
        notes.append(_describe_threshold(evaluation.threshold, evaluation.photos))
    if evaluation.unfamiliar is not None:
        notes.append(f"Marked unfamiliar: {evaluation.unfamiliar:.1f}%.")
    return notes


def _describe_threshold(threshold: Threshold, image_count: int) -> str:
    target = f"The target of {threshold.target:g}% precision"
    if threshold.confidence is None:
        return f"{target} is missed: no confidence threshold reached it on held-out images."
    result = (
        f"a confidence of at least {threshold.confidence:.3f} keeps {threshold.kept_count:,} of {image_count:,} "
        f"images, and {threshold.correct_count:,} of those are correct"
    )
    if threshold.precision is None:
        return f"{target} is missed: {result}."
    result += f" ({format_percent(threshold.precision)})"
    if threshold.precision < threshold.target:
        return f"{target} is missed: {result}."
    if threshold.kept_count < MIN_THRESHOLD_IMAGES:
        verdict = "is missed" if threshold.kept < 50 else "is not confirmed"
        return f"{target} {verdict}, because too few images are kept: {result}."
    return f"{target} is met: {result}."


def _format_headline(evaluation: Evaluation) -> str:
    low, high = evaluation.interval
    return (
        f"Top-1: {evaluation.top1:.2f}% of {evaluation.photos:,} images (95% interval {low:.1f} to {high:.1f}). "
        f"Top-5: {format_percent(evaluation.top5)}. Balanced: {format_percent(evaluation.balanced)}."
    )


def _get_confusion_rows(evaluation: Evaluation) -> list[list[str]]:
    names = list(evaluation.categories)
    if evaluation.confusion is None or len(names) > MAX_PRINTED_MATRIX_CLASSES:
        errors = evaluation.errors[:MAX_LISTED_ERRORS]
        rows = [[f"{label} predicted as {predicted}", str(count)] for label, predicted, count in errors]
        return [["Most frequent errors (--json lists all)", "Images"], *rows]
    rows = [[f"{index + 1} {names[index]}", *map(str, counts)] for index, counts in enumerate(evaluation.confusion)]
    return [["Label, by prediction", *(str(index + 1) for index in range(len(names)))], *rows]
