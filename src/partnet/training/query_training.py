"""Training the attention queries from the labels, on cached tokens, for every fold's model at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from partnet.models.attention_pooling import AttentionPooling, PooledClassifier, compute_attention, normalize_features
from partnet.models.backbone_pass import PassFeatures
from partnet.models.pooled_vit import PooledViTAdapter
from partnet.training.folds import Folds
from partnet.training.lda_search import LDAParameters, search_lda_parameters

BATCH_SIZE = 32
QUERY_LEARNING_RATE = 1e-3  # In units of each channel's standard deviation
CLASSIFIER_LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.1
TOKEN_DROPOUT = 0.3
FEATURE_DROPOUT = 0.2
LABEL_SMOOTHING = 0.1
# Multiples of the learned update. Birds need little of it, since the class token already reads them; lesions need more.
UPDATE_SCALES = (0.4, 1.0, 2.5)
STATISTICS_IMAGE_COUNT = 128


@dataclass(frozen=True)
class QueryFit:
    """Each list has one entry for each layer."""

    queries: list[Tensor]  # (K + 1, H, N)
    centers: list[Tensor]  # (K + 1, H, N / H)
    features: Tensor  # (n, K + 1, F), on the CPU
    lda_parameters: LDAParameters

    @torch.no_grad()
    def copy_to_classifier(self, classifier: PooledClassifier, fold: int) -> None:
        for pooling, queries, centers in zip(classifier.get_poolings(), self.queries, self.centers, strict=True):
            pooling.queries.copy_(queries[fold])
            pooling.center.copy_(centers[fold])
        classifier.layer_weights.copy_(functional.normalize(self.lda_parameters.get_layer_weights() ** 2, p=1, dim=0))


@torch.no_grad()
def initialize_pooling(classifier: PooledClassifier, backbone: Any, features: PassFeatures, uniform: bool) -> None:
    """Start each head as the backbone's own: its values, and unless `uniform`, the mean class token's query."""
    for layer, pooling in enumerate(classifier.get_poolings()):
        pooling.center.zero_()
        if isinstance(backbone, PooledViTAdapter):
            qkv = backbone.get_pooled_blocks()[layer].attn.qkv
            _, key_weights, value_weights = qkv.weight.view(3, *pooling.values.shape)
            query = qkv(features.class_tokens[layer].mean(dim=0)).view(3, *pooling.center.shape)[0]
            pooling.values.copy_(value_weights)
            pooling.queries.copy_(torch.einsum("hd,hdn->hn", query, key_weights) * query.shape[1] ** -0.5)
        else:
            pooling.queries.copy_(_regress_attention(features.tokens[layer], features.attention))
        pooling.queries.mul_(not uniform)


def fit_queries(
    classifier: PooledClassifier, tokens: Sequence[Tensor], folds: Folds, step_count: int, generator: torch.Generator
) -> QueryFit:
    """Train on (n, T, N_i) `tokens`. Held-out images choose the update's scale and the LDA's parameters."""
    poolings = classifier.get_poolings()
    updates = [_train_update(*pair, folds, step_count, generator) for pair in zip(poolings, tokens, strict=True)]
    defaults, can_hold_out = LDAParameters([layer.shape[2] for layer in tokens]), bool(folds.held_out_mask.any())

    def evaluate(update_scale: float) -> QueryFit:
        queries = [one.queries.detach() + update_scale * update for one, update in zip(poolings, updates, strict=True)]
        pooled = list(map(_pool_images, poolings, tokens, queries, strict=True))
        centers = [layer.mean(dim=0) for layer in pooled]
        features = torch.cat([normalize_features(layer - layer.mean(dim=0))[0] for layer in pooled], dim=2).cpu()
        parameters = search_lda_parameters([defaults], features, folds) if can_hold_out else defaults
        centers = [center.view(-1, *one.center.shape) for one, center in zip(poolings, centers, strict=True)]
        return QueryFit(queries, centers, features, parameters)

    scales = UPDATE_SCALES if can_hold_out and step_count else UPDATE_SCALES[:1]
    fit = min(map(evaluate, scales), key=lambda fit: fit.lda_parameters.loss)
    if not can_hold_out:
        return fit
    return replace(fit, lda_parameters=search_lda_parameters(defaults.list_alternatives(), fit.features, folds))


def _pool_images(pooling: AttentionPooling, tokens: Tensor, queries: Tensor) -> Tensor:
    """(n, Q, N): each image's feature under each of (Q, H, N) `queries`."""
    batches = (batch.float() for batch in tokens.split(BATCH_SIZE))
    return torch.cat([pooling(batch, compute_attention(batch, queries)) for batch in batches])


@torch.enable_grad()
def _train_update(
    pooling: AttentionPooling, tokens: Tensor, folds: Folds, step_count: int, generator: torch.Generator
) -> Tensor:
    """(K + 1, H, N): the change to the queries that lowers a linear classifier's loss. The classifier is discarded."""
    device, model_count, (image_count, token_count, token_dim) = tokens.device, folds.fold_count + 1, tokens.shape
    initial_queries = pooling.queries.detach()
    subset = tokens[:: max(1, image_count // STATISTICS_IMAGE_COUNT)].float()
    token_scales = subset.flatten(0, 1).std(dim=0)
    token_scales = token_scales.clamp(min=0.1 * float(token_scales.mean()) + 1e-6)
    initial_features = _pool_images(pooling, subset, initial_queries[None])
    feature_mean, feature_scale = initial_features.mean(dim=0), initial_features.std(dim=0).mean() + 1e-6

    # One part of the update is shared by the heads, so that it learns from all of them where to look.
    shared_update = torch.zeros(model_count, 1, token_dim, device=device, requires_grad=True)
    head_updates = torch.zeros(model_count, *initial_queries.shape, device=device, requires_grad=True)
    weights = torch.zeros(model_count, token_dim, folds.class_count, device=device, requires_grad=True)
    groups: list[dict[str, Any]] = [{"params": [shared_update, head_updates], "weight_decay": 0}, {"params": [weights]}]
    optimizer = torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)
    learning_rates = [QUERY_LEARNING_RATE, CLASSIFIER_LEARNING_RATE]
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rates, total_steps=step_count + 10)
    training_masks = torch.stack([folds.get_training_mask(fold) for fold in range(model_count)]).to(device)
    labels = folds.labels.to(device)
    # Classes are drawn evenly, so that the attention serves rare ones too.
    sampling_weights = 1 / folds.labels.bincount()[folds.labels]

    kept_count = max(1, round(token_count * (1 - TOKEN_DROPOUT)))

    for _ in range(step_count):
        indices = torch.multinomial(sampling_weights, BATCH_SIZE, replacement=True, generator=generator).to(device)
        token_indices = torch.rand(BATCH_SIZE, token_count, generator=generator).argsort()[:, :kept_count].to(device)
        rows = (indices[:, None] * token_count + token_indices).flatten()
        batch = tokens.flatten(0, 1).index_select(0, rows).view(BATCH_SIZE, kept_count, token_dim).float()
        queries = initial_queries + (shared_update + head_updates) / token_scales
        features = (pooling(batch, compute_attention(batch, queries)) - feature_mean) / feature_scale
        keep_mask = torch.rand(BATCH_SIZE, 1, token_dim, generator=generator) >= FEATURE_DROPOUT
        features = features * keep_mask.to(device) / (1 - FEATURE_DROPOUT)
        losses = functional.cross_entropy(
            (features.transpose(0, 1) @ weights).transpose(1, 2),
            labels[indices].expand(model_count, -1),
            label_smoothing=LABEL_SMOOTHING,
            reduction="none",
        )
        optimizer.zero_grad()
        (losses * training_masks[:, indices]).mean(dim=1).sum().backward()
        optimizer.step()
        scheduler.step()
    return ((shared_update + head_updates) / token_scales).detach()


def _regress_attention(tokens: Tensor, attention: Tensor) -> Tensor:
    """(N,): the query whose attention is nearest to the class token's, by ridge regression of its logarithm."""
    tokens, targets = (
        values[:: max(1, len(tokens) // STATISTICS_IMAGE_COUNT)].float()
        for values in (tokens, attention.clamp(min=1e-6).log()[..., None])
    )
    inputs, targets = ((values - values.mean(dim=1, keepdim=True)).flatten(0, 1) for values in (tokens, targets))
    gram = inputs.T @ inputs
    ridge = (0.1 * gram.diagonal().mean() + 1e-6) * torch.eye(len(gram), device=gram.device)
    query: Tensor = torch.linalg.solve(gram + ridge, inputs.T @ targets)
    return query[:, 0]
