"""The cached features of one backbone pass. They do not depend on the labels, so every fold and seed shares them."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from partnet.cache import compute_cache_key
from partnet.data.resizing import prefetch_map
from partnet.models.backbone_pass import BackbonePass, Foreground, PassFeatures
from partnet.models.box_ops import ImageBatch
from partnet.serialization.metadata import BackboneSpec
from partnet.torch_backend.optimization import compile_function
from partnet.training.feature_cache import FeatureCache, Tensors, hash_weights
from partnet.training.feature_store import FeatureStore

LOAD_BATCH_SIZE = 32
INT8_MAX = 127


class PassCache:
    """Tokens are stored in int8, with one scale each. A pass that only localizes needs no `stores_tokens`.

    Args:
        previous: the pass whose foreground this one crops, if any.
    """

    def __init__(
        self,
        backbone_pass: BackbonePass,
        spec: BackboneSpec,
        store: FeatureStore,
        previous: PassCache | None,
        stores_tokens: bool = True,
    ) -> None:
        self.backbone_pass, self.store, self.previous = backbone_pass, store, previous
        self.stores_tokens, backend = stores_tokens, store.backend
        self.key: str = compute_cache_key(
            "backbone pass",
            [backbone_pass.input_size, backbone_pass.token_count, backbone_pass.center_crop, backbone_pass.flip],
            [spec.model_dump(), hash_weights(backbone_pass.backbone), backend.precision, backend.architecture.canvas],
            previous and previous.key,
            stores_tokens,
        )
        self._run_pass = compile_function(_run_pass, backbone_pass, backend.device_config)
        self._cache = FeatureCache(self.key, store.dataset.digests, self._load_inputs, self._compute_entries)

    def populate(self, task: str, indices: Sequence[int] | None = None) -> None:
        """Compute the missing entries. Those of `previous` should exist."""
        self._cache.populate(task, self.store.backend.batch_size, self.store.backend, indices)

    def load(self, indices: Sequence[int]) -> tuple[PassFeatures, Tensor]:
        """The features and the (B, 2) image sizes, on the CPU."""
        entries, layers = self._cache.load(indices), range(len(self.backbone_pass.token_dims) * self.stores_tokens)
        features = PassFeatures(
            entries["crop_boxes"],
            entries["token_indices"].long(),
            tuple(entries[f"tokens.{layer}"] * entries[f"scales.{layer}"] for layer in layers),
            tuple(entries[f"class_tokens.{layer}"] for layer in layers),
            entries["global_features"],
            entries["attention"],
        )
        return features, entries["image_sizes"]

    def iterate_features(self, indices: Sequence[int]) -> Iterator[PassFeatures]:
        return (features for features, _ in prefetch_map(self.load, batched(indices, LOAD_BATCH_SIZE), 2))

    def load_foreground(self, indices: Sequence[int]) -> Foreground:
        entries = self._cache.load(indices)
        return Foreground(entries["crop_boxes"], entries["saliency"])

    def _load_inputs(self, indices: Sequence[int]) -> tuple[ImageBatch, Foreground | None]:
        return self.store.load_images(indices), self.previous.load_foreground(indices) if self.previous else None

    def _compute_entries(self, inputs: tuple[ImageBatch, Foreground | None]) -> Tensors:
        features, saliency = self._run_pass(*self.store.backend.to_device(inputs))
        entries = {
            "image_sizes": inputs[0].image_sizes,
            "crop_boxes": features.crop_boxes,
            "token_indices": features.token_indices.int(),
            "global_features": features.global_features,
            "attention": features.attention,
            "saliency": saliency,
        }
        for layer, tokens in enumerate(features.tokens if self.stores_tokens else ()):
            scales = tokens.abs().amax(dim=2, keepdim=True).clamp(min=1e-12) / INT8_MAX
            entries[f"tokens.{layer}"], entries[f"scales.{layer}"] = (tokens / scales).round().to(torch.int8), scales
            entries[f"class_tokens.{layer}"] = features.class_tokens[layer]
        return entries


def _run_pass(backbone_pass: Any, images: ImageBatch, foreground: Foreground | None) -> tuple[PassFeatures, Tensor]:
    features = backbone_pass(images, foreground)
    return features, backbone_pass.find_foreground(features).saliency
