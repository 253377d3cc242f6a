"""The backend interface: from a batch of resized images to the network's output in NumPy arrays."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np

from partnet.data.resizing import ResizedImage
from partnet.data.samples import Sample


class NetworkOutput[Array](NamedTuple):
    """Tensors from the network, or NumPy arrays from a backend, each with one row for each of B images.

    Backends and exported files carry whichever fields the network sets, so a new field needs no change in them.
    """

    probabilities: Array  # (B, C), calibrated if the model is
    member_probabilities: Array  # (B, M, C), zeros for a member that did not run
    embeddings: Array  # (B, D), the image-level feature
    other_shares: Array  # (B, M), each member's share of the label's score that no part holds
    margins: Array  # (B,), the label's lead over the runner-up, in the unit of the shares
    region_boxes: Array  # (B, R, 4) in canvas pixels, empty for a member that did not run
    region_evidence: Array  # (B, R, 2), each region's contribution to the label, and to its lead
    ood_scores: Array | None = None  # (B,), above 1 for an out-of-distribution image
    part_boxes: Array | None = None  # (B, P, 4) in canvas pixels
    part_probabilities: Array | None = None  # (B, P, C), from each part's own regions
    part_shares: Array | None = None  # (B, P)
    part_leads: Array | None = None  # (B, P)
    part_presence: Array | None = None  # (B, P) bool
    part_features: Array | None = None  # (B, P, F)
    background_boxes: Array | None = None  # (B, 1, 4), the best region of the paper's background detector


class Backend(Protocol):
    """Runs one trained network. `run` is thread-safe, and no image's result depends on the rest of its batch."""

    @property
    def precision(self) -> str:
        """'int8', 'bfloat16' or 'float32'."""

    @property
    def is_cpu(self) -> bool: ...

    @property
    def batch_size(self) -> int:
        """The number of images for which one call to `run` is most efficient."""

    @property
    def worker_count(self) -> int:
        """The number of concurrent calls to `run` that saturate the device."""

    def create_worker_pool(self) -> ThreadPoolExecutor:
        """Create `worker_count` threads that share the cores between their calls to `run`."""

    def run(
        self, images: Sequence[ResizedImage], all_members: bool = False, class_mask: np.ndarray | None = None
    ) -> NetworkOutput[np.ndarray]:
        """Run the network on one batch.

        Args:
            all_members: also run the members that an early exit skips, where the backend can.
            class_mask: (C,) bool, the classes that the label may be. By default, all.
        """

    def decode_on_device(self, samples: Sequence[Sample]) -> list[ResizedImage | None]:
        """Decode the samples that the device can, and return None for the others."""

    def to_float32(self) -> Backend:
        """Return the same network in float32 on the same device."""

    def to_module(self) -> Any:
        """Return a copy of the network as a `torch.nn.Module`, from (B, 3, H, W) uint8 to (B, C) logits."""
