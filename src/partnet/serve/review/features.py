"""The features, and a model's predictions, of the items of a review. They are cached by path, size and time."""

import hashlib
import logging
import secrets
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from partnet.cache import compute_cache_key, get_cache_directory
from partnet.config.architecture import Precision
from partnet.data.resizing import ResizedImage
from partnet.data.samples import Sample
from partnet.errors import PartnetError, format_list
from partnet.files import atomic_write
from partnet.inference.model import Model
from partnet.inference.postprocess import build_predictions
from partnet.inference.prediction import Failure
from partnet.progress import track_progress
from partnet.serve.review.inputs import Item

logger = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 20
# With a model, a row starts with the two best class indices, their probabilities and the unfamiliar flag.
PREDICTION_COLUMN_COUNT = 5


@dataclass(frozen=True)
class Extractor:
    name: str  # Identifies the function in the cache.
    extract_rows: Callable[[Sequence[Sample]], Iterator[np.ndarray | Failure]]


@dataclass(frozen=True)
class ModelPredictions:
    class_names: list[str]
    classes: np.ndarray  # (N, 2) indices of the best class and the runner-up
    confidences: np.ndarray  # (N, 2)
    unfamiliar_mask: np.ndarray  # (N,)


def create_model_extractor(model: Model) -> Extractor:
    rule, class_indices = model.build_decision_rule(), {name: index for index, name in enumerate(model.categories)}

    def extract_batch(samples: list[Sample], images: list[ResizedImage]) -> Iterator[np.ndarray]:
        output = model.backend.run(images)
        predictions = build_predictions(output, samples, images, model.metadata, rule)
        for prediction, embedding in zip(predictions, output.embeddings, strict=True):
            top2 = [class_indices[prediction.label], class_indices[prediction.runner_up]]
            yield np.r_[top2, prediction.class_probabilities[top2], bool(prediction.unfamiliar), embedding]

    def extract_rows(samples: Sequence[Sample]) -> Iterator[np.ndarray | Failure]:
        return model.map_batches(lambda *batch: list(extract_batch(*batch)), samples)

    return Extractor(f"model {model.id} {model.precision}", extract_rows)


def split_model_rows(model: Model, rows: np.ndarray) -> tuple[np.ndarray, ModelPredictions]:
    """Split the rows of `create_model_extractor` into features and predictions."""
    predictions = ModelPredictions(model.categories, rows[:, :2].astype(int), rows[:, 2:4].copy(), rows[:, 4] > 0)
    return rows[:, PREDICTION_COLUMN_COUNT:], predictions


def create_backbone_extractor(backbone: str, device: str | None, precision: Precision) -> Extractor:
    def extract_rows(samples: Sequence[Sample]) -> Iterator[np.ndarray | Failure]:
        from partnet.torch_backend.backbone_features import embed_samples  # A cached start needs no torch.

        return embed_samples(samples, backbone, device, precision)

    return Extractor(f"backbone {backbone}", extract_rows)


def load_rows(items: Sequence[Item], extractor: Extractor) -> tuple[list[Item], np.ndarray]:
    """Return the readable items and their (N, D) float32 rows, extracting those that are not cached."""
    directory = get_cache_directory() / "review" / compute_cache_key(extractor.name)
    keys = [_compute_row_key(item) for item in items]
    rows = _read_cached_rows(directory, set(keys))
    missing = [(key, item.sample) for key, item in zip(keys, items, strict=True) if key not in rows]
    errors = _extract_missing_rows(directory, missing, extractor, rows) if missing else []
    if len(errors) == len(items):
        raise PartnetError(format_list(errors))
    if errors:
        logger.warning(f"Left out {len(errors):,} of {len(items):,} files:\n{format_list(errors)}")
    readable_items = [item for key, item in zip(keys, items, strict=True) if key in rows]
    return readable_items, np.stack([rows[key] for key in keys if key in rows])


def _compute_row_key(item: Item) -> str:
    signature = None
    with suppress(OSError):  # Decoding reports the error.
        status = item.sample.path.stat()
        signature = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return hashlib.blake2b(repr((item.key, signature)).encode(), digest_size=12).hexdigest()


def _read_cached_rows(directory: Path, keys: set[str]) -> dict[str, np.ndarray]:
    rows: dict[str, np.ndarray] = {}
    for path in directory.glob("*.npz"):
        # The archive has checksums. The rows of a corrupt one are extracted again.
        with (
            suppress(OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile),
            np.load(path) as chunk,
        ):
            chunk_keys = chunk["keys"].tolist()
            if not keys.isdisjoint(chunk_keys):
                rows |= zip(chunk_keys, chunk["rows"], strict=True)
    return rows


def _extract_missing_rows(
    directory: Path, missing: list[tuple[str, Sample]], extractor: Extractor, rows: dict[str, np.ndarray]
) -> list[str]:
    """Add the rows of `missing` to `rows` and to the cache. Returns a message for each unreadable sample."""
    errors, unsaved_keys, checkpoint_time = [], list[str](), time.monotonic()

    def write_chunk() -> None:
        if unsaved_keys:
            path = directory / f"{secrets.token_hex(8)}.npz"
            # A read-only or full cache only makes the next start slower.
            with suppress(PartnetError), atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
                np.savez(file, keys=unsaved_keys, rows=[rows[key] for key in unsaved_keys])
            unsaved_keys.clear()

    results = extractor.extract_rows([sample for _, sample in missing])
    try:
        with track_progress("Extracting features", len(missing)) as advance:
            for (key, _), result in zip(missing, results, strict=True):
                if isinstance(result, Failure):
                    errors.append(result.error)
                else:
                    rows[key] = result.astype(np.float32)
                    unsaved_keys.append(key)
                if time.monotonic() - checkpoint_time > CHECKPOINT_SECONDS:
                    write_chunk()
                    checkpoint_time = time.monotonic()
                advance(1)
    finally:
        write_chunk()
    return errors
