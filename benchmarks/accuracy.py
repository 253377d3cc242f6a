"""A recipe's accuracy beside the probe's, on the same images. Start with an empty cache for true training times."""

import argparse
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.model_selection import RepeatedStratifiedKFold

import partnet
from benchmarks.common import create_dataset, get_labels, print_result, read_splits, time_call
from benchmarks.probe import DINOV2_SMALL, Probe, fit_classifier
from partnet.config.loading import parse_settings
from partnet.data.samples import Sample
from partnet.evaluation.metrics import compute_paired_difference, compute_percentage

type Split = tuple[np.ndarray, np.ndarray]  # Training and test indices


def list_splits(options: argparse.Namespace, labels: np.ndarray, training_count: int) -> list[list[Split]]:
    """The splits of each seed. The first `training_count` images are the data set's training split."""
    if options.folds:
        splitter = RepeatedStratifiedKFold(n_splits=options.folds, n_repeats=options.seeds, random_state=0)
        folds = list(splitter.split(labels, labels))
        return [folds[start : start + options.folds] for start in range(0, len(folds), options.folds)]
    training_labels, test_indices = labels[:training_count], np.arange(training_count, len(labels))
    splits = []
    for generator in map(np.random.default_rng, range(options.seeds)):
        by_class = [generator.permutation(np.flatnonzero(training_labels == name)) for name in np.unique(labels)]
        splits.append([(np.sort(np.concatenate([indices[: options.shots] for indices in by_class])), test_indices)])
    return splits


def score_partnet(train: Callable, samples: list[Sample], seed: int, split: Split) -> np.ndarray:
    """Return whether each test image is predicted correctly."""
    dataset = create_dataset(*([samples[index] for index in indices] for indices in split))
    model, seconds = time_call(lambda: train(dataset, seed))
    evaluation = model.evaluate(dataset)
    shares = [sum(part["share"] for part in record["parts"]) for record in evaluation.records]
    print_result(
        f"seed {seed}",
        top1=evaluation.top1,
        held_out=model.held_out and model.held_out.top1,
        view=model.metadata.architecture.view,
        train_seconds=seconds,
        calibration_error=evaluation.calibration_error,
        unfamiliar=evaluation.unfamiliar,
        threshold=evaluation.threshold and asdict(evaluation.threshold),
        part_share=100 * np.mean(shares),
        second_stage=compute_percentage([one["other_shares"].get("closer look", 0) > 0 for one in evaluation.records]),
    )
    return evaluation.correct


def score_probe(features: np.ndarray, labels: np.ndarray, seed: int, split: Split) -> np.ndarray:
    training, test = split
    return fit_classifier(features[training], labels[training]).predict(features[test]) == labels[test]


def score_splits(score: Callable[[int, Split], np.ndarray], splits_by_seed: list[list[Split]]) -> np.ndarray:
    """(seeds, test images) correctness, in the order of the images."""
    rows = []
    for seed, splits in enumerate(splits_by_seed):
        order = np.concatenate([test for _, test in splits]).argsort()
        rows.append(np.concatenate([score(seed, split) for split in splits])[order])
    return np.array(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--recipe", default="default")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--shots", type=int, help="train on this many images of each class, drawn by each seed")
    parser.add_argument("--folds", type=int, help="cross-validate over all images, once for each seed")
    parser.add_argument("--probe-backbone", default=DINOV2_SMALL)
    parser.add_argument("--probe-size", type=int, default=224)
    parser.add_argument("--probe-crop", action="store_true", help="crop the center instead of resizing the image")
    parser.add_argument("--output", "-o", type=Path, help="save the first seed's model here")
    parser.add_argument("--no-probe", action="store_true")
    options = parser.parse_args()

    def train(dataset, seed: int) -> partnet.Model:
        settings = parse_settings(options.set) | {"seed": seed}
        output = options.output if seed == 0 else None
        return partnet.train(dataset, output, recipe=options.recipe, settings=settings, overwrite=True)

    training, test = read_splits(options.data)
    labels = get_labels(training + test)
    splits = list_splits(options, labels, len(training))
    correct = score_splits(partial(score_partnet, train, training + test), splits)
    print_result("partnet", top1=compute_percentage(correct), by_seed=list(map(compute_percentage, correct)))
    if options.no_probe:
        return
    probe = Probe(options.probe_backbone, options.probe_size, options.probe_crop)
    training_features, embedding_seconds = time_call(lambda: probe.load_features(training))
    _, fitting_seconds = time_call(lambda: fit_classifier(training_features, labels[: len(training)]))
    features = np.concatenate([training_features, probe.load_features(test)])
    probe_correct = score_splits(partial(score_probe, features, labels), splits)
    means = correct.mean(axis=0), probe_correct.mean(axis=0)
    print_result(
        "probe",
        top1=compute_percentage(probe_correct),
        train_seconds=embedding_seconds + fitting_seconds,
        difference_and_interval=compute_paired_difference(*means, np.arange(correct.shape[1])),
        fewer_errors=100 * (1 - (1 - correct.mean()) / (1 - probe_correct.mean())),
    )


if __name__ == "__main__":
    main()
