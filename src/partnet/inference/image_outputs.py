"""The outputs of `predict` that have one file per image: drawings and explanation pages."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from partnet.cache import compute_cache_key
from partnet.data.samples import Sample
from partnet.errors import PartnetError
from partnet.files import check_writable_directory, remove_stale_temporaries
from partnet.inference.prediction import Prediction
from partnet.output_files import check_output, compute_file_digest, read_receipt, write_output

logger = logging.getLogger(__name__)

MAX_STEM_BYTES = 200  # With a counter and a suffix, a name stays within the usual limit of 255 bytes.


@dataclass(frozen=True)
class Renderer:
    directory: Path
    suffix: str
    render: Callable[[Prediction], bytes]


class ImageOutputs:
    """Assigns each sample a file name that mirrors its directory and that no other image's output has.

    An output's receipt names the content of its image, so a second memory card with the same file names cannot
    replace the first card's outputs. The constructor raises if a file would be refused later.
    """

    def __init__(self, samples: Sequence[Sample], renderers: Sequence[Renderer], overwrite: bool = False) -> None:
        self._renderers, self._overwrite = renderers, overwrite
        self._names: list[str] = []
        for renderer in renderers:
            check_writable_directory(renderer.directory)
        input_paths = {sample.path.resolve() for sample in samples}
        name_counts, used_names, renamed_count = Counter[str](), set(), 0
        for sample, base_name in zip(samples, _get_relative_stems(samples), strict=True):
            while True:
                # Windows and macOS ignore letter case.
                name_counts[base_name.casefold()] += 1
                count = name_counts[base_name.casefold()]
                name = base_name if count == 1 else f"{base_name}-{count}"
                if name.casefold() in used_names:
                    continue
                if sample.skip_reason or self._is_available(name, sample, input_paths):
                    break
                renamed_count += 1
            used_names.add(name.casefold())
            self._names.append(name)
        for directory in {path.parent for name in self._names for path in self._get_paths(name)}:
            remove_stale_temporaries(directory)
        if renamed_count:
            logger.warning("Some names belong to the outputs of other images, so the new files are numbered: NAME-2.")

    def is_complete(self, index: int) -> bool:
        return all(path.exists() for path in self._get_paths(self._names[index]))

    def write(self, index: int, prediction: Prediction) -> None:
        owner = _compute_owner(prediction.sample)
        for renderer, path in zip(self._renderers, self._get_paths(self._names[index]), strict=True):
            with write_output(path, overwrite=self._overwrite, owner=owner) as temporary_path:
                temporary_path.write_bytes(renderer.render(prediction))

    def _get_paths(self, name: str) -> list[Path]:
        return [renderer.directory / f"{name}{renderer.suffix}" for renderer in self._renderers]

    def _is_available(self, name: str, sample: Sample, input_paths: set[Path]) -> bool:
        """Return False if another image's output has this name. Raise if a file of unknown history has it."""
        existing = [path for path in self._get_paths(name) if path.exists()]
        owners = {read_receipt(path) for path in existing} - {None}
        if owners and owners != {_compute_owner(sample)}:
            return False
        for path in existing:
            if path.resolve() in input_paths:
                raise PartnetError(f"{path}: the output would replace this input. Choose another directory.")
            check_output(path, overwrite=self._overwrite)
        return True


def truncate_name(name: str, max_bytes: int = MAX_STEM_BYTES) -> str:
    """Shorten `name` to at most `max_bytes` in the file system's encoding."""
    name = name[:max_bytes]
    while len(os.fsencode(name)) > max_bytes:
        name = name[:-1]
    return name


def _compute_owner(sample: Sample) -> str:
    try:
        return compute_cache_key(compute_file_digest(sample.path), sample.box)
    except OSError, ValueError:
        return "unreadable"


def _get_relative_stems(samples: Sequence[Sample]) -> list[str]:
    """Return each path without its suffix, relative to the deepest directory that all share."""
    paths = [Path(os.path.abspath(sample.name)).parts for sample in samples]
    levels = zip(*(parts[:-1] for parts in paths), strict=False)
    shared_depth = max(1, len(list(takewhile(lambda names: len(set(names)) == 1, levels))))
    return [str(Path(*parts[shared_depth:-1], truncate_name(Path(parts[-1]).stem))) for parts in paths]
