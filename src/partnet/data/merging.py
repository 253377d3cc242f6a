"""Several data sets as one, in which a later label for an image replaces an earlier one."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from partnet.data.fingerprints import compute_digest
from partnet.data.labels import are_same_label
from partnet.data.paths import FileIdentifier
from partnet.data.samples import Box, Dataset, Sample, concatenate_datasets
from partnet.errors import PhotoError

MAX_BOX_ROUNDING = 0.01  # Of a box's size. A box that was written to a table and read back is still the same box.


def merge_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Concatenate `datasets`. An image that a later one repeats, by path or by content, takes its later label.

    A later label for a whole image applies to all of its boxes. A data set without splits keeps the earlier splits.
    """
    if len(datasets) == 1:
        return datasets[0]
    get_image_key = _make_key_function(datasets)
    merged: dict[object, list[Sample]] = {}
    changed_count = 0
    for dataset in datasets:
        has_splits = any(sample.split != "train" for sample in dataset.samples)
        by_image = defaultdict(list)
        for sample in dataset.samples:
            by_image[get_image_key(sample)].append(sample)
        for key, samples in by_image.items():
            remaining, added = merged.get(key, []), []
            earlier_samples = list(remaining)
            for sample in samples:
                split = sample.split if has_splits or not earlier_samples else earlier_samples[0].split
                replaced = [earlier for earlier in remaining if _is_same_subject(earlier.box, sample.box)]
                remaining = [earlier for earlier in remaining if not _is_same_subject(earlier.box, sample.box)]
                changed_count += sum(not are_same_label(earlier.label, sample.label) for earlier in replaced)
                # The earlier sample keeps its annotation, its box and the columns that the later row lacks.
                added += [
                    replace(
                        earlier,
                        label=sample.label,
                        split=sample.split if has_splits else earlier.split,
                        box=sample.box or earlier.box,
                        columns={**earlier.columns, **sample.columns},
                    )
                    for earlier in replaced
                ] or [replace(sample, split=split)]
            merged[key] = remaining + added
    dataset = concatenate_datasets(datasets)
    warnings = [f"Later sources changed {changed_count:,} earlier labels."] if changed_count else []
    return Dataset(
        [sample for samples in merged.values() for sample in samples], dataset.warnings + warnings, dataset.errors
    )


def _is_same_subject(earlier: Box | None, later: Box | None) -> bool:
    if earlier is None or later is None:
        return True
    tolerance = MAX_BOX_ROUNDING * max(earlier[2] - earlier[0], earlier[3] - earlier[1])
    return all(abs(first - second) <= tolerance for first, second in zip(earlier, later, strict=True))


def _make_key_function(datasets: Sequence[Dataset]) -> Callable[[Sample], object]:
    """Identify images by path, and by content only where two data sets have different files of one size."""
    identifier = FileIdentifier()
    files_by_size: dict[int, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for index, dataset in enumerate(datasets):
        for sample in dataset.samples:
            with suppress(OSError, ValueError):
                if sample.file:
                    files_by_size[sample.path.stat().st_size][identifier.get_key(sample.file)].add(index)
    digests = {}
    for files in files_by_size.values():
        if len(files) > 1 and len(set().union(*files.values())) > 1:
            for file in files:
                with suppress(PhotoError):
                    digests[file] = compute_digest(Sample(file))

    def get_image_key(sample: Sample) -> object:
        key = identifier.get_key(sample.file) if sample.file else id(sample.source)
        return digests.get(key, key) if isinstance(key, str) else key

    return get_image_key
