"""Simulate `partnet review` from no labels, with its selection and in random order, using the true labels.

Both orders get the same proposals. After each query, the classifier behind the proposals is fitted to the inspected
training images alone and scored on the test images. So is one fitted to those labels and the proposals for the rest, as
if they were all accepted. Every image shown counts as inspected, in groups too.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import print_result
from partnet.config.loading import load_recipe
from partnet.data.samples import Sample
from partnet.data.sources import Reading, read_dataset
from partnet.serve.review.active_learning import BATCH_SIZE, UNLABELLED, ActiveLearner
from partnet.serve.review.features import create_backbone_extractor, load_rows
from partnet.serve.review.inputs import collect_items

TOLERANCE_POINTS = 2
ORDERS = ("review", "random")


class Split(NamedTuple):
    features: np.ndarray
    labels: np.ndarray


class Curve(NamedTuple):
    """Element i is the value after i inspected images."""

    accuracy: np.ndarray
    accuracy_with_proposals: np.ndarray
    corrections: np.ndarray  # Inspected images whose proposal was wrong or missing.


def load_split(samples: list[Sample], class_names: list[str]) -> Split:
    extractor = create_backbone_extractor(load_recipe("default").network.backbone, None, "auto")
    items, features = load_rows(collect_items(samples, Reading(), ()), extractor)
    return Split(features, np.array([class_names.index(item.sample.label) for item in items]))


def simulate_review(pool: Split, test: Split, order: str, seed: int) -> Curve:
    learner, random = ActiveLearner(pool.features, seed), np.random.default_rng(seed)
    known_labels, proposals = np.full(len(pool.labels), UNLABELLED), None
    completed_learner, points = ActiveLearner(pool.features), [(0, 0.0, 0.0, 0)]
    while (available_mask := known_labels == UNLABELLED).any():
        if order == "review":
            indices = learner.select_query(available_mask).indices
        else:
            indices = random.permutation(np.flatnonzero(available_mask))[:BATCH_SIZE]
        accepted_count = np.count_nonzero(proposals.classes[indices, 0] == pool.labels[indices]) if proposals else 0
        known_labels[indices] = pool.labels[indices]
        proposals = learner.fit(known_labels)
        accuracies = [0.0, 0.0]
        if proposals:
            completed_learner.fit(np.where(known_labels == UNLABELLED, proposals.classes[:, 0], known_labels))
            accuracies = [
                100 * np.mean(each.predict(test.features) == test.labels) for each in (learner, completed_learner)
            ]
        points.append((points[-1][0] + len(indices), *accuracies, points[-1][-1] + len(indices) - accepted_count))
    counts, *columns = zip(*points, strict=True)
    return Curve(*(np.interp(np.arange(len(known_labels) + 1), counts, column) for column in columns))


def summarize_curves(curves: dict[str, Curve]) -> dict:
    full_accuracy = curves["random"].accuracy[-1]
    summary = {"images": len(curves["random"].accuracy) - 1, "full_accuracy": round(full_accuracy, 1)}
    for measure in ("accuracy", "accuracy_with_proposals"):
        counts = {
            order: int(np.argmax(getattr(curve, measure) >= full_accuracy - TOLERANCE_POINTS))
            for order, curve in curves.items()
        }
        summary[measure] = {
            "inspected": counts,
            "ratio": round(counts["review"] / counts["random"], 2),
            "corrections": {order: round(curves[order].corrections[count]) for order, count in counts.items()},
        }
    return summary


def plot_curves(results: dict[str, dict[str, Curve]], path: Path) -> None:
    figure = Figure(figsize=(8, 2.8 * len(results)), dpi=100, layout="constrained")
    for (name, curves), axes in zip(results.items(), figure.subplots(len(results), 2, squeeze=False), strict=True):
        full_accuracy = curves["random"].accuracy[-1]
        for order, curve in curves.items():
            (line,) = axes[0].plot(curve.accuracy, label=f"{order} order")
            axes[0].plot(curve.accuracy_with_proposals, "--", color=line.get_color(), lw=0.8, label="with proposals")
            axes[1].plot(curve.corrections)
        axes[0].axhline(
            full_accuracy - TOLERANCE_POINTS, color="gray", linestyle=":", label="all labels, less 2 points"
        )
        axes[0].set(
            title=name, xlabel="Images inspected", ylabel="Top-1, %", ylim=(full_accuracy - 20, full_accuracy + 2)
        )
        axes[1].set(title=name, xlabel="Images inspected", ylabel="Corrections")
        axes[0].legend(loc="lower right")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--test-step", type=int, default=1, help="Score every Nth test image.")
    parser.add_argument("--plot", type=Path, metavar="OUT.png")
    options = parser.parse_args()
    results = {}
    for path in options.data:
        dataset = read_dataset(path, Reading())
        pool = load_split(dataset.get_training_samples(), dataset.class_names)
        test = load_split(dataset.get_test_samples()[:: options.test_step], dataset.class_names)
        results[path.name] = {
            order: Curve(*np.mean([simulate_review(pool, test, order, seed) for seed in range(options.seeds)], axis=0))
            for order in ORDERS
        }
        print_result(path.name, **summarize_curves(results[path.name]))
    if options.plot:
        plot_curves(results, options.plot)


if __name__ == "__main__":
    main()
