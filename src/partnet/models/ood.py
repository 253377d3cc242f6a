"""Temperature scaling, and out-of-distribution (OOD) detection."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def apply_temperature(scores: Tensor, temperature: Tensor | float) -> Tensor:
    """Sharpen or soften (B, C) non-negative scores into probabilities, keeping their order."""
    return (scores.clamp(min=1e-30).log() / temperature).softmax(dim=-1)


class OODDetector(nn.Module):
    """Scores how far a feature lies from every known class. Above 1 is out of distribution (`unfamiliar`).

    A new class that resembles the known ones shows in its *angle* to the nearest class mean, within the subspace that
    the class means span. An unrelated image shows in its Mahalanobis *distance*, which still works when two or three
    classes span almost nothing.
    """

    center: Tensor
    whitening: Tensor
    class_means: Tensor
    medians: Tensor
    thresholds: Tensor

    def __init__(self, feature_dim: int, class_count: int) -> None:
        super().__init__()
        self.subspace_dim = min(class_count - 1, feature_dim)
        self.register_buffer("center", torch.zeros(feature_dim))
        # Its first `subspace_dim` columns span the class means.
        self.register_buffer("whitening", torch.eye(feature_dim))
        self.register_buffer("class_means", torch.zeros(class_count, feature_dim))
        self.register_buffer("medians", torch.zeros(2))
        self.register_buffer("thresholds", torch.ones(2))

    def compute_distances(self, features: Tensor) -> Tensor:
        """(B, 2): the angular and the Mahalanobis distance, from the first `feature_dim` values of (B, F) features."""
        points, means = (features[:, : self.center.shape[0]].float() - self.center) @ self.whitening, self.class_means
        directions, mean_directions = (functional.normalize(rows[:, : self.subspace_dim]) for rows in (points, means))
        squared_distances = points.square().sum(1, keepdim=True) - 2 * points @ means.T + means.square().sum(1)
        nearest, second = (1 - (directions @ mean_directions.T).topk(2, dim=1).values).clamp(min=1e-6).unbind(1)
        # The same angle is a worse match when a second class is almost as near.
        return torch.stack([nearest / second.sqrt(), squared_distances.amin(dim=1).clamp(min=0).sqrt()], dim=1)

    def forward(self, features: Tensor) -> Tensor:
        """(B,): 0 at the median of held-out images of known classes, and 1 at the threshold."""
        return ((self.compute_distances(features) - self.medians) / (self.thresholds - self.medians)).amax(dim=1)
