"""A data set's images as batches for the network, with the slow and reusable stages cached."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from partnet.cache import compute_cache_key
from partnet.data.groups import IndexedDataset
from partnet.data.resizing import ResizedImage, load_resized_image
from partnet.models.box_ops import ImageBatch
from partnet.models.encoder import Encoder, NetworkInput
from partnet.models.ensemble import Ensemble
from partnet.torch_backend.backend import TorchBackend, find_candidates
from partnet.training.feature_cache import FeatureCache, hash_weights

VIEW_SETTINGS = {"dilated", "depth", "canvas", "size", "view"}
# The result of an encoder with `encodes_regions` depends on these too.
READOUT_SETTINGS = {"glance", "steady", "tokens", "cells", "extents", "boxes"}
FLOAT16_FIELDS = ("feature_map", "region_features")


class FeatureStore:
    """Creating one populates the cache with Selective Search proposals and frozen features, where they apply."""

    def __init__(self, backend: TorchBackend, dataset: IndexedDataset) -> None:
        self.backend, self.dataset = backend, dataset
        self.proposals = self._cache_proposals() if backend.uses_selective_search else None
        # An `AttentionNetwork` caches each of its passes in a `PassCache`.
        has_frozen_encoder = backend.architecture.frozen and backend.ensemble.family != "attention"
        self.features = self._cache_features() if has_frozen_encoder else None

    def __len__(self) -> int:
        return len(self.dataset.samples)

    def load_resized_images(self, indices: Sequence[int]) -> list[ResizedImage]:
        return [load_resized_image(self.dataset.samples[index], self.backend.architecture.canvas) for index in indices]

    def load_images(self, indices: Sequence[int]) -> ImageBatch:
        return self.backend.collate(self.load_resized_images(indices))

    def load_proposals(self, indices: Sequence[int]) -> Tensor | None:
        return self.proposals.load(indices)["proposals"] if self.proposals else None

    def load_features(self, indices: Sequence[int]) -> Any:
        """The encoder's `output_type`, or None unless the backbone is frozen."""
        return self._get_encoder().output_type(**self.features.load(indices)) if self.features else None

    def load(self, indices: Sequence[int]) -> NetworkInput:
        """PartNet's input: the frozen features if there are any, or else the images."""
        images = None if self.features else self.load_images(indices)
        return NetworkInput(images, self.load_proposals(indices), self.load_features(indices))

    def _get_encoder(self) -> Encoder[Any]:
        assert isinstance(self.backend.ensemble, Ensemble)
        return self.backend.ensemble.encoder

    def _cache_proposals(self) -> FeatureCache:
        backend, digests = self.backend, self.dataset.digests
        candidates = FeatureCache(
            compute_cache_key("search", backend.architecture.canvas),
            digests,
            lambda indices: find_candidates(self.load_resized_images(indices)),
            lambda boxes: {"candidates": boxes},
        )
        candidates.populate("Selective Search", 2)
        filter_key = backend.proposal_filter and hash_weights(backend.proposal_filter)
        proposals = FeatureCache(
            compute_cache_key("proposals", candidates.key, backend.architecture.regions, filter_key),
            digests,
            lambda indices: (candidates.load(indices)["candidates"], self.load_images(indices) if filter_key else None),
            lambda inputs: {"proposals": backend.select_proposals(*backend.to_device(inputs))},
        )
        proposals.populate("Selecting proposals", backend.batch_size)
        return proposals

    def _cache_features(self) -> FeatureCache:
        backend, encoder = self.backend, self._get_encoder()
        proposals = self.proposals if encoder.encodes_regions else None
        settings = VIEW_SETTINGS | (READOUT_SETTINGS if encoder.encodes_regions else set())
        key = compute_cache_key(
            "encoder output",
            backend.architecture.model_dump(include=settings),
            backend.backbones[0].model_dump(),
            hash_weights(backend.ensemble.get_submodule("encoder")),
            backend.precision,
            proposals and proposals.key,
        )
        encode = backend.compile_function(lambda network, *inputs: network.encoder.encode(*inputs))

        def prepare(indices: Sequence[int]) -> tuple[ImageBatch, Tensor | None]:
            return self.load_images(indices), self.load_proposals(indices) if proposals else None

        def compute(inputs: tuple[ImageBatch, Tensor | None]) -> dict[str, Tensor]:
            fields = encode(*backend.to_device(inputs))._asdict()
            return {name: value.half() if name in FLOAT16_FIELDS else value for name, value in fields.items()}

        cache = FeatureCache(key, self.dataset.digests, prepare, compute)
        cache.populate("Extracting features", backend.batch_size, backend)
        return cache
