"""Part discovery: the detectors' prototypes are clusters of the tokens that the trained attention selects."""

import torch
from torch import Tensor
from torch.nn import functional

from partnet.models.attention_pooling import PooledClassifier
from partnet.models.part_detectors import PartDetectors, compute_part_descriptors

MAX_IMAGE_COUNT = 300
TOKENS_PER_IMAGE = 20
RESTART_COUNT = 5
ITERATION_COUNT = 15
MAX_BACKGROUND_DENSITY = 0.65  # Evidence for each unit of attention, relative to the mean over all tokens
DISABLED_BIAS = -1e4
PROTOTYPE_NORM = 20.0  # The inverse temperature of the softmax across detectors


@torch.no_grad()
def fit_detectors(
    detectors: PartDetectors,
    classifier: PooledClassifier,
    tokens: list[Tensor],
    labels: Tensor,
    generator: torch.Generator,
) -> None:
    """Set the prototypes from the (n, T, N_i) `tokens` of each layer, their `labels` and a trained `classifier`.

    Of P + 1 clusters, one that draws attention but carries little evidence for the labels, such as a hand that holds a
    leaf, becomes the background detector. If there is none, P clusters cover the whole subject. Part 1 has the most
    evidence.
    """
    pooled = classifier.pool(tokens, classifier.attend(tokens), None)
    attention, evidence = pooled.attention.cpu(), classifier.compute_evidence(pooled, labels[:, None])[:, 0].cpu()
    descriptors = compute_part_descriptors(tokens[0], pooled.attention).cpu()
    indices = torch.multinomial(attention, TOKENS_PER_IMAGE, replacement=True, generator=generator)
    points = descriptors.take_along_dim(indices[..., None], dim=1).flatten(0, 1)

    def fit_clusters(count: int) -> tuple[Tensor, Tensor, Tensor]:
        """The prototypes, and each one's total attention and evidence."""
        prototypes = PROTOTYPE_NORM * fit_spherical_kmeans(points, count, generator)
        memberships = (descriptors.flatten(0, 1) @ prototypes.T).softmax(dim=1)
        return prototypes, attention.flatten() @ memberships, evidence.flatten() @ memberships

    part_count = len(detectors.prototypes) - 1
    prototypes, cluster_attention, cluster_evidence = fit_clusters(part_count + 1)
    densities = cluster_evidence / cluster_attention.clamp(min=1e-6)
    has_background = densities.min() < MAX_BACKGROUND_DENSITY * evidence.sum() / attention.sum()
    if has_background:
        cluster_evidence[densities.argmin()] = -torch.inf
    else:
        prototypes, _, cluster_evidence = fit_clusters(part_count)
    detectors.prototypes.zero_()[: len(prototypes)] = prototypes[cluster_evidence.argsort(descending=True, stable=True)]
    detectors.biases[-1] = 0 if has_background else DISABLED_BIAS


def fit_spherical_kmeans(points: Tensor, cluster_count: int, generator: torch.Generator) -> Tensor:
    """The (cluster_count, N) unit centers of (n, N) unit `points`."""
    results = []
    for _ in range(RESTART_COUNT):
        centers = points[torch.randint(len(points), [cluster_count], generator=generator)]
        for _ in range(ITERATION_COUNT):
            similarities, assignments = (points @ centers.T).max(dim=1)
            members = functional.one_hot(assignments, cluster_count).T.float()
            # The small multiple of the previous center keeps an empty cluster where it is.
            centers = functional.normalize(members @ points + 1e-6 * centers)
        results.append((float(similarities.sum()), centers))
    return max(results, key=lambda result: result[0])[1]
