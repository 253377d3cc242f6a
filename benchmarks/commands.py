"""The time and peak memory of the commands that `benchmarks.speed` does not run, from an empty cache."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.common import print_result
from benchmarks.processes import measure_command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--recipe", default="default")
    parser.add_argument("--output", "-o", type=Path, required=True, help="the model directory to write")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["PARTNET_CACHE"] = cache_directory
        measure_command("--help")  # It compiles any bytecode that is missing.
        print_result("--help", **measure_command("--help"))
        print_result("check", **measure_command("check", options.data))
        print_result(
            "train", **measure_command("train", options.data, "-o", options.output, "--recipe", options.recipe)
        )
        print_result("info", **measure_command("info", options.output))
        print_result("evaluate", **measure_command("evaluate", options.output, options.data))


if __name__ == "__main__":
    main()
