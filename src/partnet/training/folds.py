"""Cross-validation folds. K folds give K + 1 models: the last one trains on every image, and is the one saved."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

NEVER_HELD_OUT = -1
MIN_HELD_OUT_IMAGES = 4
MIN_SAMPLED_PER_CLASS = 10


@dataclass(frozen=True)
class Folds:
    labels: Tensor  # (n,) class indices
    fold_indices: Tensor  # (n,) from 0 to K - 1, or NEVER_HELD_OUT
    fold_count: int

    @cached_property
    def class_count(self) -> int:
        return int(self.labels.max()) + 1

    @cached_property
    def held_out_mask(self) -> Tensor:
        """(n,): an image can be scored if the other folds have its class and one more. All false if too few can."""
        mask = torch.zeros_like(self.labels, dtype=torch.bool)
        for fold in range(self.fold_count):
            training_mask = self.get_training_mask(fold)
            known_mask = self.labels[training_mask].bincount(minlength=self.class_count) > 0
            mask |= ~training_mask & known_mask[self.labels] & (known_mask.sum() > 1)
        return mask & (mask.sum() >= MIN_HELD_OUT_IMAGES)

    def get_training_mask(self, fold: int) -> Tensor:
        return self.fold_indices != fold

    def list_held_out(self) -> dict[int, Tensor]:
        """The indices of the images that each fold's model scores, for the folds that have any."""
        folds = self.fold_indices[self.held_out_mask].unique().tolist()
        return {fold: (self.held_out_mask & (self.fold_indices == fold)).nonzero()[:, 0] for fold in folds}

    def sample_images(self, max_count: int, generator: torch.Generator) -> tuple[list[int], Folds]:
        """Return at most `max_count` image indices and their folds, with the classes numbered again.

        Classes are sampled evenly. If that would leave each too few images to learn from, only some classes are.
        """
        order = torch.randperm(len(self.labels), generator=generator)
        order = order[self.labels[order].argsort(stable=True)]
        labels = self.labels[order]
        ranks = torch.arange(len(labels)) - torch.searchsorted(labels, labels)
        class_ranks = torch.randperm(self.class_count, generator=generator)[labels]
        priorities = ranks // MIN_SAMPLED_PER_CLASS * self.class_count + class_ranks
        indices = order[priorities.argsort(stable=True)[:max_count]].sort().values
        labels = self.labels[indices].unique(return_inverse=True)[1]
        return indices.tolist(), Folds(labels, self.fold_indices[indices], self.fold_count)
