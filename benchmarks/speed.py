"""One model directory through every interface, beside the baseline: time, peak memory and label agreement."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import partnet
from benchmarks.common import print_result, read_splits, sample_evenly
from benchmarks.interfaces import Interface, create_script_interface, predict_in_python, start_server
from benchmarks.probe import create_baseline_workloads
from benchmarks.processes import get_peak_memory_mb, measure_command
from benchmarks.timing import get_min_ms, time_interleaved
from partnet.data.samples import Sample
from partnet.evaluation.metrics import compute_percentage

LARGE_SIZE = (6000, 4000)
SINGLE_IMAGE_COUNT = 8


def write_large_images(paths: list[Path], directory: Path) -> list[Path]:
    """Enlarged copies have less detail than a camera's files of that size, so they decode faster."""
    targets = [directory / f"{index}.jpg" for index in range(len(paths))]
    for source, target in zip(paths, targets, strict=True):
        Image.open(source).convert("RGB").resize(LARGE_SIZE, Image.Resampling.BILINEAR).save(target, quality=95)
    return targets


def time_interfaces(name: str, interfaces: dict[str, Interface], paths: list[Path], round_count: int) -> list[str]:
    """Time many images and single ones, and return the labels from Python."""
    baselines = create_baseline_workloads(list(map(Sample, paths)))
    workloads = baselines | {key: (predict, paths) for key, predict in interfaces.items()}
    timings = time_interleaved(workloads, round_count)
    singles = [[path] for path in sample_evenly(paths, SINGLE_IMAGE_COUNT)]
    latencies = time_interleaved({key: (partial(map, predict), singles) for key, predict in interfaces.items()}, 2)
    baseline_ms, expected = get_min_ms(timings, baselines), timings["python"]
    print_result(f"{name}, baseline", images=len(paths), ms=baseline_ms)
    for key in interfaces:
        labels, ms = timings[key]
        print_result(
            f"{name}, {key}",
            ms=ms,
            ms_alone=latencies[key].ms,
            ratio_to_baseline=baseline_ms / ms,
            ratio_to_python=expected.ms / ms,
            same_labels_as_python=compute_percentage(np.array(labels) == expected.results),
        )
    return expected.results


def time_command(name: str, model_path: Path, paths: list[Path], directory: Path) -> dict[str, str]:
    """Time `predict` on one image and on all, and return the label of each path."""
    output_path = directory / "predictions.jsonl"
    runs = [measure_command("predict", model_path, paths[0]) for _ in range(3)]
    print_result(f"{name}, command, 1 image", **sorted(runs, key=lambda run: run["seconds"])[1])
    print_result(
        f"{name}, command, {len(paths)} images", **measure_command("predict", model_path, *paths, "-o", output_path)
    )
    return {record["path"]: record["label"] for record in map(json.loads, output_path.read_text().splitlines())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--images", type=int, default=400, help="for each interface that is timed beside the baseline")
    parser.add_argument("--command-images", type=int, default=1000)
    parser.add_argument("--large-images", type=int, default=32, help="enlarged to 24 megapixels; 0 for none")
    options = parser.parse_args()
    all_paths = [sample.path for sample in sample_evenly(read_splits(options.data)[1], options.command_images)]
    paths, model = sample_evenly(all_paths, options.images), partnet.load(options.model)

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        exported_path = directory / "model.onnx"
        print_result("export", **measure_command("export", options.model, "-o", exported_path))
        print_result("exported file", mb=exported_path.stat().st_size / 1e6)
        large_paths = write_large_images(sample_evenly(paths, options.large_images), directory)
        command_labels = time_command("web-sized", exported_path, all_paths, directory)
        measure_command("predict", options.model, paths[0])  # It compiles any bytecode that is missing.
        print_result(
            "web-sized, command, 1 image, model directory", **measure_command("predict", options.model, paths[0])
        )

        with start_server(exported_path) as (predict_over_http, server):
            interfaces = {
                "python": partial(predict_in_python, model),
                "exported file": partial(predict_in_python, partnet.load(exported_path)),
                "script": create_script_interface(exported_path, model.metadata.architecture.canvas),
                "http": predict_over_http,
            }
            expected = time_interfaces("web-sized", interfaces, paths, 4)
            actual = np.array([command_labels[str(path)] for path in paths])
            print_result("web-sized, command", same_labels_as_python=compute_percentage(actual == expected))
            if large_paths:
                time_interfaces("24 megapixels", interfaces, large_paths, 2)
                time_command("24 megapixels", exported_path, large_paths, directory)
            print_result("server", peak_mb=get_peak_memory_mb(server))


if __name__ == "__main__":
    main()
