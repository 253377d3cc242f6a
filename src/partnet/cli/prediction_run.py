"""The body of `partnet predict`: check every destination, run the job, then write each output."""

import io
import logging
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

from partnet.data.formats import DRAWING_SUFFIX
from partnet.data.samples import Sample
from partnet.data.sources import Reading, estimate_sample_count, read_inputs
from partnet.delivery.counts import DEFAULT_EVENT_GAP_MINUTES, check_countable, count_predictions
from partnet.delivery.megadetector import MegaDetectorWriter
from partnet.delivery.sidecars import write_sidecars
from partnet.delivery.sorting import check_sort_directory, sort_images
from partnet.delivery.tables import OUTPUT_SUFFIXES
from partnet.errors import PartnetError
from partnet.evaluation.scoring import Record
from partnet.inference.decisions import DecisionRule
from partnet.inference.drawing import encode_jpeg
from partnet.inference.image_outputs import ImageOutputs, Renderer
from partnet.inference.job import CHUNK_SIZE, PredictionJob
from partnet.inference.journal import Journal
from partnet.inference.model import Model
from partnet.inference.observations import check_observation_names, pool_observations
from partnet.inference.spool import RecordSpool
from partnet.inference.writers import format_cell, tabulate_records, write_csv, write_records, write_rows
from partnet.output_files import check_output
from partnet.progress import escape_control_characters, track_progress

logger = logging.getLogger(__name__)

MAX_SPOOL_MEMORY_BYTES = 64 * 2**20


@dataclass(frozen=True, kw_only=True)
class Destinations:
    """The options of `partnet predict` that say what to write."""

    output: Path | None
    per: str | None
    draw: Path | None
    heatmap: bool
    explain: Path | None
    examples: Path | None
    sort: Path | None
    link: bool
    counts: Path | None
    by: str
    event_gap: float | None
    xmp: bool
    overwrite: bool

    @property
    def is_json(self) -> bool:
        return self.output is not None and self.output.suffix.lower() == ".json"

    def check(self, images: list[Path], other_inputs: list[Path | None]) -> None:
        for option, is_given, requirement, is_met in (
            ("--heatmap", self.heatmap, "--draw DIR", self.draw),
            ("--examples", self.examples, "--explain DIR", self.explain),
            ("--link", self.link, "--sort DIR", self.sort),
            ("--by", self.by, "--counts OUT.csv", self.counts),
            ("--event-gap", self.event_gap is not None, "--counts OUT.csv", self.counts),
        ):
            if is_given and not is_met:
                raise PartnetError(f"{option} has no effect without {requirement}. Add that, or remove {option}.")
        if self.per and self.is_json:
            raise PartnetError(f"{self.output}: that format has one entry per image. With --per, use .csv or .jsonl.")
        paths = [path.resolve() for path in (self.output, self.counts) if path]
        directories = [path.resolve() for path in (self.draw, self.explain, self.sort) if path]
        for path in paths:
            if paths.count(path) > 1 or any(directory.is_relative_to(path) for directory in directories):
                raise PartnetError(f"{path}: two outputs have this path. Give each its own.")
        inputs = [*images, *other_inputs, self.examples]
        for output, suffixes in ((self.output, OUTPUT_SUFFIXES), (self.counts, (".csv",))):
            if output:
                check_output(output, overwrite=self.overwrite, suffixes=suffixes, inputs=inputs)
        if self.sort:
            check_sort_directory(self.sort, images)


def run_prediction(
    model: Model, images: list[Path], reading: Reading, rule: DecisionRule, destinations: Destinations
) -> tuple[int, list[str]]:
    """Return the number of samples, and a message for each that could not be read."""
    samples: Iterable[Sample] = _check_samples(read_inputs(images, reading), destinations)
    image_outputs = None
    if renderers := _build_renderers(model, reading, destinations):
        samples = list(samples)  # The file names depend on all the paths.
        image_outputs = ImageOutputs(samples, renderers, destinations.overwrite)
    json_writer = MegaDetectorWriter(rule.class_names, f"partnet {model.id}") if destinations.is_json else None
    journal = Journal(_describe_job(model, rule, destinations))
    job = PredictionJob(model, rule, journal, image_outputs, keep_probabilities=bool(destinations.per))
    is_complete = False

    with ExitStack() as stack:
        stack.callback(lambda: journal.close(delete=is_complete))
        records, errors, tally = _open_spool(stack, destinations.output), [], Counter[str]()
        with track_progress("Predicting", estimate_sample_count(images, reading)) as advance:
            for sample, record in job.run(samples):
                records.append(record)
                if json_writer:
                    json_writer.add(record, sample.detector_result)
                if "error" in record:
                    errors.append(record["error"])
                elif "skipped" in record:
                    tally[f"skipped as {record['skipped']}"] += 1
                else:
                    tally.update(["predicted", "of them need review"] if record["needs_review"] else ["predicted"])
                advance(1)
        _log_tally(tally, rule)

        table: Iterable[Record] = records
        if destinations.per:
            table = pooled = _open_spool(stack, destinations.output)
            for record in pool_observations(records, destinations.per, rule):
                pooled.append(record)
        output, has_results = destinations.output, len(errors) < len(records)
        if output is None:
            _print_csv(table)
        elif output.exists() and not has_results:
            logger.warning(f"{output} is unchanged, because no image could be read.")
        else:
            if json_writer:
                json_writer.write(output, _find_image_root(images, reading), overwrite=destinations.overwrite)
            else:
                write_records(output, table, overwrite=destinations.overwrite)
            logger.info(f"Saved {output}.")
        if has_results:
            _deliver_records(records, destinations)
        is_complete = True
        return len(records), errors


def _check_samples(samples: Iterable[Sample], destinations: Destinations) -> Iterator[Sample]:
    """Check the manifest cells that the outputs need, a chunk at a time, before the chunk is predicted."""
    for chunk in batched(samples, CHUNK_SIZE):
        if destinations.per:
            check_observation_names(list(chunk), destinations.per)
        if destinations.counts:
            check_countable(chunk, destinations.by)
        yield from chunk


def _build_renderers(model: Model, reading: Reading, destinations: Destinations) -> list[Renderer]:
    renderers = []
    if destinations.draw:
        heatmap = destinations.heatmap
        renderers.append(
            Renderer(destinations.draw, DRAWING_SUFFIX, lambda item: encode_jpeg(item.draw(heatmap=heatmap)))
        )
    if destinations.explain:
        from partnet.reports.explanation import Explainer

        explainer = Explainer(model, destinations.examples, reading=replace(reading, boxes=None))
        renderers.append(
            Renderer(
                destinations.explain,
                ".html",
                lambda item: explainer.explain(item).render_page().encode(errors="backslashreplace"),
            )
        )
    return renderers


def _describe_job(model: Model, rule: DecisionRule, destinations: Destinations) -> list[Any]:
    """List what a journal's records and their files depend on, apart from the images."""
    paths = destinations.output, destinations.draw, destinations.explain, destinations.examples
    decisions = list(rule.class_names), rule.min_confidence, rule.taxonomy and vars(rule.taxonomy)
    flags = bool(destinations.per), destinations.heatmap
    return [model.id, model.precision, [path and str(path.resolve()) for path in paths], decisions, flags]


def _open_spool(stack: ExitStack, output: Path | None) -> RecordSpool:
    """Spill beside the output, because the system's temporary directory may be in memory."""
    directory = next(str(parent) for parent in output.resolve().parents if parent.exists()) if output else None
    return RecordSpool(stack.enter_context(tempfile.SpooledTemporaryFile(MAX_SPOOL_MEMORY_BYTES, dir=directory)))


def _log_tally(tally: Counter[str], rule: DecisionRule) -> None:
    if tally:
        logger.info(f"Images: {', '.join(f'{tally[name]:,} {name}' for name in sorted(tally, key=_rank_tally))}.")
    if rule.min_confidence is not None:
        logger.info(f"An image needs review if it is unfamiliar or its confidence is below {rule.min_confidence:.3f}.")


def _rank_tally(name: str) -> tuple[bool, str]:
    return name != "predicted", name


def _print_csv(records: Iterable[Record]) -> None:
    def format_value(value: Any) -> Any:
        cell = format_cell(value)
        return escape_control_characters(cell) if isinstance(cell, str) else cell

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(newline="")  # The csv module writes its own line terminators.
    write_csv(sys.stdout, *tabulate_records(records), format_value)


def _find_image_root(images: list[Path], reading: Reading) -> Path:
    """Return the directory that a Timelapse project of these inputs would have as its root."""
    if reading.root:
        return Path(reading.root).expanduser()
    directories = [os.path.abspath(path if path.is_dir() else path.parent) for path in images]
    is_one_drive = len({Path(directory).drive for directory in directories}) == 1
    return Path(os.path.commonpath(directories) if is_one_drive else directories[0])


def _deliver_records(records: RecordSpool, destinations: Destinations) -> None:
    if destinations.counts:
        event_gap = DEFAULT_EVENT_GAP_MINUTES if destinations.event_gap is None else destinations.event_gap
        rows = count_predictions(records, destinations.by, event_gap=event_gap)
        write_rows(destinations.counts, list(rows[0]), rows, overwrite=destinations.overwrite)
        logger.info(f"Saved {destinations.counts}.")
    if destinations.sort:
        added_count = sort_images(records, destinations.sort, link=destinations.link)
        logger.info(f"Added {added_count:,} {'links' if destinations.link else 'copies'} to {destinations.sort}.")
    if destinations.xmp:
        logger.info(f"Wrote {write_sidecars(records):,} XMP sidecars.")
