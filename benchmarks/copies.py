"""The share of planted copies that duplicate detection finds, and what it groups in the unmodified data."""

import argparse
import io
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import print_result
from partnet.data.duplicates import group_duplicates
from partnet.data.fingerprints import compute_fingerprints
from partnet.data.graphs import split_indices
from partnet.data.samples import Sample
from partnet.data.signatures import compute_signatures, match_training_images
from partnet.data.sources import Reading, read_dataset
from partnet.evaluation.metrics import compute_percentage


def make_copy(sample: Sample, generator: np.random.Generator) -> Sample:
    """Resize by 0.25 to 1.5 with a random filter, and save at JPEG quality 20 to 95."""
    content, scale = io.BytesIO(), generator.uniform(0.25, 1.5)
    with Image.open(sample.path) as image:
        resized = image.resize([round(side * scale) for side in image.size], generator.integers(4))
    resized.save(content, "JPEG", quality=int(generator.integers(20, 96)))
    return Sample(content.getvalue(), sample.label)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--planted", type=int, default=300)
    options = parser.parse_args()
    samples, generator = read_dataset(options.data, Reading()).samples, np.random.default_rng(0)
    count = len(samples)
    indices = generator.permutation(count)[: options.planted]
    fingerprints = compute_fingerprints(samples + [make_copy(samples[index], generator) for index in indices])
    groups, signatures = group_duplicates(fingerprints), compute_signatures(fingerprints.thumbnails)
    matched = match_training_images(fingerprints.digests[count:], signatures[count:], [], signatures[:count])
    print_result(
        "copies",
        found=compute_percentage(groups[count:] == groups[indices]),
        counted_as_trained_on=compute_percentage(matched),
        unmodified=[[samples[i].name for i in group] for group in split_indices(groups[:count]) if len(group) > 1],
    )


if __name__ == "__main__":
    main()
