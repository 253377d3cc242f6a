"""What each component of the default recipe adds, on held-out training images."""

import argparse
from pathlib import Path

import numpy as np

import partnet
from benchmarks.common import print_result

ARMS = {
    "class token": {"network.members": ["image"]},
    "attention pooling, untrained": {"network.members": ["partnet"], "solving.steps": 0},
    "+ trained queries": {"network.members": ["partnet"]},
    "+ second cascade stage": {},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for name, settings in ARMS.items():
        models = (partnet.train(options.data, settings=settings | {"seed": seed}) for seed in range(options.seeds))
        accuracies = [model.held_out.top1 for model in models]
        print_result(name, top1=np.mean(accuracies), by_seed=accuracies)


if __name__ == "__main__":
    main()
