"""Accuracy against time: models beside probes of several backbones and sizes. Only accuracies come from the cache."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

import partnet
from benchmarks.common import create_dataset, get_labels, print_result, read_splits, sample_evenly
from benchmarks.probe import Probe, fit_classifier
from benchmarks.timing import IS_CPU, time_interleaved
from partnet.evaluation.metrics import compute_percentage

BACKBONES = {
    "S": "vit_small_patch14_dinov2.lvd142m",
    "B": "vit_base_patch14_reg4_dinov2.lvd142m",
    "L": "vit_large_patch14_reg4_dinov2.lvd142m",
}
PROBES = ["S112", "S154", "S224", "S252", "S336", "B112", "B154", "B224", "B252", "B336"]
PROBE_IMAGE_COUNT = 64
MODEL_IMAGE_COUNT = 512  # A model's time depends on the image.

type Point = tuple[float, float]  # Milliseconds for an image, and top-1.


def score_probe(probe: Probe, training: list, test: list) -> float:
    classifier = fit_classifier(probe.load_features(training), get_labels(training))
    return compute_percentage(classifier.predict(probe.load_features(test)) == get_labels(test))


def plot_frontier(probes: dict[str, Point], models: dict[str, Point], path: Path) -> None:
    figure = Figure(figsize=(7, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for letter in BACKBONES:
        if line := sorted(point for name, point in probes.items() if name[0] == letter):
            axes.plot(*zip(*line, strict=True), "o-", label=f"probe on DINOv2-{letter}")
    axes.plot(*zip(*models.values(), strict=True), "k*", markersize=12, label="partnet")
    for name, point in probes.items():
        axes.annotate(f"{name[1:]} px", point, (5, -11), textcoords="offset points", fontsize=8)
    for name, point in models.items():
        axes.annotate(name, point, (0, 8), textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="Milliseconds an image", ylabel="Top-1 on test images")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.margins(0.1)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path, nargs="+", help="each is labelled with its directory's name")
    parser.add_argument("--probes", nargs="+", default=PROBES, help="a backbone's letter, then a size in pixels")
    parser.add_argument("--output", "-o", type=Path, required=True)
    options = parser.parse_args()
    training, test = read_splits(options.data)
    probes = {name: Probe(BACKBONES[name[0]], int(name[1:]), int8=IS_CPU) for name in options.probes}
    models = {directory.stem: partnet.load(directory) for directory in options.models}
    top1 = {name: score_probe(probe, training, test) for name, probe in probes.items()}
    top1 |= {name: model.evaluate(create_dataset([], test)).top1 for name, model in models.items()}
    timings = time_interleaved(
        {name: (probe.embed, sample_evenly(test, PROBE_IMAGE_COUNT)) for name, probe in probes.items()}
        | {name: (model.predict_many, sample_evenly(test, MODEL_IMAGE_COUNT)) for name, model in models.items()}
    )
    for name, timing in timings.items():
        print_result(name, ms_per_image=timing.ms, top1=top1[name])
    plot_frontier(
        *({name: (timings[name].ms, top1[name]) for name in names} for names in (probes, models)), options.output
    )


if __name__ == "__main__":
    main()
