"""`partnet.train`: from labelled images and a recipe to a saved model."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch

from partnet.cache import check_free_space
from partnet.config.architecture import Architecture
from partnet.config.loading import load_recipe
from partnet.config.recipe import Recipe
from partnet.data.class_lists import read_taxonomy
from partnet.data.groups import IndexedDataset, index_samples
from partnet.data.resizing import load_resized_image
from partnet.data.samples import Dataset, Sample
from partnet.data.sources import DataSource, PathArgument, Reading, read_dataset
from partnet.data.validation import find_similar_names, format_class_counts
from partnet.errors import PartnetError, format_list
from partnet.inference.examples import Examples
from partnet.inference.model import Model
from partnet.loading import create_model
from partnet.models.backbones import create_backbone, create_backbones, inspect_backbone
from partnet.models.box_ops import get_full_box
from partnet.models.build import build_network
from partnet.models.proposal_filter import FILTER_BACKBONE, ProposalFilter
from partnet.output_files import check_output
from partnet.serialization.directory import check_model_target
from partnet.serialization.metadata import EXAMPLES_FILE
from partnet.torch_backend.backend import TorchBackend
from partnet.torch_backend.checkpoint import serialize_model
from partnet.torch_backend.device import DeviceConfig, select_device_config
from partnet.training import distributed
from partnet.training.closed_form_trainer import ClosedFormTrainer
from partnet.training.feature_store import FeatureStore
from partnet.training.finetune_trainer import FinetuneTrainer
from partnet.training.gradient_trainer import GradientTrainer
from partnet.training.learning_curve import compute_learning_curve
from partnet.training.provenance import TrainingResult, add_provenance
from partnet.training.suspects import log_suspects, rank_suspects, write_suspects

logger = logging.getLogger(__name__)

MAX_CLASSES = 20_000
FILTER_IMAGE_COUNT = 256


def train(
    data: DataSource,
    output: PathArgument | None = None,
    *,
    recipe: PathArgument | Recipe = "default",
    settings: Mapping[str, Any] | None = None,
    backbone: str | None = None,
    image_size: int | None = None,
    epochs: int | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    overwrite: bool = False,
    reading: Reading = Reading(),
    group: str | None = None,
    skip_unreadable: bool = False,
    taxonomy: PathArgument | None = None,
    suspects: PathArgument | None = None,
    keep_examples: bool = False,
    device: str | None = None,
) -> Model:
    """Train a model, and save it in the directory `output` if that is given.

    Args:
        data: a directory, a manifest, an official data set, a DataFrame, (image, label) pairs, or a list of these.
        recipe: a built-in recipe's name, or a TOML file.
        settings: recipe values by key, such as `{"network.detectors": 5}`.
        backbone, image_size, epochs, learning_rate, batch_size: shorthand for recipe keys.
        overwrite: replace an existing model, or a `suspects` file that was edited.
        group: the manifest column, such as a site, whose images are held out together.
        skip_unreadable: log and skip the images that cannot be decoded, instead of raising `PhotoError`.
        taxonomy: a CSV file with the class in its first column, and ever coarser ranks in the others.
        suspects: a CSV file to write, ranking the images by how likely their label is wrong.
        keep_examples: store crops of some training images' parts in the model, for explanations.
    """
    # Everything that can be rejected is checked before the first image is decoded.
    shorthands = {
        "backbone": backbone,
        "image_size": image_size,
        "epochs": epochs,
        "learning_rate": learning_rate,
        "batch_size": batch_size,
    }
    recipe = _resolve_recipe(recipe, settings, {name: value for name, value in shorthands.items() if value is not None})
    output_directory = None if output is None else Path(output).expanduser()
    if output_directory:
        check_model_target(output_directory, overwrite)
    suspects_path = _check_suspects_path(suspects, recipe, output_directory, [data, taxonomy], overwrite)
    if keep_examples and not (recipe.network.needs_streams and not recipe.network.degenerate):
        raise PartnetError("--keep-examples stores crops of parts, and this recipe has no part detectors.")
    device_config = select_device_config(device, recipe.precision)
    dataset = read_dataset(data, reading)
    class_names = _get_class_names(dataset.get_training_samples(), data)
    class_taxonomy = read_taxonomy(Path(taxonomy).expanduser(), class_names) if taxonomy else None
    check_free_space(0)

    with distributed.join_process_group(device_config.device), torch.random.fork_rng(devices=[]):
        backend = build_backend(recipe, len(class_names), device_config)
        indexed = index_samples(dataset.get_training_samples(), group, skip_unreadable=skip_unreadable)
        if lost_classes := sorted(set(class_names) - {sample.label for sample in indexed.samples}):
            raise PartnetError(
                f"These classes have no readable image: {format_list(lost_classes, ', ')}. "
                "Replace their images, or remove them from the data."
            )
        _log_data_usage(dataset, indexed, recipe, backend.device_config)

        backend, result = _run_trainer(backend, indexed, class_names, recipe)

        stored = serialize_model(backend, class_names, indexed, result.held_out, recipe, class_taxonomy)
        stored = replace(add_provenance(stored, recipe, indexed, result), path=output_directory)
        model = create_model(stored, replace(backend, device_config=device_config))
        if keep_examples:
            examples = Examples(model, Dataset(indexed.samples)).serialize()
            model = replace(model, stored=stored.add_files({EXAMPLES_FILE: examples}))
        if distributed.get_rank() == 0:
            if output_directory:
                model.save(output_directory, overwrite=overwrite)
            log_suspects(result.ranking)
            if suspects_path:
                write_suspects(suspects_path, result.ranking, overwrite)
    return model


def build_backend(recipe: Recipe, class_count: int, device_config: DeviceConfig) -> TorchBackend:
    """Build the recipe's untrained network on the device, downloading its backbones if they are not cached."""
    torch.manual_seed(recipe.seed)
    network, is_closed_form = recipe.network, recipe.method == "solve"
    backbones = create_backbones(network, recipe.pretrained)
    ensemble = build_network(
        network,
        backbones,
        class_count,
        attention_pooling=is_closed_form,
        detects_ood=is_closed_form,
        dropout=recipe.partnet.dropout,
    )
    proposal_filter = None
    if network.proposer == "filtered-selective-search":
        proposal_filter = ProposalFilter(create_backbone(FILTER_BACKBONE, pretrained=True).model)
    return TorchBackend(
        network,
        [backbone.spec for backbone in backbones],
        ensemble,
        proposal_filter,
        device_config if is_closed_form else device_config.for_gradients(),
    )


def _resolve_recipe(
    recipe: PathArgument | Recipe, settings: Mapping[str, Any] | None, shorthands: dict[str, Any]
) -> Recipe:
    if not isinstance(recipe, Recipe):
        return load_recipe(recipe, settings, shorthands=shorthands, inspect_backbone=inspect_backbone)
    if keys := [*(settings or {}), *shorthands]:
        raise PartnetError(
            f"{', '.join(keys)} would have no effect, because a Recipe object is used as it is. "
            "Pass a recipe's name or file instead."
        )
    return recipe


def _check_suspects_path(
    suspects: PathArgument | None, recipe: Recipe, output_directory: Path | None, inputs: list[Any], overwrite: bool
) -> Path | None:
    if suspects is None:
        return None
    if recipe.method != "solve":
        raise PartnetError(
            "--suspects needs a cross-validated prediction for every image, which only a recipe with method='solve' "
            "gives. Run it with --recipe default."
        )
    path = check_output(suspects, overwrite=overwrite, suffixes=[".csv"], inputs=_get_paths(inputs))
    if output_directory and path.resolve().is_relative_to(output_directory.resolve()):
        raise PartnetError(f"{path}: the model directory holds only the model. Write the suspects outside it.")
    return path


def _get_paths(sources: Any) -> list[Path]:
    if isinstance(sources, list | tuple):
        return [path for source in sources for path in _get_paths(source)]
    return [Path(sources)] if isinstance(sources, str | Path) else []


def _get_class_names(samples: list[Sample], data: Any) -> list[str]:
    class_names = sorted({sample.label for sample in samples})
    source = data if isinstance(data, str | Path) else "The data"
    if len(class_names) < 2:
        found = f"only one class, '{class_names[0]}'" if class_names else "only test images"
        raise PartnetError(f"{source}: it has {found}. Training needs at least two classes.")
    if len(class_names) > MAX_CLASSES:
        raise PartnetError(
            f"{source}: it has {len(class_names):,} classes, and the limit is {MAX_CLASSES:,}. "
            "Check that the labels are not the images' own names."
        )
    if invalid_names := [name for name in class_names if name != name.encode(errors="replace").decode()]:
        raise PartnetError(f"{source}: the class name '{invalid_names[0]}' is not valid UTF-8. Rename it.")
    return class_names


def _log_data_usage(dataset: Dataset, indexed: IndexedDataset, recipe: Recipe, device_config: DeviceConfig) -> None:
    class_counts = Counter(sample.label for sample in indexed.samples)
    logger.info(
        f"Training on {len(indexed.samples):,} images of {len(class_counts):,} classes "
        f"({device_config.device}, {device_config.precision})."
    )
    logger.info(format_class_counts(class_counts))
    validation_count = sum(sample.split == "validation" for sample in indexed.samples)
    # The trainers that tune a backbone log what they do with this split.
    if validation_count and recipe.method == "solve" and not recipe.finetune.enabled:
        logger.info(
            f"The {validation_count:,} images of the validation split are trained on too, "
            "because this recipe cross-validates."
        )
    if dataset.test_split:
        logger.info(
            f"The {len(dataset.get_test_samples()):,} images of the {dataset.test_split} split are not read: "
            "'partnet evaluate' scores them."
        )
    logger.info(f"Grouped by {indexed.grouped_by}: {len(np.unique(indexed.groups)):,} groups.")
    for names in find_similar_names(class_counts):
        logger.warning(f"These are separate classes, though their names are nearly the same: {names}.")


def _run_trainer(
    backend: TorchBackend, dataset: IndexedDataset, class_names: list[str], recipe: Recipe
) -> tuple[TorchBackend, TrainingResult]:
    """Return the trained network, which has another architecture than `backend` if training chose its view."""
    class_indices = {name: index for index, name in enumerate(class_names)}
    labels = np.array([class_indices[sample.label] for sample in dataset.samples], np.int64)
    if backend.proposal_filter:
        _fit_proposal_filter(backend, backend.proposal_filter, dataset.samples)
    store = FeatureStore(backend, dataset)
    if recipe.method == "descend":
        return backend, GradientTrainer(store, labels, recipe).train()

    def build_variant(network: Architecture) -> TorchBackend:
        variant = build_backend(recipe.model_copy(update={"network": network}), len(class_names), backend.device_config)
        return replace(variant, proposal_filter=backend.proposal_filter)

    if recipe.finetune.enabled:
        solution, frozen, history = FinetuneTrainer(store, labels, recipe, build_variant).train()
    else:
        solution = frozen = ClosedFormTrainer(store, labels, recipe, build_variant).train()
        history = []
    if solution.held_out is None:
        logger.warning("There are too few images or groups to hold any out, so there is no estimate or calibration.")
    elif solution.held_out.interval[0] <= 100 / len(class_names):
        logger.warning("On held-out images the model may be no better than chance. Check the labels, or add images.")
    ranking = rank_suspects(dataset.samples, class_names, labels, frozen.label_scores, frozen.predictions)
    curve = compute_learning_curve(frozen.embeddings, labels, frozen.folds, frozen.groups)
    return solution.backend, TrainingResult(solution.held_out, history, ranking=ranking, learning_curve=curve)


@torch.no_grad()
def _fit_proposal_filter(backend: TorchBackend, proposal_filter: ProposalFilter, samples: list[Sample]) -> None:
    """Select the ImageNet classes that an evenly spaced subset of the training images shows."""
    probabilities = []
    for batch in batched(samples[:: max(1, len(samples) // FILTER_IMAGE_COUNT)], 8):
        resized_images = [load_resized_image(sample, backend.architecture.canvas) for sample in batch]
        images = backend.to_device(backend.collate(resized_images))
        probabilities.append(proposal_filter.classify_boxes(images, get_full_box(images.image_sizes)[:, None])[:, 0])
    proposal_filter.select_classes(torch.cat(probabilities).mean(dim=0))
