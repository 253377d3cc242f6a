"""The paper's training stages: the image-level model, then PartNet on its backbone, then the part-level models."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from partnet.cache import check_free_space, compute_cache_key
from partnet.config.recipe import Recipe, Stage
from partnet.data.resizing import prefetch_map
from partnet.evaluation.metrics import HeldOut
from partnet.models.box_ops import ImageBatch
from partnet.models.cnn_encoder import CNNEncoder
from partnet.models.encoder import EncoderOutput, NetworkInput, Regions
from partnet.models.ensemble import Classifier, Ensemble
from partnet.models.streams import (
    aggregate_scores,
    bound_singular_values,
    compute_normalized_entropy,
    compute_partnet_loss,
    get_output_layer,
)
from partnet.models.tensor_ops import map_tensors
from partnet.progress import track_progress
from partnet.serialization.history import EpochRecord
from partnet.training import distributed
from partnet.training.augmentation import flip_randomly
from partnet.training.calibration import fit_logit_scale
from partnet.training.feature_cache import get_stage_path, hash_weights, read_entry, write_entry
from partnet.training.feature_store import VIEW_SETTINGS, FeatureStore
from partnet.training.image_store import ImageStore, copy_to_device
from partnet.training.loop import PREFETCH_BATCHES, LossOutput, Task, fit
from partnet.training.optimizers import create_multistep_optimizer
from partnet.training.provenance import TrainingResult
from partnet.training.validation_split import split_validation

logger = logging.getLogger(__name__)

MIN_CALIBRATION_IMAGES = 20
PARTNET_KEYS = {"proposer", "cells", "extents", "boxes", "pool", "detectors", "degenerate", "sharpness", "hidden"}


class CropBatch(NamedTuple):
    inputs: NetworkInput
    crop_boxes: Tensor | None  # (B, 4), or None where `inputs` holds frozen features


def compute_stage_keys(recipe: Recipe, *inputs: object) -> dict[str, str]:
    """Return the cache key of each stage that `recipe` runs, from its settings and the keys of the stages before it."""
    network = recipe.network
    backbone = network.model_dump(include={"backbone", "frozen", *VIEW_SETTINGS})
    descent = recipe.descent.model_dump(exclude={"check_convergence", "compile"})
    initial_key = compute_cache_key("gradient stage", *inputs, recipe.seed, recipe.pretrained, backbone, descent)
    keys = {"image": compute_cache_key("image", initial_key, recipe.image.model_dump())}
    if network.needs_streams:
        backbone_key = initial_key if network.frozen else keys["image"]
        streams = network.model_dump(include=PARTNET_KEYS)
        keys["partnet"] = compute_cache_key(backbone_key, streams, recipe.partnet.model_dump())
    if "parts" in network.members:
        keys["parts"] = compute_cache_key(keys["image"], keys["partnet"], recipe.parts.model_dump())
    return keys


class GradientTrainer:
    """Trains the ensemble of `store.backend` in place."""

    def __init__(self, store: FeatureStore, labels: np.ndarray, recipe: Recipe) -> None:
        self.store, self.labels, self.recipe = store, labels, recipe
        assert isinstance(store.backend.ensemble, Ensemble)
        self.ensemble, self.device_config = store.backend.ensemble, store.backend.device_config
        self.device = self.device_config.device
        encoder = self.ensemble.encoder
        self.tuned_encoder = encoder if isinstance(encoder, CNNEncoder) and not recipe.network.frozen else None
        self.images = ImageStore(store.dataset.samples, recipe.network.canvas, self.device)
        self.split = split_validation(store.dataset, labels, recipe.descent.validation, recipe.seed)
        weights_key = store.features.key if store.features else hash_weights(self.ensemble.get_submodule("encoder"))
        data_key = compute_cache_key(store.dataset.digests, labels.tolist(), self.split.validation.tolist())
        self.keys = compute_stage_keys(recipe, data_key, weights_key, self.device_config.bfloat16)
        self.history: list[EpochRecord] = []

    def train(self) -> TrainingResult:
        ensemble = self.ensemble
        part_keys = [compute_cache_key(self.keys["parts"], index) for index in range(len(ensemble.part_models))]
        if not get_stage_path((part_keys or list(self.keys.values()))[-1]).exists():
            # Every stage's result, plus a checkpoint with optimizer moments while it is being replaced.
            check_free_space(4 * sum(value.nbytes for value in ensemble.parameters() if value.requires_grad))
        self._train_image_model()
        # The later stages start from the image-level model, whose backbone is the main encoder's so far.
        for model in [ensemble.image_model, *ensemble.part_models]:
            assert isinstance(model, Classifier)
            model.head.load_state_dict(ensemble.image_model.head.state_dict())
            if model.encoder is not None:
                model.get_submodule("encoder").load_state_dict(ensemble.get_submodule("encoder").state_dict())
        if ensemble.streams:
            self._train_partnet()
        if ensemble.part_models:
            best_regions = self._rank_regions()
            for index, key in enumerate(part_keys):
                self._train_part_model(index, key, best_regions[:, index])
        return TrainingResult(self._calibrate(), self.history)

    def _train_image_model(self) -> None:
        head = self.ensemble.image_model.head
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)

        def compute_loss(batch: CropBatch, labels: Tensor) -> LossOutput:
            return _compute_cross_entropy(head(self._encode(batch).global_features), labels)

        names = {"stage": "image", "title": "Image-level model", "cache_key": self.keys["image"]}
        self._fit(0, self.recipe.image, head, self.tuned_encoder, self._load_images, compute_loss, **names)

    def _train_partnet(self) -> None:
        streams, stage = self.ensemble.streams, self.recipe.partnet
        assert streams

        def compute_loss(batch: CropBatch, labels: Tensor) -> LossOutput:
            regions = self._extract_regions(batch)
            part_weights = streams.detect(regions)[:, :-1]
            scores = aggregate_scores(streams.classify(regions.features), part_weights)
            entropy = compute_normalized_entropy(part_weights).mean(dim=1)
            return LossOutput(compute_partnet_loss(scores, labels), scores, entropy)

        def apply_svb() -> None:
            if stage.svb:
                bound_singular_values(get_output_layer(streams.classification))

        names = {"stage": "partnet", "title": "PartNet", "cache_key": self.keys["partnet"]}
        self._fit(
            1, stage, streams, self.tuned_encoder, self._load_images, compute_loss, between_epochs=apply_svb, **names
        )

    @torch.no_grad()
    def _rank_regions(self) -> Tensor:
        """Return (N, P, M, 4): each detector's M best regions in each image, best first."""
        path = get_stage_path(compute_cache_key("regions", self.keys["partnet"], self.recipe.parts.best))
        if cached := distributed.broadcast_object(lambda: read_entry(path)):
            return cached["boxes"]
        streams = self.ensemble.streams
        assert streams
        shard = np.array_split(np.arange(len(self.labels)), distributed.get_world_size())[distributed.get_rank()]
        chunks = map(list, batched(shard.tolist(), self.recipe.descent.device_batch))
        results = []
        with track_progress("Ranking regions", len(shard)) as advance, self.device_config.autocast():
            for batch in prefetch_map(partial(self._load_images, noise=None), chunks, PREFETCH_BATCHES):
                regions = self._extract_regions(batch)
                ranking = streams.detect(regions)[:, :-1].argsort(dim=2, descending=True, stable=True)
                best_indices = ranking[..., : self.recipe.parts.best, None]
                results.append(regions.boxes[:, None].take_along_dim(best_indices, dim=2).cpu())
                advance(len(best_indices))
        boxes = torch.cat([result for results in distributed.all_gather_object(results) for result in results])
        write_entry(path, {"boxes": boxes})
        return boxes

    def _train_part_model(self, index: int, cache_key: str, best_regions: Tensor) -> None:
        """`best_regions` is (N, M, 4). An epoch draws one region from each of `parts.crops` equal ranges of ranks."""
        model, stage, region_count = self.ensemble.part_models[index], self.recipe.parts, best_regions.shape[1]
        assert isinstance(model, Classifier)
        encoder = model.encoder or self.ensemble.encoder

        def load_batch(indices: list[int], noise: Tensor | None) -> tuple[ImageBatch, Tensor]:
            images, regions = self.images.load(indices), copy_to_device(best_regions[indices], self.device)
            if noise is None:
                return images, regions[:, 0]
            ranks = (noise[:, 0] * region_count).long().clamp(max=region_count - 1)
            return images, flip_randomly(regions.take_along_dim(ranks[:, None, None], dim=1)[:, 0], noise[:, 1])

        def compute_loss(batch: tuple[ImageBatch, Tensor], labels: Tensor) -> LossOutput:
            return _compute_cross_entropy(model.head(encoder.extract_global_features(*batch)), labels)

        names = {"stage": f"part {index + 1}", "title": f"Part-level model {index + 1}", "cache_key": cache_key}
        tuned_encoder = model.encoder if isinstance(model.encoder, CNNEncoder) else None
        repeats = min(stage.crops, region_count)
        self._fit(2 + index, stage, model.head, tuned_encoder, load_batch, compute_loss, repeats=repeats, **names)

    @torch.no_grad()
    def _calibrate(self) -> HeldOut | None:
        """Fit the ensemble's temperature to the validation images, and estimate its accuracy on them."""
        indices = self.split.validation
        if len(indices) < MIN_CALIBRATION_IMAGES:
            logger.info(f"An estimate and calibration need {MIN_CALIBRATION_IMAGES} validation images.")
            return None

        def load_inputs(chunk: Sequence[int]) -> NetworkInput:
            return self._load_images(list(chunk), None).inputs._replace(images=self.images.load(chunk))

        batches = prefetch_map(load_inputs, batched(indices.tolist(), self.store.backend.batch_size), PREFETCH_BATCHES)
        with self.device_config.autocast():
            probabilities = torch.cat([self.ensemble(inputs).probabilities.float().cpu() for inputs in batches])
        logits, labels = probabilities.clamp(min=1e-30).log(), self.labels[indices]
        scale, _ = fit_logit_scale(logits, torch.from_numpy(labels))
        self.ensemble.temperature.fill_(1 / scale)
        confidence, predicted = (value.numpy() for value in (scale * logits).softmax(dim=1).max(dim=1))
        return HeldOut(confidence, predicted == labels, self.store.dataset.groups[indices], labels)

    def _fit[Batch](
        self,
        stage_index: int,
        schedule: Stage,
        head: nn.Module,
        encoder: CNNEncoder | None,
        load_batch: Callable[[list[int], Tensor | None], Batch],
        compute_loss: Callable[[Batch, Tensor], LossOutput],
        **task_fields: Any,
    ) -> None:
        task = Task(
            seed=(self.recipe.seed, stage_index),
            module=nn.ModuleList([head, encoder] if encoder else [head]),
            backbone=encoder.backbone if encoder else None,
            labels=self.labels,
            split=self.split,
            load_batch=load_batch,
            compute_loss=compute_loss,
            create_optimizer=partial(create_multistep_optimizer, head, encoder, schedule, self.recipe.descent),
            epochs=schedule.epochs,
            **task_fields,
        )
        self.history += fit(task, self.recipe.descent, self.device_config).history

    def _load_images(self, indices: list[int], noise: Tensor | None) -> CropBatch:
        """Load whole images with a random crop and flip, or with the center crop, or their frozen features."""
        cached = self.store.load_proposals(indices), self.store.load_features(indices)
        proposals, features = map_tensors(partial(copy_to_device, device=self.device), cached)
        if not self.tuned_encoder:
            return CropBatch(NetworkInput(None, proposals, features), None)
        images = self.images.load(indices)
        if noise is None:
            crop_boxes = self.tuned_encoder.get_crop_boxes(images.image_sizes)
        else:
            crop_boxes = flip_randomly(self.tuned_encoder.get_crop_boxes(images.image_sizes, noise[:, :1]), noise[:, 1])
        return CropBatch(NetworkInput(images, proposals), crop_boxes)

    def _encode(self, batch: CropBatch) -> EncoderOutput:
        if self.tuned_encoder:
            assert batch.inputs.images and batch.crop_boxes is not None
            return self.tuned_encoder.encode_crops(batch.inputs.images, batch.crop_boxes)
        features: EncoderOutput = batch.inputs.features
        return features

    def _extract_regions(self, batch: CropBatch) -> Regions:
        return self.ensemble.encoder.extract_regions(self._encode(batch), batch.inputs.proposals)


def _compute_cross_entropy(logits: Tensor, labels: Tensor) -> LossOutput:
    return LossOutput(functional.cross_entropy(logits.float(), labels, reduction="none"), logits)
