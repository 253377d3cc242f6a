"""Attention pooling with learned queries, and a linear classifier whose logits are an exact sum over the tokens.

The queries are parameters, not functions of the image, and only patch tokens are pooled. So no class token or register
token reaches the logits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from partnet.models.adapters import BackboneAdapter
from partnet.models.pooled_vit import PooledViTAdapter

DEFAULT_HEAD_COUNT = 4  # For a backbone that has no attention heads to start from
MIN_INSIDE_ATTENTION = 0.8  # The parts' boxes get at least this fraction of each layer's attention.
EPSILON = 1e-12


def compute_attention(tokens: Tensor, queries: Tensor) -> Tensor:
    """(B, ..., H, T): the softmax over (B, T, N) `tokens` for each of (..., H, N) `queries`."""
    logits = (tokens @ queries.flatten(0, -2).T).transpose(1, 2)
    return torch.unflatten(logits.softmax(dim=2), 1, queries.shape[:-1])


def normalize_features(features: Tensor) -> tuple[Tensor, Tensor]:
    """Scale (..., F) `features` to a mean square of 1. Also returns the (..., 1) factors."""
    scales = (features.square().mean(dim=-1, keepdim=True) + EPSILON).rsqrt()
    return features * scales, scales


def restrict_attention(attention: Tensor, coverage: Tensor) -> Tensor:
    """Scale down (B, H, T) `attention` outside the parts, where (B, T) `coverage` is 0, if it has too much there."""
    inside = (attention.mean(dim=1) * coverage).sum(dim=1, keepdim=True)
    odds = (1 - MIN_INSIDE_ATTENTION) / MIN_INSIDE_ATTENTION
    outside_scale = (odds * inside / (1 - inside).clamp(min=1e-6)).clamp(1e-3, 1)
    weights = attention * (coverage + (1 - coverage) * outside_scale)[:, None]
    return weights / weights.sum(dim=2, keepdim=True)


class AttentionPooling(nn.Module):
    """Pools one layer's tokens. Each of H heads has its own query, and its own N / H values of the feature."""

    values: Tensor
    center: Tensor

    def __init__(self, token_dim: int, head_count: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.zeros(head_count, token_dim))
        self.register_buffer("values", torch.eye(token_dim).view(head_count, -1, token_dim))
        self.register_buffer("center", torch.zeros(head_count, token_dim // head_count))  # The mean feature

    def forward(self, tokens: Tensor, weights: Tensor) -> Tensor:
        """(B, Q, N): the sum of the centered values of (B, T, N) `tokens`, under each of (B, Q, H, T) `weights`."""
        pooled = (weights.flatten(1, 2) @ tokens).unflatten(1, weights.shape[1:3])
        values = torch.einsum("bqhn,hdn->bqhd", pooled, self.values)
        return (values - weights.sum(dim=3, keepdim=True) * self.center).flatten(2)

    def project_tokens(self, tokens: Tensor, directions: Tensor) -> Tensor:
        """(B, K, H, T): the product of each token's centered values with each of (B, K, N) `directions`, by head."""
        directions = directions.unflatten(2, self.center.shape)
        token_directions = torch.einsum("bkhd,hdn->bkhn", directions, self.values)
        products = (token_directions.flatten(1, 2) @ tokens.transpose(1, 2)).unflatten(1, directions.shape[1:3])
        return torch.sub(products, (directions * self.center).sum(dim=3, keepdim=True))


class PooledFeatures(NamedTuple):
    """Each tuple has one entry for each layer."""

    tokens: tuple[Tensor, ...]  # (B, T, N_i)
    weights: tuple[Tensor, ...]  # (B, H, T): the attention, times the factor that normalizes the feature
    attention: Tensor  # (B, T), over all heads and layers, summing to 1
    features: Tensor  # (B, F): the layers' features side by side, each with a mean square of 1


class PooledClassifier(nn.Module):
    """The classification stream. Training leaves the rows of `head` summing to 0, so a positive logit is evidence."""

    layer_weights: Tensor

    def __init__(self, backbone: BackboneAdapter, token_dims: Sequence[int], class_count: int) -> None:
        super().__init__()
        self.poolings = nn.ModuleList(AttentionPooling(dim, _count_heads(backbone, dim)) for dim in token_dims)
        self.head = nn.Linear(sum(token_dims), class_count)
        self.register_buffer("layer_weights", torch.full([len(token_dims)], 1 / len(token_dims)))

    def get_poolings(self) -> list[AttentionPooling]:
        return [pooling for pooling in self.poolings if isinstance(pooling, AttentionPooling)]

    def attend(self, tokens: Sequence[Tensor]) -> list[Tensor]:
        """Each layer's (B, H, T) attention."""
        return [compute_attention(layer, one.queries) for layer, one in zip(tokens, self.get_poolings(), strict=True)]

    def average_attention(self, attention: Sequence[Tensor]) -> Tensor:
        """(B, T): the mean over heads, weighted by layer."""
        return (torch.stack([layer.mean(dim=1) for layer in attention], dim=2) * self.layer_weights).sum(dim=2)

    def pool(self, tokens: Sequence[Tensor], attention: Sequence[Tensor], coverage: Tensor | None) -> PooledFeatures:
        """Pool the tokens, mostly from inside the parts if their (B, T) `coverage` of each token is given."""
        if coverage is not None:
            attention = [restrict_attention(layer, coverage) for layer in attention]
        weights, features = [], []
        for pooling, layer_tokens, layer_attention in zip(self.poolings, tokens, attention, strict=True):
            feature, scale = normalize_features(pooling(layer_tokens, layer_attention[:, None])[:, 0])
            weights.append(layer_attention * scale[..., None])
            features.append(feature)
        return PooledFeatures(tuple(tokens), tuple(weights), self.average_attention(attention), torch.cat(features, 1))

    def compute_evidence(self, pooled: PooledFeatures, class_indices: Tensor) -> Tensor:
        """(B, K, T): each token's term in the logits of (B, K) `class_indices`. The bias follows the attention."""
        evidence = self.head.bias[class_indices][..., None] * pooled.attention[:, None]
        directions = self.head.weight[class_indices].split([layer.shape[2] for layer in pooled.tokens], dim=2)
        for pooling, tokens, weights, rows in zip(
            self.get_poolings(), pooled.tokens, pooled.weights, directions, strict=True
        ):
            evidence = evidence + (pooling.project_tokens(tokens, rows) * weights[:, None]).sum(dim=2)
        return evidence

    def classify_parts(self, pooled: PooledFeatures, assignments: Tensor) -> tuple[Tensor, Tensor]:
        """Each part's (B, P, C) term in the logits and (B, P, F) term in the feature, from its (B, P, T) tokens."""
        features = torch.cat(
            [
                pooling(tokens, assignments[:, :, None] * weights[:, None])
                for pooling, tokens, weights in zip(self.poolings, pooled.tokens, pooled.weights, strict=True)
            ],
            dim=2,
        )
        attention = (assignments * pooled.attention[:, None]).sum(dim=2, keepdim=True)
        return features @ self.head.weight.T + attention * self.head.bias, features


def _count_heads(backbone: BackboneAdapter, token_dim: int) -> int:
    if isinstance(backbone, PooledViTAdapter):
        return int(backbone.get_pooled_blocks()[0].attn.num_heads)
    return DEFAULT_HEAD_COUNT if token_dim % DEFAULT_HEAD_COUNT == 0 else 1
