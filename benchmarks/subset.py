"""Write a manifest of some of a data set's classes, with their splits."""

import argparse
from pathlib import Path

from partnet.data.sources import Reading, read_dataset
from partnet.inference.writers import write_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("class_numbers", type=int, nargs="+", help="indices into the sorted class names, from 1")
    parser.add_argument("-o", "--output", type=Path, required=True)
    options = parser.parse_args()
    dataset = read_dataset(options.data.resolve(), Reading())
    selected = {dataset.class_names[number - 1] for number in options.class_numbers}
    samples = (sample for sample in dataset.samples if sample.label in selected)
    rows = ({"path": sample.name, "label": sample.label, "split": sample.split} for sample in samples)
    write_rows(options.output, ["path", "label", "split"], rows)


if __name__ == "__main__":
    main()
