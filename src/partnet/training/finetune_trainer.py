"""Fine-tuning: solve on the frozen backbone, tune the backbone from that solution, then solve again.

Only validation images, which get no gradient step, select the epoch, calibrate the tuned model and estimate its
accuracy. If they favor the frozen solution, it is kept.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from partnet.cache import check_free_space, compute_cache_key
from partnet.config.architecture import Architecture
from partnet.config.recipe import Descent, Recipe
from partnet.data.groups import IndexedDataset
from partnet.evaluation.metrics import compute_percentage
from partnet.models.attention_network import AttentionNetwork
from partnet.models.backbone_pass import PassFeatures
from partnet.models.box_ops import ImageBatch, get_full_box, get_square_box
from partnet.models.streams import compute_normalized_entropy
from partnet.models.tensor_ops import map_tensors
from partnet.serialization.history import EpochRecord
from partnet.torch_backend.backend import TorchBackend
from partnet.training import distributed
from partnet.training.augmentation import crop_randomly, flip_randomly, jitter_colors
from partnet.training.closed_form_trainer import ClosedFormTrainer, Solution
from partnet.training.feature_cache import hash_weights
from partnet.training.feature_store import FeatureStore
from partnet.training.folds import MIN_HELD_OUT_IMAGES
from partnet.training.image_store import ImageStore
from partnet.training.loop import FitResult, LossOutput, Task, fit, format_duration
from partnet.training.optimizers import create_finetune_optimizer
from partnet.training.validation_split import ValidationSplit, split_validation

logger = logging.getLogger(__name__)

TITLE = "Fine-tuning"
LABEL_SMOOTHING = 0.1
MAX_GRADIENT_NORM = 1.0
# With finetune.epochs = 0, the schedule spends at most this much arithmetic: about an hour of two cores, or of a GPU.
CPU_FLOPS_BUDGET, GPU_FLOPS_BUDGET = 4e14, 1e17
MIN_EPOCHS, MAX_EPOCHS = 2, 40
# For finetune.device_batch = 0. On a CPU, 32 images need over 4 GB.
CPU_DEVICE_BATCH_SIZE, GPU_DEVICE_BATCH_SIZE = 8, 32
MIN_LABEL_PROBABILITY = 1e-3  # Bounds the effect of one mislabeled image on the choice between the two solutions.


class FinetuneResult(NamedTuple):
    solution: Solution  # The one to save.
    frozen_solution: Solution  # Only this one has a held-out prediction for every image.
    history: list[EpochRecord]


class FinetuneObjective:
    """The first stage of an `AttentionNetwork` as a loss, with an auxiliary classifier on the global feature.

    The auxiliary loss keeps the class token trained, because localization and OOD detection read it.
    """

    def __init__(self, network: AttentionNetwork) -> None:
        assert network.heads.classifier is not None
        self.main_pass, self.localization_pass = network.main_pass, network.localization_pass
        self.heads, self.classifier = network.heads, network.heads.classifier
        head = self.classifier.head
        self.auxiliary_head = nn.Linear(self.main_pass.backbone.embed_dim, head.out_features, device=head.weight.device)
        self.module = nn.ModuleList([self.main_pass.backbone, self.classifier, self.auxiliary_head])
        with torch.no_grad():
            for parameter in self.auxiliary_head.parameters():
                parameter.zero_()
            for parameter in head.parameters():  # Start from the calibrated logits.
                parameter.mul_(network.member_weights[0, 0])

    def compute_loss(self, batch: tuple[ImageBatch, Tensor], labels: Tensor) -> LossOutput:
        images, crop_boxes = batch
        features = self._extract_features(images, crop_boxes)
        with torch.autocast(labels.device.type, enabled=False):
            features = map_tensors(lambda value: value.float() if value.is_floating_point() else value, features)
            token_boxes = self.main_pass.get_token_boxes(features)
            with torch.no_grad():  # The boxes follow the attention, which gets the gradient.
                _, parts = self.heads.pool_main_pass(features, token_boxes, images.image_sizes, None)
            coverage = parts.compute_coverage(token_boxes) if parts else None
            pooled = self.classifier.pool(features.tokens, self.classifier.attend(features.tokens), coverage)
            logits = self.classifier.head(pooled.features)
            losses = _compute_cross_entropy(logits, labels)
            if torch.is_grad_enabled():
                global_features = functional.layer_norm(features.global_features, features.global_features.shape[1:])
                losses = losses + _compute_cross_entropy(self.auxiliary_head(global_features), labels)
        return LossOutput(losses, logits, compute_normalized_entropy(pooled.attention))

    def _extract_features(self, images: ImageBatch, crop_boxes: Tensor) -> PassFeatures:
        """Treat each crop as the whole image: with a localization pass, the subject is found inside it."""
        if self.localization_pass is None:
            return self.main_pass.encode_crops(images, crop_boxes)
        # Autocast would cache the weights that it casts here, and reuse them without gradients in the main pass.
        with torch.no_grad(), torch.autocast(crop_boxes.device.type, enabled=False):
            foreground = self.localization_pass.find_foreground(self.localization_pass.encode_crops(images, crop_boxes))
        features: PassFeatures = self.main_pass(images, foreground)
        return features


class FinetuneTrainer:
    """`build_backend` builds the untrained network for an architecture, with the same weights on every call."""

    def __init__(
        self,
        store: FeatureStore,
        labels: np.ndarray,
        recipe: Recipe,
        build_backend: Callable[[Architecture], TorchBackend],
    ) -> None:
        self.store, self.labels, self.recipe, self.build_backend = store, labels, recipe, build_backend
        self.settings, self.device_config = recipe.finetune, store.backend.device_config.for_gradients()
        default_size = GPU_DEVICE_BATCH_SIZE if self.device_config.is_cuda else CPU_DEVICE_BATCH_SIZE
        self.device_batch_size = self.settings.device_batch or default_size

    def train(self) -> FinetuneResult:
        self._log_projected_duration()
        frozen = ClosedFormTrainer(self.store, self.labels, self.recipe, self.build_backend).train()
        dataset, architecture = replace(self.store.dataset, groups=frozen.groups), frozen.backend.architecture
        split = split_validation(
            dataset, self.labels, self.settings.validation, self.recipe.seed, "finetune.validation"
        )
        if len(split.validation) < MIN_HELD_OUT_IMAGES:
            logger.warning(
                f"The backbone is not fine-tuned: that needs {MIN_HELD_OUT_IMAGES} validation images, and there are "
                f"{len(split.validation)}. Add images, or raise finetune.validation."
            )
            return FinetuneResult(frozen, frozen, [])

        # The starting point must not have seen the validation images either.
        store = FeatureStore(self.build_backend(architecture), _select_images(dataset, split.training))
        network = _get_network(ClosedFormTrainer(store, self.labels[split.training], self.recipe).train().backend)
        history, kept_epoch = self._tune(network, architecture, split)
        if kept_epoch == 0:
            logger.warning("No epoch lowered the validation loss, so the model keeps the frozen backbone.")
            return FinetuneResult(frozen, frozen, history)

        backend = self.build_backend(architecture)
        _get_network(backend).main_pass.backbone.load_state_dict(network.main_pass.backbone.state_dict())
        tuned_mask = np.isin(np.arange(len(self.labels)), split.training)
        tuned = ClosedFormTrainer(FeatureStore(backend, dataset), self.labels, self.recipe, None, tuned_mask).train()
        return FinetuneResult(self._select_solution(frozen, tuned, kept_epoch), frozen, history)

    def _tune(self, network: AttentionNetwork, architecture: Architecture, split: ValidationSplit) -> FitResult:
        settings, backbone = self.settings, network.main_pass.backbone
        images = ImageStore(self.store.dataset.samples, architecture.canvas, self.device_config.device)
        get_view_box = get_square_box if network.main_pass.center_crop else get_full_box

        def load_batch(indices: list[int], noise: Tensor | None) -> tuple[ImageBatch, Tensor]:
            batch = images.load(indices)
            crop_boxes = get_view_box(batch.image_sizes)
            if noise is None:
                return batch, crop_boxes
            crop_boxes = flip_randomly(crop_randomly(crop_boxes, noise[:, :4], settings.min_crop_area), noise[:, 4])
            return jitter_colors(batch, noise[:, 5:8], settings.color_jitter), crop_boxes

        objective, epochs = FinetuneObjective(network), self._count_epochs(network)
        heads = [*objective.classifier.head.parameters(), *objective.auxiliary_head.parameters()]
        *layers, last_layer = backbone.get_layer_parameters()
        layers.append([*last_layer, *objective.classifier.poolings.parameters()])
        for parameter in chain(heads, *layers):
            parameter.requires_grad_()
        # The result, and a checkpoint with two moments and the best epoch while it is being replaced.
        check_free_space(8 * sum(parameter.nbytes for parameter in chain(*layers)))
        data = self.store.dataset.digests, self.labels.tolist(), split.validation.tolist()
        recipe = self.recipe.model_dump(), architecture.model_dump(), self.store.backend.precision, epochs
        task = Task(
            stage="finetune",
            title=TITLE,
            cache_key=compute_cache_key("finetune", data, recipe, hash_weights(backbone)),
            seed=(self.recipe.seed,),
            module=objective.module,
            backbone=backbone,
            labels=self.labels,
            split=split,
            load_batch=load_batch,
            compute_loss=objective.compute_loss,
            create_optimizer=partial(create_finetune_optimizer, heads, layers, settings, epochs),
            epochs=epochs,
            recipe_table="finetune",
            max_gradient_norm=MAX_GRADIENT_NORM,
            early_stopping_epochs=settings.early_stopping_epochs,
        )
        # Batch statistics would invalidate the frozen solution. Falling back to it replaces the convergence check.
        descent = Descent(
            batch=settings.batch, device_batch=self.device_batch_size, freeze_batch_norm=True, check_convergence=False
        )
        return fit(task, descent, self.device_config)

    def _select_solution(self, frozen: Solution, tuned: Solution, kept_epoch: int) -> Solution:
        """Compare the calibrated log loss on the images that both solutions hold out."""
        mask = np.isfinite(frozen.label_scores) & np.isfinite(tuned.label_scores)
        if not mask.any():
            logger.warning("Too few validation images can be scored, so the model keeps the frozen backbone.")
            return frozen
        losses, summaries = [], []
        for solution in (frozen, tuned):
            losses.append(-np.log(solution.label_scores[mask].clip(MIN_LABEL_PROBABILITY)).mean())
            accuracy = compute_percentage(solution.predictions[mask] == self.labels[mask])
            summaries.append(f"{accuracy:.1f}% (loss {losses[-1]:.3f})")
        comparison = f"On {mask.sum():,} validation images: frozen {summaries[0]}, fine-tuned {summaries[1]}."
        if losses[1] < losses[0]:
            logger.info(f"{comparison} The model has the backbone of epoch {kept_epoch}.")
            return tuned
        logger.warning(f"{comparison} The model keeps the frozen backbone.")
        return frozen

    def _count_epochs(self, network: AttentionNetwork) -> int:
        """Count arithmetic rather than time it, so that a resumed run has the same schedule."""
        if self.settings.epochs:
            return self.settings.epochs
        with FlopCounterMode(display=False) as counter:
            self._run_training_pass(network, 1)
        budget = CPU_FLOPS_BUDGET if self.device_config.is_cpu else GPU_FLOPS_BUDGET
        epoch_flops = counter.get_total_flops() * len(self.labels) * (1 - self.settings.validation)
        return int(np.clip(budget / epoch_flops, MIN_EPOCHS, MAX_EPOCHS))

    def _log_projected_duration(self) -> None:
        network = _get_network(self.store.backend)
        batch_size = 2 if self.device_config.is_cpu else self.device_batch_size
        for _ in range(2):  # The first pass initializes kernels.
            start_time = time.perf_counter()
            self._run_training_pass(network, batch_size)
        image_seconds = (time.perf_counter() - start_time) / batch_size / distributed.get_world_size()
        epochs = self._count_epochs(network)
        # Extracting the features of both solutions costs about as much as two more epochs.
        duration = format_duration((epochs + 2) * len(self.labels) * image_seconds)
        logger.info(f"{TITLE} takes about {duration} on this device, for up to {epochs} epochs. Ctrl-C pauses it.")

    def _run_training_pass(self, network: AttentionNetwork, batch_size: int) -> None:
        """Run the backbone's part of a training step on blank images, and wait for the device."""
        size, device = self.recipe.network.canvas, self.device_config.device
        pixels = torch.zeros(batch_size, 3, size, size, dtype=torch.uint8, device=device)
        images = ImageBatch(pixels, torch.full((batch_size, 2), float(size), device=device))
        backbone, localization = network.main_pass.backbone, network.localization_pass
        with torch.no_grad():
            foreground = localization.find_foreground(localization(images)) if localization else None
        backbone.requires_grad_()
        with torch.enable_grad(), self.device_config.autocast():
            output = network.main_pass(images, foreground).global_features.sum()
            output.backward()
        backbone.requires_grad_(False).zero_grad()
        output.item()


def _get_network(backend: TorchBackend) -> AttentionNetwork:
    assert isinstance(backend.ensemble, AttentionNetwork)
    return backend.ensemble


def _select_images(dataset: IndexedDataset, indices: np.ndarray) -> IndexedDataset:
    samples, digests = [dataset.samples[index] for index in indices], [dataset.digests[index] for index in indices]
    groups = np.unique(dataset.groups[indices], return_inverse=True)[1]
    return replace(dataset, samples=samples, digests=digests, groups=groups, signatures=dataset.signatures[indices])


def _compute_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits, labels, label_smoothing=LABEL_SMOOTHING, reduction="none")
