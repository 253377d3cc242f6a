"""The throughput of models in Python, as a ratio to the baseline's on this device."""

import argparse
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import partnet
from benchmarks.common import print_result, read_splits, sample_evenly
from benchmarks.interfaces import predict_in_python, start_server
from benchmarks.probe import create_baseline_workloads
from benchmarks.timing import get_min_ms, repeat_for_gpu, time_interleaved

MAX_HTTP_IMAGES = 2048


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--images", type=int, default=400)
    parser.add_argument("--http", action="store_true", help="also time the first model's server under load")
    parser.add_argument("--offline", action="store_true", help="give the baseline random weights, to download nothing")
    options = parser.parse_args()
    samples = sample_evenly(read_splits(options.data)[1], options.images)
    paths = repeat_for_gpu([sample.path for sample in samples])
    baselines = create_baseline_workloads(samples, pretrained=not options.offline)
    workloads = {str(path): (partial(predict_in_python, partnet.load(path)), paths) for path in options.models}
    with ExitStack() as stack:
        if options.http:
            predict_over_http, _ = stack.enter_context(start_server(options.models[0]))
            workloads[f"{options.models[0]}, http"] = predict_over_http, paths[:MAX_HTTP_IMAGES]
        timings = time_interleaved(baselines | workloads)
    print_result("baseline ms", **{name: timings[name].ms for name in baselines})
    for name in workloads:
        print_result(name, ms=timings[name].ms, ratio_to_baseline=get_min_ms(timings, baselines) / timings[name].ms)


if __name__ == "__main__":
    main()
