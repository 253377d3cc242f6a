"""The classification stream, the detection stream, and their aggregation."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from partnet.models.encoder import Regions

SVB_BOUND = 1.5


def build_stream(input_dim: int, hidden_dim: int, output_dim: int, dropout: float) -> nn.Sequential:
    """Two fully connected layers, or one if `hidden_dim` is 0."""
    hidden_layers = [nn.Linear(input_dim, hidden_dim), nn.ReLU()] if hidden_dim else []
    return nn.Sequential(*hidden_layers, nn.Dropout(dropout), nn.Linear(hidden_dim or input_dim, output_dim))


def get_output_layer(layers: nn.Sequential) -> nn.Linear:
    layer = layers[-1]
    assert isinstance(layer, nn.Linear)
    return layer


class Streams(nn.Module):
    """Without a detection stream, this is the paper's Degenerate PartNet."""

    def __init__(self, classification: nn.Sequential, detection: nn.Sequential | None, sharpness: float) -> None:
        super().__init__()
        self.classification, self.detection, self.sharpness = classification, detection, sharpness

    def classify(self, features: Tensor) -> Tensor:
        """(B, R, C): each region's class probabilities, with the background's dropped."""
        logits: Tensor = self.classification(features)
        return logits.float().softmax(dim=-1)[..., :-1]

    def detect(self, regions: Regions) -> Tensor:
        """(B, P + 1, R): each detector's distribution over the regions. The last is the background's."""
        if self.detection is None:
            affinity = torch.zeros_like(regions.boxes[..., :2])
        else:
            affinity = self.detection(regions.detection_features).float().softmax(dim=-1)
        logits = torch.where(regions.valid_mask[..., None], self.sharpness * affinity, -torch.inf)
        return logits.transpose(1, 2).softmax(dim=-1)

    def forward(self, regions: Regions) -> Tensor:
        """(B, C) scores."""
        return aggregate_scores(self.classify(regions.features), self.detect(regions)[:, :-1])


def aggregate_scores(class_scores: Tensor, part_weights: Tensor) -> Tensor:
    """Combine the two streams into one score per class.

    Args:
        class_scores: (B, R, C), each region's class probabilities.
        part_weights: (B, P, R), each detector's distribution over the regions.

    Returns:
        (B, C), the mean over detectors of the weighted class probabilities.
    """
    with torch.autocast(class_scores.device.type, enabled=False):
        return (part_weights @ class_scores).mean(dim=1)


def compute_partnet_loss(scores: Tensor, labels: Tensor) -> Tensor:
    """(B,): binary cross-entropy between (B, C) scores and the one-hot labels, averaged over the C classes."""
    is_label = functional.one_hot(labels, scores.shape[1]).bool()
    # torch's binary_cross_entropy raises on a NaN, before the training loop can report the divergence.
    return -(torch.where(is_label, scores, 1 - scores).clamp(min=0) + 1e-12).log().mean(dim=1)


@torch.no_grad()
def compute_normalized_entropy(weights: Tensor) -> Tensor:
    """The entropy of distributions along the last dimension, from 0 (one entry) to 1 (uniform)."""
    entropy: Tensor = torch.special.entr(weights).sum(dim=-1)
    return entropy / math.log(max(2, weights.shape[-1]))


@torch.no_grad()
def bound_singular_values(layer: nn.Linear, bound: float = SVB_BOUND) -> None:
    """Singular value bounding (SVB): clip the singular values of `layer.weight` to [1 / bound, bound]."""
    left_vectors, singular_values, right_vectors = torch.linalg.svd(layer.weight.cpu(), full_matrices=False)
    layer.weight.copy_(left_vectors * singular_values.clamp(1 / bound, bound) @ right_vectors)
