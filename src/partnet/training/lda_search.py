"""Choosing a linear discriminant's hyperparameters by cross-validation."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from partnet.training.calibration import fit_logit_scale
from partnet.training.folds import Folds
from partnet.training.lda import LinearClassifier, Moments, compute_moments, fit_lda

SHRINKAGES = (0.25, 0.5, 0.75)
INTERMEDIATE_WEIGHTS = (0.0, 0.5, 1.0)


@dataclass(frozen=True)
class LDAParameters:
    """The defaults serve when too few images can be held out to choose."""

    layer_dims: Sequence[int]
    shrinkage: float = 0.5
    intermediate_weight: float = 0.5  # Of every layer's feature but the first
    scale: float = 0.05
    loss: float = math.inf  # On held-out images

    def get_layer_weights(self) -> Tensor:
        return torch.tensor([1.0] + [self.intermediate_weight] * (len(self.layer_dims) - 1))

    def fit(self, moments: Moments) -> LinearClassifier:
        feature_weights = self.get_layer_weights().repeat_interleave(torch.tensor(self.layer_dims))
        return fit_lda(moments, self.shrinkage, feature_weights, self.scale)

    def list_alternatives(self) -> list[LDAParameters]:
        weights = INTERMEDIATE_WEIGHTS if len(self.layer_dims) > 1 else [self.intermediate_weight]
        return [replace(self, shrinkage=one, intermediate_weight=other) for one, other in product(SHRINKAGES, weights)]


def search_lda_parameters(candidates: Iterable[LDAParameters], features: Tensor, folds: Folds) -> LDAParameters:
    """Return the candidate with the lowest held-out loss, with that `loss` and the `scale` that gives it.

    Args:
        features: (n, K + 1, F), each image's feature under each fold's model.
    """
    held_out = folds.list_held_out()
    moments = {}
    for fold in held_out:
        training_mask = folds.get_training_mask(fold)
        moments[fold] = compute_moments(features[training_mask, fold], folds.labels[training_mask], folds.class_count)
    labels = folds.labels[torch.cat(list(held_out.values()))]

    def evaluate(parameters: LDAParameters) -> LDAParameters:
        unscaled = replace(parameters, scale=1.0)
        logits = [unscaled.fit(moments[fold]).compute_logits(features[rows, fold]) for fold, rows in held_out.items()]
        scale, loss = fit_logit_scale(torch.cat(logits), labels)
        return replace(parameters, scale=scale, loss=loss)

    return min(map(evaluate, candidates), key=lambda parameters: parameters.loss)
