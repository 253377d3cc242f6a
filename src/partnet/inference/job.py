"""A resumable prediction job over a stream of samples."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

from partnet.data.samples import Sample
from partnet.evaluation.scoring import Record
from partnet.inference.decisions import DecisionRule
from partnet.inference.image_outputs import ImageOutputs
from partnet.inference.journal import Journal, compute_sample_key
from partnet.inference.model import Model
from partnet.inference.observations import PROBABILITIES_FIELD, encode_probabilities
from partnet.inference.prediction import Failure, Prediction, describe_sample

logger = logging.getLogger(__name__)

CHUNK_SIZE = 10_000  # Samples in memory at a time.


@dataclass(frozen=True)
class PredictionJob:
    model: Model
    rule: DecisionRule
    journal: Journal
    image_outputs: ImageOutputs | None = None
    keep_probabilities: bool = False  # Add `PROBABILITIES_FIELD` to each record.

    def run(self, samples: Iterable[Sample]) -> Iterator[tuple[Sample, Record]]:
        """Yield each sample with its record, in order. Only those that the journal lacks are predicted."""
        for chunk_index, chunk in enumerate(batched(samples, CHUNK_SIZE)):
            yield from self._run_chunk(chunk, chunk_index * CHUNK_SIZE)

    def _run_chunk(self, samples: Sequence[Sample], start: int) -> Iterator[tuple[Sample, Record]]:
        keys = list(map(compute_sample_key, samples))
        cached = [
            self.journal.read(key) if not self.image_outputs or self.image_outputs.is_complete(index) else None
            for index, key in enumerate(keys, start)
        ]
        if cached_count := sum(map(bool, cached)):
            logger.info(f"Resuming: {cached_count:,} of the next {len(samples):,} images already have a prediction.")
        results = self.model.predict_many(
            [sample for sample, record in zip(samples, cached, strict=True) if not record and not sample.skip_reason],
            keep_going=True,
            min_confidence=self.rule.min_confidence,
            classes=self.rule.class_names,
            taxonomy=self.rule.taxonomy,
        )
        for index, (sample, key, cached_record) in enumerate(zip(samples, keys, cached, strict=True), start):
            if cached_record:
                yield sample, describe_sample(sample) | cached_record
                continue
            result = Failure(sample, sample.skip_reason) if sample.skip_reason else next(results)
            record = result.as_json()
            if isinstance(result, Prediction):
                if self.keep_probabilities:
                    record[PROBABILITIES_FIELD] = encode_probabilities(result.class_probabilities)
                if self.image_outputs:
                    self.image_outputs.write(index, result)
                self.journal.append(key, record)
            yield sample, record
