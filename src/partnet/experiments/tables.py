"""Training and scoring the arms of a table."""

import logging

import numpy as np
import torch

from partnet.cache import compute_cache_key
from partnet.config.recipe import Recipe
from partnet.data.groups import IndexedDataset
from partnet.data.samples import Dataset
from partnet.experiments.catalog import Study
from partnet.experiments.results import ResultRow, compare_arms
from partnet.inference.model import Model
from partnet.inference.prediction import Prediction
from partnet.training.feature_cache import get_stage_path, read_entry, write_entry
from partnet.training.loop import ConvergenceError
from partnet.training.pipeline import train

logger = logging.getLogger(__name__)

type ArmRecipes = dict[str, list[Recipe]]  # For each arm, one recipe per seed.

ENSEMBLE, IMAGE_MODEL, PART_MODELS, IMAGE_AND_PART_MODELS = "all", "image", "part models", "image + part models"


def run_table(
    study: Study, arm_recipes: ArmRecipes, dataset: Dataset, test_set: IndexedDataset, device: str | None
) -> list[ResultRow]:
    labels = np.array([sample.label for sample in test_set.samples])
    correct: dict[str, np.ndarray | None] = {}
    comparisons: list[tuple[str, str | None]] = []
    baselines = {arm.name: arm.baseline for arm in study.arms}
    for arm, recipes in arm_recipes.items():
        runs = []
        try:
            for recipe in recipes:
                logger.info(f"{study.title}: {arm}, seed {recipe.seed}")
                predicted_labels = _predict_labels(train(dataset, recipe=recipe, device=device), test_set)
                runs.append({name: predicted == labels for name, predicted in predicted_labels.items()})
        except ConvergenceError as error:
            logger.warning(str(error))
            correct[arm] = None
            comparisons.append((arm, baselines[arm]))
            continue
        for name in runs[0] if study.scores_members else [ENSEMBLE]:
            row_name = arm if name == ENSEMBLE else name
            correct[row_name] = np.stack([run[name] for run in runs])
            member_baseline = IMAGE_MODEL if IMAGE_MODEL in runs[0] and name != IMAGE_MODEL else None
            comparisons.append((row_name, member_baseline if study.scores_members else baselines[arm]))
        if IMAGE_AND_PART_MODELS in correct:
            comparisons.append((arm, IMAGE_AND_PART_MODELS))
    return compare_arms(correct, comparisons, test_set.groups, len(dataset.class_names))


def _predict_labels(model: Model, test_set: IndexedDataset) -> dict[str, np.ndarray]:
    """Return the float32 labels of each member, of the paper's combinations of members, and of the ensemble."""
    path = get_stage_path(compute_cache_key("test probabilities", model.id, test_set.digests))
    probabilities = read_entry(path)
    if probabilities is None:
        predictions = list(model.to_float32().predict_samples(test_set.samples))
        rows = {name: [one.member_probabilities[name] for one in predictions] for name in _get_members(predictions)}
        rows[ENSEMBLE] = [np.array([one.probabilities[name] for name in model.categories]) for one in predictions]
        # An entry does not keep the order of its keys.
        probabilities = {
            f"{index:03d} {name}": torch.from_numpy(np.stack(values))
            for index, (name, values) in enumerate(rows.items())
        }
        write_entry(path, probabilities)
    scores = {key.partition(" ")[2]: probabilities[key].numpy() for key in sorted(probabilities)}
    ensemble_scores = scores.pop(ENSEMBLE)
    if part_scores := [value for name, value in scores.items() if name.startswith("part model")]:
        scores[PART_MODELS] = np.sum(part_scores, axis=0)
        if IMAGE_MODEL in scores:
            scores[IMAGE_AND_PART_MODELS] = scores[IMAGE_MODEL] + scores[PART_MODELS]
    scores[ENSEMBLE] = ensemble_scores
    return {name: np.array(model.categories)[value.argmax(axis=1)] for name, value in scores.items()}


def _get_members(predictions: list[Prediction]) -> list[str]:
    """Return the members that ran on every image. A cascade stage runs on some only."""
    members = predictions[0].member_probabilities
    return [name for name in members if all(name in one.member_probabilities for one in predictions)]
