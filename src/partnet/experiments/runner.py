"""Running a study. Its arms share stages through the cache, which also lets an interrupted study resume."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from partnet.config.keys import flatten_tables
from partnet.config.loading import load_recipe
from partnet.config.unused_keys import find_unmet_requirement
from partnet.data.groups import index_samples
from partnet.data.samples import Dataset
from partnet.data.sources import PathArgument, Reading, read_dataset
from partnet.errors import PartnetError
from partnet.experiments.catalog import Study, find_study
from partnet.experiments.cost import estimate_seconds
from partnet.experiments.figures import draw_figure, select_figure_samples
from partnet.experiments.results import format_markdown_table
from partnet.experiments.tables import ArmRecipes, run_table
from partnet.inference.drawing import encode_jpeg
from partnet.output_files import check_output, write_output, write_output_text
from partnet.torch_backend.device import select_device_config
from partnet.training import distributed
from partnet.training.loop import format_duration
from partnet.training.pipeline import train

logger = logging.getLogger(__name__)

# The published results train on every image outside the test split.
PUBLISHED_SPLITS = {"descent.validation": 0.0}


def reproduce(
    table: str,
    data: PathArgument | Sequence[PathArgument],
    output: PathArgument,
    *,
    recipe: PathArgument | None = None,
    settings: Mapping[str, Any] | None = None,
    seeds: int = 1,
    estimate: bool = False,
    overwrite: bool = False,
    device: str | None = None,
) -> str:
    """Run one of the paper's tables or figures, write Markdown and JSON files, and return the Markdown.

    Args:
        table: "II" to "XI", or "6" or "7" for a figure.
        data: one or more data sets that have a test split.
        output: the directory for the results.
        recipe: replaces the paper's recipe in every arm.
        settings: overrides recipe keys, except those that the study varies.
        seeds: the number of seeds for each arm.
        estimate: only return the projected duration on this device.
        overwrite: replace result files that were edited, or that partnet did not write.
    """
    if seeds < 1:
        raise PartnetError(f"seeds is {seeds}, and it must be at least 1.")
    study, device_config = find_study(table), select_device_config(device)
    arm_recipes = _load_arm_recipes(study, recipe, flatten_tables(settings or {}), 1 if study.is_figure else seeds)
    data_paths = [Path(path).expanduser() for path in ([data] if isinstance(data, str | os.PathLike) else data)]
    stem = Path(output).expanduser() / study.title.lower().replace(" ", "-")
    json_path, markdown_path = stem.with_suffix(".json"), stem.with_suffix(".md")
    figure_paths = [stem.with_name(f"{stem.name}-{index + 1}.jpg") for index in range(len(data_paths))]
    for path in [] if estimate else [json_path, markdown_path, *figure_paths * study.is_figure]:
        check_output(path, overwrite=overwrite)
    datasets = list(map(_read_study_dataset, data_paths))

    all_recipes = [one for recipes in arm_recipes.values() for one in recipes]
    seconds = sum(estimate_seconds(all_recipes, *_count_dataset(dataset), device_config) for dataset in datasets)
    duration = format_duration(seconds)
    cost = f"{study.title} takes roughly {duration} on this {device_config.device.type.upper()}, less what is cached."
    if estimate:
        return cost
    logger.info(f"{cost} Ctrl-C stops it, and the same command resumes it.")

    sections, results = [f"# {study.title}. {study.question}"], []
    with distributed.join_process_group(device_config.device):
        writes_results = distributed.get_rank() == 0
        for data_path, dataset, figure_path in zip(data_paths, datasets, figure_paths, strict=True):
            test_set = index_samples(dataset.get_test_samples())
            training_count, test_count, class_count = _count_dataset(dataset)
            sections.append(f"## {data_path.name}: {training_count:,} training and {test_count:,} test images")
            result: dict[str, Any] = {"data": data_path.name, "categories": class_count}
            result |= {"training_photos": training_count, "test_photos": test_count}
            if study.is_figure:
                model = train(dataset, recipe=all_recipes[0], device=device)
                samples = select_figure_samples(study, model, test_set)
                result["photos"] = [f"{sample.label}/{sample.path.name}" for sample in samples]
                if samples and writes_results:
                    with write_output(figure_path, overwrite=overwrite) as temporary_path:
                        temporary_path.write_bytes(encode_jpeg(draw_figure(model, samples)))
                sections.append(f"![{study.question}]({figure_path.name})" if samples else "No image is misclassified.")
            else:
                rows = run_table(study, arm_recipes, dataset, test_set, device)
                result["rows"] = list(map(asdict, rows))
                sections.append(format_markdown_table(rows))
            results.append(result)

    seed_values = [one.seed for one in next(iter(arm_recipes.values()))]
    overrides = ", ".join(f"`{key}={json.dumps(value)}`" for key, value in (settings or {}).items()) or "none"
    sections.append(f"Recipe: `{recipe or study.recipe}`. Changes: {overrides}. Seeds: {seed_values}.")
    recipe_values = {arm: recipes[0].model_dump(mode="json") for arm, recipes in arm_recipes.items()}
    document = {"study": study.title, "seeds": seed_values, "results": results, "recipes": recipe_values}
    markdown = "\n\n".join(sections)
    if writes_results:
        write_output_text(json_path, json.dumps(document, indent=1) + "\n", overwrite=overwrite)
        write_output_text(markdown_path, markdown + "\n", overwrite=overwrite)
    return markdown


def _read_study_dataset(path: Path) -> Dataset:
    dataset = read_dataset(path, Reading())
    if dataset.test_split is None:
        raise PartnetError(f"{path}: a study needs a test split, and this data has none.")
    return dataset


def _count_dataset(dataset: Dataset) -> tuple[int, int, int]:
    """Return the numbers of training images, test images and classes."""
    return len(dataset.get_training_samples()), len(dataset.get_test_samples()), len(dataset.class_names)


def _load_arm_recipes(study: Study, recipe: PathArgument | None, settings: dict[str, Any], seeds: int) -> ArmRecipes:
    """`settings` take precedence over an arm's overrides, except on the keys that the study varies."""
    keys = {key for arm in study.arms for key in arm.overrides}
    varied_keys = {key for key in keys if len({str(arm.overrides.get(key)) for arm in study.arms}) > 1}
    if study.name == "II":  # Its proposer is a fixed condition, which the image-level arm merely does not use.
        varied_keys.remove("network.proposer")
    arm_recipes = {}
    for arm in study.arms:
        if recipe and arm.recipe:
            continue  # This arm differs only in its recipe, which `recipe` replaces.
        name = recipe or arm.recipe or study.recipe
        varied = {key: value for key, value in arm.overrides.items() if key in varied_keys}
        first = load_recipe(name, PUBLISHED_SPLITS | arm.overrides | settings | varied, allow_unused=True)
        if first.method == "solve" and "partnet.svb" in varied_keys:
            raise PartnetError("SVB runs between epochs, and method = 'solve' has none. Choose another recipe.")
        arm_recipes[arm.name] = [first.model_copy(update={"seed": first.seed + offset}) for offset in range(seeds)]
    for key in settings:
        if not any(find_unmet_requirement(key, recipes[0]) is None for recipes in arm_recipes.values()):
            raise PartnetError(f"No arm of {study.title} reads the key '{key}' with this recipe. Remove the setting.")
    return arm_recipes
