"""Calibration: the ensemble weights, the cascade threshold and the OOD thresholds, from held-out outputs.

The outputs must come from models that saw neither those images nor their groups, in any stage of training.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional

from partnet.models.ood import OODDetector

LOG_SCALE_BOUNDS = math.log(1e-4), math.log(30)
MIXING_WEIGHTS = (0.0, 0.2, 0.35, 0.5, 0.65, 0.8)  # Of a member that joins others. PartNet always keeps a vote.
CASCADE_FRACTION_STEP = 0.025
# The second stage nearly doubles an image's time. It runs where it lowers the image's Brier score by this much.
MIN_CASCADE_GAIN = 0.03
MAX_CASCADE_THRESHOLD = 0.95
OOD_QUANTILES = (0.97, 0.995)  # Of the held-out images' angular and Mahalanobis distances


class Calibration(NamedTuple):
    member_weights: Tensor  # (2, M): for confident images, and for those that take the second cascade stage
    cascade_threshold: float

    def compute_probabilities(self, member_logits: Tensor) -> Tensor:
        """(n, C), as the network gives them from (n, M, C) `member_logits`."""
        first, second = torch.einsum("nmc,sm->snc", member_logits, self.member_weights).softmax(dim=2)
        return torch.where(first.amax(dim=1, keepdim=True) < self.cascade_threshold, second, first)


def compute_held_out_loss(logits: Tensor, labels: Tensor) -> float:
    """The mean log loss, as if one more image had been wrong.

    That is Platt's correction: without it, a few images that are all correct would justify certainty.
    """
    log_probabilities = logits.log_softmax(dim=1).gather(1, labels[:, None]).clamp(math.log(1e-7), -1e-7)
    error_rate = 1 / (len(labels) + 2)
    return -float(((1 - error_rate) * log_probabilities + error_rate * (-log_probabilities.expm1()).log()).mean())


def fit_logit_scale(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """Temperature scaling: the factor for (n, C) `logits` that gives the lowest loss, and that loss."""

    def compute_loss(log_scale: float) -> float:
        return compute_held_out_loss(math.exp(log_scale) * logits, labels)

    # The loss is flat where it saturates, so a coarse grid brackets the minimum first.
    grid, step = np.linspace(*LOG_SCALE_BOUNDS, 12, retstep=True)
    start = min(grid.tolist(), key=compute_loss)
    result = minimize_scalar(compute_loss, bounds=(start - step, start + step), options={"xatol": 0.01})
    return math.exp(result.x), float(result.fun)


def calibrate_members(member_logits: Tensor, labels: Tensor, max_cascade_fraction: float | None) -> Calibration:
    """Fit to held-out (n, M, C) `member_logits`. With a `max_cascade_fraction`, the last member is the second stage."""
    member_count = member_logits.shape[1]
    first_stage_count = member_count - (max_cascade_fraction is not None)
    first_weights = _fit_member_weights(member_logits, labels, first_stage_count)
    calibration = Calibration(first_weights.repeat(2, 1), 0.0)
    if not max_cascade_fraction:
        return calibration
    member_weights = torch.stack([first_weights, _fit_member_weights(member_logits, labels, member_count)])
    if member_weights[1, -1] == 0:
        return calibration

    probabilities = torch.einsum("nmc,sm->snc", member_logits, member_weights).softmax(dim=2)
    brier_scores = (probabilities - functional.one_hot(labels, probabilities.shape[2])).square().sum(dim=2)
    gains, confidences = brier_scores[0] - brier_scores[1] - MIN_CASCADE_GAIN, probabilities[0].amax(dim=1)
    fractions = torch.linspace(0, max_cascade_fraction, math.ceil(max_cascade_fraction / CASCADE_FRACTION_STEP) + 1)
    thresholds = [0.0, *confidences.quantile(fractions[1:]).clamp(max=MAX_CASCADE_THRESHOLD).tolist()]
    threshold = max(thresholds, key=lambda threshold: float(gains[confidences < threshold].sum()))
    return Calibration(member_weights, threshold)


def get_default_calibration(member_count: int, max_cascade_fraction: float | None) -> Calibration:
    """Equal weights, for when no image can be held out."""
    member_weights = torch.ones(2, member_count)
    if max_cascade_fraction is not None:
        member_weights[0, -1] = 0
    threshold = MAX_CASCADE_THRESHOLD if max_cascade_fraction else 0.0
    return Calibration(functional.normalize(member_weights, p=1), threshold)


def _fit_member_weights(member_logits: Tensor, labels: Tensor, used_count: int) -> Tensor:
    """(M,) weights for the first `used_count` members, including the temperature."""

    def evaluate(mixing_weights: tuple[float, ...]) -> tuple[float, Tensor]:
        weights = torch.zeros(member_logits.shape[1])
        for index, weight in enumerate([1.0, *mixing_weights]):
            weights *= 1 - weight
            weights[index] = weight
        scale, loss = fit_logit_scale(torch.einsum("nmc,m->nc", member_logits, weights), labels)
        return loss, scale * weights

    return min(map(evaluate, product(MIXING_WEIGHTS, repeat=used_count - 1)), key=lambda result: result[0])[1]


def calibrate_ood_detector(detector: OODDetector, distances: Tensor) -> None:
    """Set the thresholds from the (n, 2) angular and Mahalanobis distances of held-out images."""
    medians = distances.median(dim=0).values
    # One standard error more, since marking too many known images costs more trust than marking too few.
    levels = [min(1.0, level + math.sqrt(level * (1 - level) / len(distances))) for level in OOD_QUANTILES]
    quantiles = torch.stack([column.quantile(level) for column, level in zip(distances.T, levels, strict=True)])
    # Few images understate the tail, and two classes leave the angle nothing to measure.
    margins = (quantiles - medians) * (1 + 10 / len(distances))
    detector.medians.copy_(medians)
    detector.thresholds.copy_(medians + margins.maximum(torch.tensor([0.1, 0.1 * float(medians[1]) + 1e-3])))
