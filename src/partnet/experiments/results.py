"""A study's table: accuracies and paired differences, from each arm's correct predictions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from partnet.evaluation.metrics import Z_95, compute_accuracy_interval, compute_paired_difference, compute_percentage

# An arm gets no verdict below this fraction of the distance from chance to 100%.
NEAR_CHANCE_FRACTION = 0.25


@dataclass(frozen=True)
class ResultRow:
    """One row of a table. The field names are keys of the study's JSON file."""

    arm: str
    top1: float | None  # The mean over seeds, or None if a stage did not converge.
    interval: tuple[float, float] | None
    by_seed: list[float]
    versus: str | None = None  # The baseline arm.
    difference: tuple[float, float, float] | None = None  # In percentage points: the mean, then its 95% interval.
    verdict: str = ""


def compare_arms(
    correct: Mapping[str, np.ndarray | None],
    comparisons: Iterable[tuple[str, str | None]],
    groups: np.ndarray,
    class_count: int,
) -> list[ResultRow]:
    """Return one row for each (arm, baseline) pair of `comparisons`.

    Args:
        correct: for each arm, a (seeds, images) mask of correct predictions, or None if it did not converge.
        groups: (images,) ids of correlated test images.
    """
    min_accuracy = 1 / class_count + NEAR_CHANCE_FRACTION * (1 - 1 / class_count)
    rows = []
    for arm, baseline in comparisons:
        arm_correct, baseline_correct = correct[arm], correct.get(baseline or "")
        if arm_correct is None:
            rows.append(ResultRow(arm, None, None, [], baseline, verdict="learned nothing"))
            continue
        difference = None if baseline_correct is None else _compute_difference(arm_correct, baseline_correct, groups)
        compared = [arm_correct, baseline_correct] if baseline else [arm_correct]
        if any(mask is None or mask.mean() < min_accuracy for mask in compared):
            verdict = "near chance: no verdict"
        elif difference:
            verdict = "better" if difference[1] > 0 else "worse" if difference[2] < 0 else "within noise"
        else:
            verdict = ""
        interval = compute_accuracy_interval(arm_correct.mean(axis=0), groups)
        by_seed = list(map(compute_percentage, arm_correct))
        rows.append(ResultRow(arm, compute_percentage(arm_correct), interval, by_seed, baseline, difference, verdict))
    return rows


def format_markdown_table(rows: list[ResultRow]) -> str:
    lines = [
        "| Arm | Top-1 | 95% interval | By seed | Against | Difference (95% interval) | Verdict |",
        "|---" * 7 + "|",
    ]
    for row in rows:
        cells = [
            row.arm,
            "" if row.top1 is None else f"{row.top1:.1f}",
            "{:.1f} to {:.1f}".format(*row.interval) if row.interval else "",
            ", ".join(f"{value:.1f}" for value in row.by_seed),
            row.versus or "",
            "{:+.1f} ({:+.1f} to {:+.1f})".format(*row.difference) if row.difference else "",
            row.verdict,
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _compute_difference(arm: np.ndarray, baseline: np.ndarray, groups: np.ndarray) -> tuple[float, float, float]:
    """The interval is paired over the test images, and widened by the variance between seeds."""
    mean, lower_bound, _ = compute_paired_difference(arm.mean(axis=0), baseline.mean(axis=0), groups)
    by_seed = 100 * (arm.mean(axis=1) - baseline.mean(axis=1))
    seed_error = by_seed.std(ddof=1) / len(by_seed) ** 0.5 if len(by_seed) > 1 else 0
    half_width = float(np.hypot(mean - lower_bound, Z_95 * seed_error))
    return mean, mean - half_width, mean + half_width
