"""The public `Model`: decode, batch, run a backend and post-process."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import batched, chain
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np

from partnet.data.class_lists import Taxonomy
from partnet.data.groups import index_samples
from partnet.data.images import Source
from partnet.data.resizing import ResizedImage, load_resized_image, prefetch_map
from partnet.data.samples import Sample
from partnet.data.signatures import match_training_images
from partnet.data.sources import DataSource, PathArgument, Reading, read_dataset, read_inputs
from partnet.errors import PartnetError, PhotoError, format_list
from partnet.evaluation.metrics import HeldOut
from partnet.evaluation.scoring import Evaluation, Record, score_predictions
from partnet.inference.backend import Backend
from partnet.inference.decisions import (
    ClassesArgument,
    DecisionRule,
    MinConfidence,
    TaxonomyArgument,
    build_decision_rule,
)
from partnet.inference.postprocess import build_predictions
from partnet.inference.prediction import Failure, Prediction
from partnet.inference.workers import map_in_workers
from partnet.progress import track_progress
from partnet.serialization.directory import StoredModel, write_model_directory
from partnet.serialization.history import HISTORY_FILE, EpochRecord, parse_history
from partnet.serialization.metadata import TRAINING_FILE, WEIGHTS_FILE, ModelMetadata
from partnet.serialization.training_record import TrainingRecord

logger = logging.getLogger(__name__)

type Images = Source | Iterable[Source | Sample]
type BatchFunction[Result] = Callable[[list[Sample], list[ResizedImage]], Iterable[Result]]


class DecisionOptions(TypedDict, total=False):
    """`build_decision_rule` describes each."""

    min_confidence: MinConfidence
    classes: ClassesArgument
    taxonomy: TaxonomyArgument


@dataclass(frozen=True, eq=False)
class Model:
    """Comes from `partnet.train` or `partnet.load`. It is thread-safe, and can be pickled."""

    stored: StoredModel = field(repr=False)
    backend: Backend = field(repr=False)
    training_record: TrainingRecord = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "training_record", TrainingRecord.parse(self.stored.read_file(TRAINING_FILE)))

    def __repr__(self) -> str:
        return f"Model(id={self.id!r}, classes={len(self.categories)}, precision={self.precision!r}, path={self.path})"

    @property
    def metadata(self) -> ModelMetadata:
        return self.stored.metadata

    @property
    def id(self) -> str:
        return self.metadata.id

    @property
    def categories(self) -> list[str]:
        """The class names."""
        return self.metadata.class_names

    @property
    def taxonomy(self) -> Taxonomy | None:
        return self.metadata.taxonomy

    @property
    def has_parts(self) -> bool:
        return self.metadata.has_parts

    @property
    def held_out(self) -> HeldOut | None:
        return self.training_record.held_out

    @property
    def precision(self) -> str:
        return self.backend.precision

    @property
    def path(self) -> Path | None:
        """The directory or exported file that it was loaded from, or that `partnet.train` saved it to."""
        return self.stored.path

    @cached_property
    def history(self) -> list[EpochRecord]:
        """The metrics of each epoch. Empty unless the model was trained by gradient descent."""
        try:
            return parse_history(self.stored.read_file(HISTORY_FILE)) if HISTORY_FILE in self.stored.files else []
        except ValueError:
            logger.warning(f"{self.path}: {HISTORY_FILE} was edited and cannot be parsed, so it is ignored.")
            return []

    def predict(self, image: Source | Sample, **options: Unpack[DecisionOptions]) -> Prediction:
        """Classify one image: a path, bytes, a Pillow image or a uint8 RGB array."""
        sample = image if isinstance(image, Sample) else Sample(image)
        return self.predict_resized([sample], [self.load_image(sample)], self.build_decision_rule(**options))[0]

    @overload
    def predict_many(
        self,
        images: Images,
        *,
        reading: Reading = ...,
        keep_going: Literal[False] = ...,
        **options: Unpack[DecisionOptions],
    ) -> Iterator[Prediction]: ...
    @overload
    def predict_many(
        self, images: Images, *, reading: Reading = ..., keep_going: Literal[True], **options: Unpack[DecisionOptions]
    ) -> Iterator[Prediction | Failure]: ...
    def predict_many(
        self,
        images: Images,
        *,
        reading: Reading = Reading(),
        keep_going: bool = False,
        **options: Unpack[DecisionOptions],
    ) -> Iterator[Prediction | Failure]:
        """Stream predictions, in order, for any mix of images, directories and manifests.

        An image that cannot be read raises `PhotoError`, and a detector entry without an animal is left out.
        With `keep_going`, each of those yields a `Failure` instead.
        """
        predict_batch = partial(self.predict_resized, rule=self.build_decision_rule(**options))
        results = self.map_batches(predict_batch, read_inputs(images, reading))
        return results if keep_going else _raise_on_failure(results)

    def embed(self, images: Images, *, reading: Reading = Reading()) -> np.ndarray:
        """Return the (N, D) float32 image-level features, in the order of `predict_many`."""
        rows = list(_raise_on_failure(self.embed_samples(read_inputs(images, reading))))
        return np.stack(rows) if rows else self.embed(np.zeros((1, 1, 3), np.uint8))[:0]

    def embed_samples(self, samples: Iterable[Sample]) -> Iterator[np.ndarray | Failure]:
        return self.map_batches(lambda _, images: self.backend.run(images).embeddings, samples)

    def evaluate(
        self,
        data: DataSource,
        *,
        reading: Reading = Reading(),
        group: str | None = None,
        target_precision: float = 95,
        **options: Unpack[DecisionOptions],
    ) -> Evaluation:
        """Score the model on the test split of `data`, or on all of it if it has none."""
        dataset = read_dataset(data, reading)
        samples, rule = dataset.get_test_samples(), self.build_decision_rule(**options)
        warnings = self._check_labels(samples)
        indexed, record = index_samples(samples, group), self.training_record
        trained_on = int(
            match_training_images(indexed.digests, indexed.signatures, record.digests, record.signatures).sum()
        )
        if trained_on:
            warnings.append(
                f"The model trained on {trained_on:,} of these {len(samples):,} images, which inflates its score."
            )
        for warning in warnings:
            logger.warning(warning)
        # The keypoint error fits its regression on the parts of training images.
        training = [sample for sample in dataset.get_training_samples() if sample.annotation and self.has_parts]
        # The paper's recipes are scored as published, in float32. An exported file lacks those weights.
        is_paper_model = self.metadata.encoder_family == "cnn" and WEIGHTS_FILE in self.stored.files
        model = self.to_float32() if is_paper_model else self
        return score_predictions(
            samples,
            model._predict_records(samples, rule),
            indexed.groups,
            training=(training, model._predict_records(training, rule)),
            class_names=self.categories,
            held_out=self.held_out,
            target_precision=target_precision,
            trained_on=trained_on,
            taxonomy=rule.taxonomy,
            warnings=warnings,
            model=self,
            model_name=self.path.name if self.path else "",
            model_id=self.id,
            data_name=Path(data).name if isinstance(data, str | os.PathLike) else "",
        )

    def save(self, directory: PathArgument, *, overwrite: bool = False) -> None:
        """Write the model directory atomically. An existing model is replaced only with `overwrite`."""
        if WEIGHTS_FILE not in self.stored.files:
            raise PartnetError(f"{self.path}: an exported model cannot be saved as a directory. Copy the file instead.")
        write_model_directory(Path(directory).expanduser(), self.stored, overwrite)

    def to_float32(self) -> Model:
        """Return the same model in float32, whichever precision its device is fastest at."""
        return replace(self, backend=self.backend.to_float32())

    def to_module(self) -> Any:
        """Return a copy of the network as a float32 `torch.nn.Module`, from (B, 3, H, W) uint8 RGB to (B, C) logits.

        The softmax of the logits gives the model's probabilities, in the order of `categories`.
        """
        return self.backend.to_module()

    def build_decision_rule(self, **options: Unpack[DecisionOptions]) -> DecisionRule:
        options["taxonomy"] = options.get("taxonomy") or self.taxonomy
        return build_decision_rule(self.categories, self.held_out, **options)

    def load_image(self, sample: Sample) -> ResizedImage:
        return load_resized_image(sample, self.metadata.architecture.canvas)

    def load_images(self, samples: Sequence[Sample]) -> list[ResizedImage | Failure]:
        """Decode one batch: on the device where it can, and otherwise with Pillow, in threads unless on a CPU."""
        images = self.backend.decode_on_device(samples)
        others = [sample for sample, image in zip(samples, images, strict=True) if image is None]
        if self.backend.is_cpu or len(others) < 2:
            loaded: Iterator[ResizedImage | Failure] = map(self._try_load_image, others)
        else:
            loaded = prefetch_map(self._try_load_image, others, len(others))
        return [image or next(loaded) for image in images]

    def predict_resized(
        self,
        samples: Sequence[Sample],
        images: Sequence[ResizedImage],
        rule: DecisionRule | None = None,
        all_members: bool = False,
    ) -> list[Prediction]:
        """Predict one non-empty batch of decoded images. Every interface ends here."""
        rule, class_mask = rule or self.build_decision_rule(), None
        if len(rule.class_indices) < len(self.categories):
            class_mask = np.isin(np.arange(len(self.categories)), rule.class_indices)
        output = self.backend.run(images, all_members, class_mask)
        return build_predictions(output, samples, images, self.metadata, rule)

    def predict_samples(self, samples: Sequence[Sample], rule: DecisionRule | None = None) -> Iterator[Prediction]:
        """Predict with a progress bar, and with the probabilities of every ensemble member."""
        predict_batch = partial(self.predict_resized, rule=rule or self.build_decision_rule(), all_members=True)
        with track_progress("Predicting", len(samples)) as advance:
            for prediction in _raise_on_failure(self.map_batches(predict_batch, samples)):
                yield prediction
                advance(1)

    def map_batches[Result](
        self, function: BatchFunction[Result], samples: Iterable[Sample]
    ) -> Iterator[Result | Failure]:
        """Decode `samples`, apply `function` to batches in the backend's workers, and yield the results in order."""
        backend, batches = self.backend, batched(samples, self.backend.batch_size)

        def load_batch(batch: Sequence[Sample]) -> list[tuple[Sample, ResizedImage | Failure]]:
            return list(zip(batch, self.load_images(batch), strict=True))

        def run_batch(batch: list[tuple[Sample, ResizedImage | Failure]]) -> list[Result | Failure]:
            loaded = [(sample, image) for sample, image in batch if not isinstance(image, Failure)]
            results = iter(function([item[0] for item in loaded], [item[1] for item in loaded]) if loaded else ())
            return [image if isinstance(image, Failure) else next(results) for _, image in batch]

        if backend.is_cpu:
            # Each worker decodes its own images. An int8 call uses one core, so even a short job needs the workers.
            always = backend.batch_size == 1 or backend.precision == "int8"
            results = map_in_workers(lambda batch: run_batch(load_batch(batch)), batches, backend, always=always)
        else:
            loaded_batches = prefetch_map(load_batch, batches, 2)
            results = map_in_workers(run_batch, loaded_batches, backend, always=True, prefetch_batches=1)
        return chain.from_iterable(results)

    def _try_load_image(self, sample: Sample) -> ResizedImage | Failure:
        try:
            return Failure(sample, sample.skip_reason) if sample.skip_reason else self.load_image(sample)
        except PhotoError as error:
            return Failure(sample, str(error))

    def _predict_records(self, samples: list[Sample], rule: DecisionRule) -> list[Record]:
        records, member_labels = [], []
        for prediction in self.predict_samples(samples, rule) if samples else []:
            labels = {
                name: rule.class_names[probabilities[rule.class_indices].argmax()]
                for name, probabilities in prediction.member_probabilities.items()
            }
            member_labels.append(labels)
            records.append(prediction.as_json() | {"true_label": prediction.sample.label, "members": labels})
        # An exported file cannot run a member that an early exit skips, and a member is scored only on every image.
        for name in self.metadata.member_names:
            if not all(name in labels for labels in member_labels):
                for labels in member_labels:
                    labels.pop(name, None)
        return records

    def _check_labels(self, samples: list[Sample]) -> list[str]:
        """Raise if the model knows none of the labels, and otherwise return a warning for those it does not know."""
        labels = {sample.label for sample in samples}
        unknown_labels = sorted(labels - set(self.categories))
        if len(unknown_labels) == len(labels):
            raise PartnetError(
                f"The model knows none of these classes: {format_list(unknown_labels, ', ')}. "
                f"It knows: {format_list(self.categories, ', ')}."
            )
        message = "The model does not know these classes, so their images count as wrong"
        return [f"{message}: {format_list(unknown_labels, ', ')}."] if unknown_labels else []


def _raise_on_failure[Result](results: Iterable[Result | Failure]) -> Iterator[Result]:
    """Raise for an unreadable image. Leave out detector entries that have no animal, and log their count."""
    skipped_count = 0
    for result in results:
        if not isinstance(result, Failure):
            yield result
        elif result.sample.skip_reason:
            skipped_count += 1
        else:
            raise PhotoError(result.error)
    if skipped_count:
        logger.warning(f"Skipped {skipped_count:,} detector entries that have no animal. keep_going=True yields them.")
