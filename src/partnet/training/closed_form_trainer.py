"""Training on a frozen backbone: a few seconds of gradient steps on cached tokens, then linear heads in closed form.

One model is fitted for each fold and one on every image. The folds' held-out predictions choose every setting that
depends on the data, calibrate the final model and estimate its accuracy.
"""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from partnet.config.architecture import Architecture
from partnet.config.recipe import Recipe
from partnet.data.bursts import merge_similar_groups
from partnet.data.groups import assign_folds
from partnet.data.resizing import prefetch_map
from partnet.errors import PartnetError
from partnet.evaluation.metrics import HeldOut
from partnet.progress import track_progress
from partnet.torch_backend.backend import TorchBackend
from partnet.training.calibration import Calibration, calibrate_members, calibrate_ood_detector, get_default_calibration
from partnet.training.feature_store import FeatureStore
from partnet.training.folds import NEVER_HELD_OUT, Folds
from partnet.training.lda import RunningMoments, fit_ood_detector
from partnet.training.pass_cache import LOAD_BATCH_SIZE
from partnet.training.view_fitting import ViewFitter, get_whole_view

logger = logging.getLogger(__name__)

MAX_SAMPLE_BYTES = 500 * 10**6  # Of tokens in memory
MAX_SAMPLE_IMAGES = 3000
MAX_CALIBRATION_IMAGES = 3000  # Enough to fit a few numbers, and to estimate accuracy within two points
MAX_CALIBRATION_LOGITS = 5 * 10**6


@dataclass(frozen=True)
class Solution:
    backend: TorchBackend  # With the trained network. For network.view='auto' it has the view that was chosen.
    held_out: HeldOut | None
    label_scores: np.ndarray  # (n,) each image's held-out probability of its own label, or NaN
    predictions: np.ndarray  # (n,) the held-out predicted class, or the label
    embeddings: np.ndarray  # (n, N) float16 global features
    folds: np.ndarray  # (n,)
    groups: np.ndarray  # (n,) the data set's groups, with bursts merged


class ClosedFormTrainer:
    """Trains the `AttentionNetwork` of `store.backend`.

    Args:
        build_backend: builds the untrained network for another architecture. Required for network.view='auto'.
        tuned_mask: (n,) the images that the backbone was fine-tuned on. They are never held out.
    """

    def __init__(
        self,
        store: FeatureStore,
        labels: np.ndarray,
        recipe: Recipe,
        build_backend: Callable[[Architecture], TorchBackend] | None = None,
        tuned_mask: np.ndarray | None = None,
    ) -> None:
        self.store, self.labels, self.recipe = store, labels, recipe
        self.build_backend, self.tuned_mask = build_backend, tuned_mask
        self.generator = torch.Generator().manual_seed(recipe.seed)

    @torch.no_grad()
    def train(self) -> Solution:
        view = self._create_view_fitter(self.store.backend)
        groups, folds = self._assign_folds(view.load_scene_features())
        main_pass = view.network.main_pass
        image_bytes = 2 * main_pass.token_count * sum(main_pass.token_dims)
        sample = folds.sample_images(min(MAX_SAMPLE_IMAGES, MAX_SAMPLE_BYTES // image_bytes), self.generator)
        view.fit_first_stage(*sample)
        if view.backend.architecture.view == "auto":
            view = self._select_view(view, *sample)
        view.fit_second_stage(*sample)

        moments, features = self._accumulate_features(view, folds)
        heads, ood_detector = view.network.heads, view.network.ood_detector
        layers = {
            "partnet": heads.classifier.head if heads.classifier else None,
            "image": heads.image_head,
            "closer look": heads.cascade_classifier.head if heads.cascade_classifier else None,
        }
        for name, layer in layers.items():
            if layer is not None:
                view.lda_parameters[name].fit(moments[name][-1].compute()).copy_to_layer(layer)

        label_scores, predictions, held_out = np.full(len(self.labels), np.nan), self.labels.copy(), None
        max_cascade_fraction = self.recipe.solving.doubt if view.cascade_cache else None
        if folds.held_out_mask.any():
            assert ood_detector is not None
            calibration, calibration_indices = self._calibrate(view, folds, moments, features, max_cascade_fraction)
            confidences = np.zeros(len(self.labels), np.float32)
            for indices, logits in _iterate_held_out_logits(view, folds, moments, features, folds.held_out_mask):
                probabilities = calibration.compute_probabilities(logits)
                label_scores[indices] = probabilities.gather(1, folds.labels[indices.tolist(), None])[:, 0].numpy()
                confidences[indices], predictions[indices] = (value.numpy() for value in probabilities.max(dim=1))
            arrays = confidences, predictions == self.labels, groups, self.labels
            held_out = HeldOut(*(array[calibration_indices] for array in arrays))
            fit_ood_detector(ood_detector, moments["image"][-1].compute())
        else:
            calibration = get_default_calibration(len(view.network.member_names), max_cascade_fraction)
            view.network.ood_detector = None
        view.network.member_weights.copy_(calibration.member_weights)
        view.network.cascade_threshold.fill_(calibration.cascade_threshold)
        embeddings, fold_indices = features["image"].numpy(), folds.fold_indices.numpy()
        return Solution(replace(view.backend), held_out, label_scores, predictions, embeddings, fold_indices, groups)

    def _create_view_fitter(self, backend: TorchBackend) -> ViewFitter:
        solving = self.recipe.solving
        return ViewFitter(backend, self.store, solving.folds, solving.steps, self.recipe.seed)

    def _assign_folds(self, scene_features: Tensor) -> tuple[np.ndarray, Folds]:
        labels, fold_count = torch.from_numpy(self.labels), self.recipe.solving.folds
        class_means = torch.zeros(int(labels.max()) + 1, scene_features.shape[1]).index_add(0, labels, scene_features)
        if (class_means / labels.bincount()[:, None]).std(dim=0).max() < 1e-4:
            raise PartnetError(
                "There is nothing to learn: the backbone gives every class the same features. "
                "Check that the classes do not hold copies of the same images."
            )
        groups = self.store.dataset.groups
        if self.tuned_mask is None:  # Fine-tuned features make the images of one class look like a burst.
            groups = merge_similar_groups(groups, scene_features.numpy(), self.labels)
        if (group_count := len(np.unique(groups))) < len(np.unique(self.store.dataset.groups)):
            logger.info(f"Similar frames, such as those of a burst, are held out together: {group_count:,} groups.")
        fold_indices = assign_folds(self.labels, groups, fold_count, self.recipe.seed)
        if self.tuned_mask is not None:
            fold_indices[np.isin(groups, groups[self.tuned_mask])] = NEVER_HELD_OUT
        return groups, Folds(labels, torch.from_numpy(fold_indices), fold_count)

    def _select_view(self, subject_view: ViewFitter, indices: Sequence[int], folds: Folds) -> ViewFitter:
        """Keep the crop around the subject unless the whole image has a lower held-out loss."""
        assert self.build_backend is not None
        architecture = subject_view.backend.architecture
        if folds.held_out_mask.any():
            whole_view = self._create_view_fitter(
                self.build_backend(get_whole_view(architecture, subject_view.network))
            )
            whole_view.fit_first_stage(indices, folds)
            subject_loss, whole_loss = subject_view.get_held_out_loss(), whole_view.get_held_out_loss()
            logger.info(f"Held-out loss by view: subject {subject_loss:.3f}, whole {whole_loss:.3f}.")
            if whole_loss < subject_loss:
                return whole_view
        architecture = architecture.model_copy(update={"view": "subject"})
        subject_view.backend = replace(subject_view.backend, architecture=architecture)
        return subject_view

    def _accumulate_features(
        self, view: ViewFitter, folds: Folds
    ) -> tuple[dict[str, list[RunningMoments]], dict[str, Tensor]]:
        """Pool every image with every fold's heads.

        Returns:
            By member name: the moments of each model's training images, and (n, F) float16 features, each from the
            model that holds its image out. 'image' is always included, for the OOD detector.
        """
        dims = {name: sum(parameters.layer_dims) for name, parameters in view.lda_parameters.items()}
        dims["image"] = view.network.main_pass.backbone.embed_dim
        moments = {
            name: [RunningMoments(folds.class_count, dim) for _ in view.fold_heads] for name, dim in dims.items()
        }
        held_out_features = {
            name: torch.zeros(len(self.labels), dim, dtype=torch.float16) for name, dim in dims.items()
        }
        batches = [list(indices) for indices in batched(range(len(self.labels)), LOAD_BATCH_SIZE)]
        with track_progress("Fitting the classifiers", len(self.labels)) as advance:
            for indices, inputs in zip(batches, prefetch_map(view.load_batch, batches, 2), strict=True):
                labels, fold_indices = folds.labels[indices], folds.fold_indices[indices]
                for fold, member_features in enumerate(view.pool_batch(inputs)):
                    training_mask = fold_indices != fold
                    for name, features in member_features.items():
                        moments[name][fold].add(features[training_mask], labels[training_mask])
                        rows = ~training_mask | (fold_indices == NEVER_HELD_OUT)
                        held_out_features[name][torch.tensor(indices)[rows]] = features[rows].half()
                advance(len(indices))
        return moments, held_out_features

    def _calibrate(
        self,
        view: ViewFitter,
        folds: Folds,
        moments: dict[str, list[RunningMoments]],
        features: dict[str, Tensor],
        max_cascade_fraction: float | None,
    ) -> tuple[Calibration, np.ndarray]:
        """Calibrate the members and the OOD detector on a sample of held-out images, whose indices are returned."""
        candidates = folds.held_out_mask.nonzero()[:, 0]
        count = min(MAX_CALIBRATION_IMAGES, max(500, MAX_CALIBRATION_LOGITS // folds.class_count))
        mask = torch.zeros_like(folds.held_out_mask)
        selected = torch.randperm(len(candidates), generator=self.generator)[:count]
        mask[candidates[selected]] = True
        index_batches, logits = zip(*_iterate_held_out_logits(view, folds, moments, features, mask), strict=True)
        indices = np.concatenate(index_batches)

        assert view.network.ood_detector is not None
        fold_detector, distances = copy.deepcopy(view.network.ood_detector).cpu(), []
        for fold, rows in folds.list_held_out().items():
            fit_ood_detector(fold_detector, moments["image"][fold].compute())
            selected = rows[mask[rows]]
            distances.append(fold_detector.compute_distances(features["image"][selected]))
        calibrate_ood_detector(view.network.ood_detector, torch.cat(distances))
        labels = folds.labels[indices.tolist()]
        return calibrate_members(torch.cat(logits), labels, max_cascade_fraction), np.sort(indices)


def _iterate_held_out_logits(
    view: ViewFitter, folds: Folds, moments: dict[str, list[RunningMoments]], features: dict[str, Tensor], mask: Tensor
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Yield the indices and the (B, M, C) member logits of the held-out images in `mask`."""
    names = view.network.member_names
    for fold, rows in folds.list_held_out().items():
        classifiers = {name: view.lda_parameters[name].fit(moments[name][fold].compute()) for name in names}
        for indices in rows[mask[rows]].split(256):
            logits = [classifiers[name].compute_logits(features[name][indices].float()) for name in names]
            yield indices.numpy(), torch.stack(logits, dim=1)
