"""The model directory: JSON metadata and safetensors arrays, checksummed and written atomically."""

import json
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import safetensors.numpy
from safetensors import SafetensorError

from partnet.errors import PartnetError
from partnet.files import (
    check_reachable,
    check_writable_directory,
    get_temporary_path,
    make_write_error,
    remove_stale_temporaries,
)
from partnet.serialization.history import HISTORY_FILE
from partnet.serialization.metadata import (
    EXAMPLES_FILE,
    FORMAT,
    METADATA_FILE,
    MODEL_CARD_FILE,
    TRAINING_FILE,
    WEIGHTS_FILE,
    ModelMetadata,
    compute_checksum,
)
from partnet.serialization.migration import upgrade_model

# Users may edit or delete these, and the model still loads.
TEXT_FILES = (HISTORY_FILE, MODEL_CARD_FILE)
DATA_FILES = (WEIGHTS_FILE, TRAINING_FILE, EXAMPLES_FILE, *TEXT_FILES)
SYSTEM_FILES = {".DS_Store", "Thumbs.db", "desktop.ini"}


class CorruptModelError(PartnetError):
    """A stored model is incomplete or inconsistent."""


def make_corrupt_model_error(path: Path | None, cause: str) -> CorruptModelError:
    return CorruptModelError(f"{path}: the model is corrupt ({cause}). Copy it again, or train it again.")


@dataclass(frozen=True)
class StoredModel:
    """A model's metadata and files. A file is in memory, or is a path that is read and verified on demand."""

    metadata: ModelMetadata
    files: Mapping[str, bytes | Path] = field(repr=False)
    path: Path | None = None  # The directory or exported file that holds it, if any.

    def read_file(self, name: str) -> bytes:
        source = self.files.get(name)
        if source is None:
            raise make_corrupt_model_error(self.path, f"it has no {name}")
        return source if isinstance(source, bytes) else _read_verified_file(source, self.metadata.sha256[name])

    def add_files(self, files: Mapping[str, bytes]) -> StoredModel:
        """Return a copy with `files`, named as in `DATA_FILES`, and their checksums. The id does not change."""
        checksums = self.metadata.sha256 | {name: compute_checksum(content) for name, content in files.items()}
        metadata = self.metadata.model_copy(update={"sha256": checksums})
        return replace(self, metadata=metadata, files={**self.files, **files})


def read_model_directory(directory: Path) -> StoredModel:
    """Read the metadata of a directory of any released format. Only an older format's weights are read now."""
    check_reachable(directory / METADATA_FILE)
    if not (directory / METADATA_FILE).is_file():
        cause = f"it has no {METADATA_FILE}" if directory.exists() else "there is no such directory"
        raise PartnetError(f"{directory}: this is not a partnet model: {cause}. 'partnet train' makes one.")
    try:
        content = (directory / METADATA_FILE).read_bytes()
        fields = json.loads(content)
        check_format(directory, fields["format"])
        # Only known names are read, so that the metadata cannot point outside the directory.
        paths = {name: directory.absolute() / name for name in DATA_FILES if name in fields["sha256"]}
        files: dict[str, bytes | Path] = {name: path for name, path in paths.items() if name not in TEXT_FILES}
        files |= {name: path.read_bytes() for name, path in paths.items() if name in TEXT_FILES and path.is_file()}
        if fields["format"] == FORMAT:
            return StoredModel(ModelMetadata.model_validate_json(content), files, directory)
        arrays = safetensors.numpy.load(_read_verified_file(paths[WEIGHTS_FILE], fields["sha256"][WEIGHTS_FILE]))
        fields, weights, training_arrays = upgrade_model(fields, arrays)
        return StoredModel(ModelMetadata.model_validate_json(json.dumps(fields)), files, directory).add_files(
            {WEIGHTS_FILE: safetensors.numpy.save(weights), TRAINING_FILE: safetensors.numpy.save(training_arrays)}
        )
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise make_corrupt_model_error(directory, f"{METADATA_FILE} cannot be read") from error


def check_format(path: Path, version: int) -> None:
    if version > FORMAT:
        raise PartnetError(
            f"{path}: this model has format {version}, and this partnet reads up to {FORMAT}. Upgrade partnet."
        )


def check_model_target(directory: Path, overwrite: bool) -> None:
    """Refuse a path where a model cannot be written, or where writing one would lose a user's file."""
    check_writable_directory(directory.resolve().parent)
    if not directory.exists():
        return
    names = {entry.name for entry in directory.iterdir()} - SYSTEM_FILES if directory.is_dir() else {directory.name}
    if not names:
        return
    if not directory.is_dir() or METADATA_FILE not in names:
        raise PartnetError(f"{directory}: this exists and is not a partnet model. Choose another name.")
    own_names = {METADATA_FILE, *DATA_FILES} - _find_edited_text_files(directory)
    if other_names := sorted(names - own_names):
        raise PartnetError(
            f"{directory}: it holds {other_names[0]}, which partnet did not write or which was edited since. "
            "Move that, or choose another name."
        )
    if not overwrite:
        raise PartnetError(
            f"{directory}: a model is already there. "
            "Choose another name, or add --overwrite (in Python, overwrite=True)."
        )


def write_model_directory(directory: Path, model: StoredModel, overwrite: bool) -> None:
    """Write `model` whole or not at all. If `directory` is a symbolic link, its target is written."""
    check_model_target(directory, overwrite)
    target = directory.resolve()
    new_directory, old_directory = get_temporary_path(target), get_temporary_path(target)
    try:
        new_directory.mkdir(parents=True)
        for name in model.files:
            _write_synced(new_directory / name, model.read_file(name))
        _write_synced(new_directory / METADATA_FILE, model.metadata.model_dump_json(indent=1).encode())
        check_model_target(directory, overwrite)  # The target may have changed while the files were written.
        if target.exists():
            target.rename(old_directory)
        new_directory.rename(target)
    except OSError as error:
        raise make_write_error(directory, error) from error
    finally:
        if old_directory.exists() and not target.exists():
            old_directory.rename(target)
        shutil.rmtree(new_directory, ignore_errors=True)
        shutil.rmtree(old_directory, ignore_errors=True)
    # Only now, since a process that was killed between the two renames left the previous model in one of these.
    remove_stale_temporaries(target.parent, target.name)


def _find_edited_text_files(directory: Path) -> set[str]:
    try:
        checksums = dict(json.loads((directory / METADATA_FILE).read_bytes())["sha256"])
    except OSError, ValueError, KeyError, TypeError:
        checksums = {}
    paths = (directory / name for name in TEXT_FILES)
    return {
        path.name
        for path in paths
        if not path.is_file() or compute_checksum(path.read_bytes()) != checksums.get(path.name)
    }


def _write_synced(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _read_verified_file(path: Path, checksum: str) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise make_corrupt_model_error(path.parent, f"{path.name}: {error.strerror}") from error
    if compute_checksum(content) != checksum:
        raise make_corrupt_model_error(path.parent, f"{path.name} is not the file that was saved")
    return content
