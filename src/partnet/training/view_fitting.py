"""Fitting one view of the images: its cached passes, and each fold's queries and part detectors."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from partnet.config.architecture import Architecture
from partnet.models.attention_network import AttentionNetwork, PooledHeads
from partnet.models.attention_pooling import PooledClassifier
from partnet.models.backbone_pass import PassFeatures
from partnet.models.tensor_ops import map_tensors
from partnet.torch_backend.backend import TorchBackend
from partnet.training.detectors import MAX_IMAGE_COUNT, fit_detectors
from partnet.training.feature_store import FeatureStore
from partnet.training.folds import Folds
from partnet.training.lda import compute_moments
from partnet.training.lda_search import LDAParameters, search_lda_parameters
from partnet.training.pass_cache import PassCache
from partnet.training.query_training import QueryFit, fit_queries, initialize_pooling


class CachedBatch(NamedTuple):
    features: PassFeatures
    image_sizes: Tensor
    proposals: Tensor | None
    cascade_features: PassFeatures | None


def get_whole_view(architecture: Architecture, network: AttentionNetwork) -> Architecture:
    """The architecture that spends the tokens of the localization pass and the main pass on the whole image."""
    assert network.localization_pass is not None
    main_pass, cascade_pass = network.main_pass, network.cascade_pass
    grid_size = min(main_pass.grid_size, math.isqrt(main_pass.token_count + network.localization_pass.token_count))
    changes = {"view": "whole", "size": grid_size * main_pass.input_size // main_pass.grid_size, "tokens": 0}
    changes["cells"] = min(architecture.cells, grid_size)
    if cascade_pass:
        token_count = cascade_pass.token_count * grid_size**2 // main_pass.token_count
        cascade_grid_size = min(cascade_pass.grid_size, math.isqrt(token_count))
        changes["closer_size"] = cascade_grid_size * cascade_pass.input_size // cascade_pass.grid_size
        changes["closer_tokens"] = 0
    return architecture.model_copy(update=changes)


class ViewFitter:
    """Fits everything but the linear heads, on a sample of the images that fits in memory.

    Attributes:
        fold_heads: the heads of each fold's model, then the network's own.
        lda_parameters: by member name.
    """

    def __init__(self, backend: TorchBackend, store: FeatureStore, fold_count: int, step_count: int, seed: int) -> None:
        network = backend.ensemble
        assert isinstance(network, AttentionNetwork)
        self.backend, self.network, self.store, self.step_count = backend, network, store, step_count
        self.generator = torch.Generator().manual_seed(seed)
        self.localization_cache = None
        if network.localization_pass:
            self.localization_cache = PassCache(network.localization_pass, backend.backbones[0], store, None, False)
        self.main_cache = PassCache(network.main_pass, backend.backbones[0], store, self.localization_cache)
        self.cascade_cache: PassCache | None = None
        self.fold_heads: list[PooledHeads] = [*(copy.deepcopy(network.heads) for _ in range(fold_count)), network.heads]
        self.lda_parameters: dict[str, LDAParameters] = {}

    def get_held_out_loss(self) -> float:
        return min(parameters.loss for parameters in self.lda_parameters.values())

    def load_scene_features(self) -> Tensor:
        """(n, N): a global feature of each uncropped image."""
        cache = self.localization_cache or self.main_cache
        cache.populate("Localizing subjects" if self.localization_cache else "Extracting features")
        return torch.cat([features.global_features for features in cache.iterate_features(range(len(self.store)))])

    def fit_first_stage(self, indices: Sequence[int], folds: Folds) -> None:
        """Fit on the images at `indices`, which `folds` describes."""
        self.main_cache.populate(f"Extracting features (view: {self.backend.architecture.view})", indices)
        features = self._load_sample(self.main_cache, indices)
        if self.network.heads.image_head is not None:
            parameters = LDAParameters([features.global_features.shape[1]])
            if folds.held_out_mask.any():
                global_features = features.global_features.cpu()[:, None].expand(-1, len(self.fold_heads), -1)
                parameters = search_lda_parameters(parameters.list_alternatives(), global_features, folds)
            self.lda_parameters["image"] = parameters
        if classifiers := [heads.classifier for heads in self.fold_heads if heads.classifier]:
            fit = self._fit_pooling(classifiers, self.main_cache, features, folds, self.backend.architecture.degenerate)
            self.lda_parameters["partnet"] = fit.lda_parameters
            for fold in range(len(self.fold_heads)):
                self._fit_detectors(fold, fit, features, folds)

    def fit_second_stage(self, indices: Sequence[int], folds: Folds) -> None:
        """Also cache both stages' features of every image."""
        self.main_cache.populate("Extracting features")
        if self.network.cascade_pass is None:
            return
        previous = self.main_cache if self.localization_cache else None
        self.cascade_cache = cache = PassCache(
            self.network.cascade_pass, self.backend.backbones[-1], self.store, previous
        )
        cache.populate("Extracting second-stage features")
        classifiers = [heads.cascade_classifier for heads in self.fold_heads if heads.cascade_classifier]
        features = self._load_sample(cache, indices)
        fit = self._fit_pooling(classifiers, cache, features, folds, uniform=False)
        self.lda_parameters["closer look"] = fit.lda_parameters

    def load_batch(self, indices: Sequence[int]) -> CachedBatch:
        cascade_features = self.cascade_cache.load(indices)[0] if self.cascade_cache else None
        return CachedBatch(*self.main_cache.load(indices), self.store.load_proposals(indices), cascade_features)

    def pool_batch(self, batch: CachedBatch) -> Iterator[dict[str, Tensor]]:
        """For each of `fold_heads`, yield each member's (B, F) features on the CPU, and always those of 'image'."""
        features, image_sizes, proposals, cascade_features = self.backend.to_device(batch)
        network = self.network
        token_boxes = network.main_pass.get_token_boxes(features)
        if proposals is None and network.heads.detectors:
            proposals = network.heads.detectors.propose_regions(features)
        for heads in self.fold_heads:
            first_stage, parts = heads.pool_main_pass(features, token_boxes, image_sizes, proposals)
            stages = {"partnet": first_stage} if first_stage else {}
            if network.cascade_pass and cascade_features:
                cascade_boxes = network.cascade_pass.get_token_boxes(cascade_features)
                stages["closer look"] = heads.pool_cascade_pass(cascade_features, cascade_boxes, parts)
            pooled = {name: stage.pooled.features.cpu() for name, stage in stages.items()}
            yield pooled | {"image": batch.features.global_features}

    def _fit_pooling(
        self, classifiers: list[PooledClassifier], cache: PassCache, features: PassFeatures, folds: Folds, uniform: bool
    ) -> QueryFit:
        initialize_pooling(classifiers[-1], cache.backbone_pass.backbone, features, uniform)
        fit = fit_queries(classifiers[-1], features.tokens, folds, 0 if uniform else self.step_count, self.generator)
        for fold, classifier in enumerate(classifiers):
            classifier.load_state_dict(classifiers[-1].state_dict())
            fit.copy_to_classifier(classifier, fold)
        return fit

    def _fit_detectors(self, fold: int, fit: QueryFit, features: PassFeatures, folds: Folds) -> None:
        heads, rows = self.fold_heads[fold], folds.get_training_mask(fold).nonzero()[:, 0]
        if heads.detectors is None or heads.classifier is None or not len(rows):
            return
        # The sample numbers its classes differently from the network, so a temporary head gives the evidence.
        classifier, device = copy.deepcopy(heads.classifier), features.attention.device
        classifier.head = nn.Linear(fit.features.shape[2], folds.class_count, device=device)
        moments = compute_moments(fit.features[rows, fold], folds.labels[rows], folds.class_count)
        fit.lda_parameters.fit(moments).copy_to_layer(classifier.head)
        rows = rows[torch.randperm(len(rows), generator=self.generator)[:MAX_IMAGE_COUNT]]
        tokens = [layer[rows].float() for layer in features.tokens]
        fit_detectors(heads.detectors, classifier, tokens, folds.labels[rows].to(device), self.generator)

    def _load_sample(self, cache: PassCache, indices: Sequence[int]) -> PassFeatures:
        """On the device, with the tokens in bfloat16."""
        batches = [
            self.backend.to_device(batch._replace(tokens=tuple(layer.bfloat16() for layer in batch.tokens)))
            for batch in cache.iterate_features(indices)
        ]
        return map_tensors(lambda *tensors: torch.cat(tensors), *batches)
