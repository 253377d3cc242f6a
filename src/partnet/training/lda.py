"""Linear discriminant analysis (LDA) with shrinkage, from running sums, so memory does not grow with the images."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from partnet.models.ood import OODDetector

UNKNOWN_CLASS_LOGIT = -1e4
OOD_SHRINKAGE = 0.5


@dataclass(frozen=True)
class Moments:
    counts: Tensor  # (C,)
    means: Tensor  # (C, F)
    covariance: Tensor  # (F, F), within classes


class RunningMoments:
    def __init__(self, class_count: int, feature_dim: int) -> None:
        self.counts = torch.zeros(class_count)
        self.sums = torch.zeros(class_count, feature_dim)
        self.products = torch.zeros(feature_dim, feature_dim, dtype=torch.float64)

    def add(self, features: Tensor, labels: Tensor) -> None:
        self.counts += labels.bincount(minlength=len(self.counts))
        self.sums.index_add_(0, labels, features)
        self.products += features.T @ features

    def compute(self) -> Moments:
        means = self.sums / self.counts.clamp(min=1)[:, None]
        covariance = (self.products - self.sums.T @ means) / self.counts.sum().clamp(min=1)
        return Moments(self.counts, means, covariance.float())


def compute_moments(features: Tensor, labels: Tensor, class_count: int) -> Moments:
    moments = RunningMoments(class_count, features.shape[1])
    moments.add(features, labels)
    return moments.compute()


@dataclass(frozen=True)
class LinearClassifier:
    weight: Tensor  # (C, F)
    bias: Tensor  # (C,)
    known_mask: Tensor  # (C,), false for a class without training images

    def compute_logits(self, features: Tensor) -> Tensor:
        return torch.where(self.known_mask, features @ self.weight.T + self.bias, UNKNOWN_CLASS_LOGIT)

    @torch.no_grad()
    def copy_to_layer(self, layer: nn.Linear) -> None:
        layer.weight.copy_(self.weight)
        layer.bias.copy_(self.bias)


def fit_lda(moments: Moments, shrinkage: float, feature_weights: Tensor, scale: float = 1.0) -> LinearClassifier:
    """Every class gets the same prior, so that a rare one is not suppressed. The logits sum to 0.

    Args:
        shrinkage: from 0 (the sample covariance) to 1 (the nearest class mean).
        feature_weights: (F,), a factor for each feature value; 0 leaves it out.
        scale: a factor for the logits.
    """
    used_mask, known_mask = feature_weights > 0, moments.counts > 0
    feature_weights = feature_weights[used_mask]
    center = moments.means[known_mask][:, used_mask].mean(dim=0) * feature_weights
    means = moments.means[:, used_mask] * feature_weights - center
    covariance = moments.covariance[used_mask][:, used_mask] * feature_weights * feature_weights[:, None]
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(_shrink_covariance(covariance, shrinkage)))
    directions = means @ inverse
    # The mean of few images is noisy, so it lies too far from new images of its own class.
    noise = (inverse * covariance).sum() / moments.counts.clamp(min=1)
    bias = (noise - (directions * means).sum(dim=1)) / 2 - directions @ center
    weight = torch.zeros_like(moments.means)
    weight[:, used_mask] = directions * feature_weights
    return LinearClassifier(scale * weight, scale * (bias - bias[known_mask].mean()), known_mask)


@torch.no_grad()
def fit_ood_detector(detector: OODDetector, moments: Moments) -> None:
    known_mask = moments.counts > 0
    center = moments.means[known_mask].mean(dim=0)
    # A class without images repeats a known one, which changes no distance to the nearest class.
    means = torch.where(known_mask[:, None], moments.means, moments.means[known_mask][0]) - center
    whitening = torch.linalg.inv(torch.linalg.cholesky(_shrink_covariance(moments.covariance, OOD_SHRINKAGE))).T
    whitened_means = means @ whitening
    # Rotate so that the leading columns span the class means.
    whitening = whitening @ torch.linalg.eigh(whitened_means.T @ whitened_means).eigenvectors.flip(1)
    detector.center.copy_(center)
    detector.whitening.copy_(whitening)
    detector.class_means.copy_(means @ whitening)


def _shrink_covariance(covariance: Tensor, shrinkage: float) -> Tensor:
    """Scale a covariance to a mean variance of 1, and mix it with the identity."""
    variance = covariance.diagonal().mean().clamp(min=1e-3)
    return (1 - shrinkage) * covariance / variance + shrinkage * torch.eye(len(covariance))
