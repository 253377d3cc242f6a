"""Out-of-distribution (OOD) detection and the ranking of mislabelled images, for the default recipe."""

import argparse
import csv
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import partnet
from benchmarks.common import create_dataset, get_labels, print_result, read_splits, sample_evenly
from benchmarks.probe import Probe, fit_classifier
from partnet.data.samples import Sample
from partnet.evaluation.metrics import compute_percentage

KNOWN_CLASS_FRACTION = 0.8
SWAPPED_FRACTION = 0.05
SUSPECT_FRACTION = 0.1


def measure_ood(training: list[Sample], test: list[Sample], unrelated: list[Sample], seed: int, probe: bool) -> None:
    class_names = np.unique(get_labels(training))
    known = np.random.default_rng(seed).permutation(class_names)[: round(KNOWN_CLASS_FRACTION * len(class_names))]
    training_mask, is_new = np.isin(get_labels(training), known), ~np.isin(get_labels(test), known)
    model = partnet.train(create_dataset([training[index] for index in np.flatnonzero(training_mask)]))
    scores, unrelated_scores = (
        np.array([one.novelty for one in model.predict_many(rows)]) for rows in (test, unrelated)
    )
    print_result(
        f"unfamiliar, seed {seed}",
        auroc=roc_auc_score(is_new, scores),
        known_marked=compute_percentage(scores[~is_new] > 1),
        new_classes_marked=compute_percentage(scores[is_new] > 1),
        unrelated_marked=compute_percentage(unrelated_scores > 1),
    )
    if probe:
        features, test_features = map(Probe().load_features, (training, test))
        classifier = fit_classifier(features[training_mask], get_labels(training)[training_mask])
        confidences = classifier.predict_proba(test_features).max(axis=1)
        print_result(f"probe, seed {seed}", auroc=roc_auc_score(is_new, -confidences))


def measure_suspects(training: list[Sample], seed: int) -> None:
    generator, class_names, noisy = np.random.default_rng(seed), np.unique(get_labels(training)), list(training)
    swapped = generator.permutation(len(training))[: round(SWAPPED_FRACTION * len(training))]
    for index in swapped:
        other_names = class_names[class_names != noisy[index].label]
        noisy[index] = replace(noisy[index], label=str(generator.choice(other_names)))
    with tempfile.TemporaryDirectory() as directory:
        ranking_path = Path(directory) / "suspects.csv"
        partnet.train(create_dataset(noisy), suspects=ranking_path)
        paths = [row["path"] for row in csv.DictReader(ranking_path.read_text("utf-8-sig").splitlines())]
    suspects = set(paths[: round(SUSPECT_FRACTION * len(training))])
    found = [training[index].name in suspects for index in swapped]
    print_result(f"mislabelled, seed {seed}", swaps_found=compute_percentage(found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("unrelated", type=Path, help="a data set of another kind of subject")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--images", type=int, default=700, help="test images")
    parser.add_argument("--no-probe", action="store_true")
    options = parser.parse_args()
    (training, test), (_, unrelated) = read_splits(options.data), read_splits(options.unrelated)
    for seed in range(options.seeds):
        measure_ood(training, sample_evenly(test, options.images), unrelated, seed, not options.no_probe)
        measure_suspects(training, seed)


if __name__ == "__main__":
    main()
