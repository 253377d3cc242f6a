"""Decoded training images, kept on the device and in host memory so that each file is decoded once."""

import os
import threading
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from partnet.data.resizing import load_resized_image
from partnet.data.samples import Sample
from partnet.models.box_ops import ImageBatch

MAX_HOST_BYTES = 2 * 10**9  # Shared by all ranks on one machine.
DEVICE_MEMORY_FRACTION = 1 / 8  # Of the GPU memory that is free when training starts.


class ImageStore:
    """Loads batches of images onto a device. Images beyond both memory budgets are decoded on every use."""

    def __init__(self, samples: Sequence[Sample], canvas_size: int, device: torch.device) -> None:
        self.samples, self.canvas_size, self.device = samples, canvas_size, device
        self._images: dict[int, Tensor] = {}
        self._lock = threading.Lock()
        self._free_bytes = {torch.device("cpu"): MAX_HOST_BYTES // int(os.environ.get("LOCAL_WORLD_SIZE", 1))}
        if device.type == "cuda":
            device_bytes = int(torch.cuda.mem_get_info(device)[0] * DEVICE_MEMORY_FRACTION)
            self._free_bytes = {device: device_bytes} | self._free_bytes

    def load(self, indices: Sequence[int]) -> ImageBatch:
        """Return the images on the device, as the network takes them. Safe to call from several threads."""
        shape = len(indices), self.canvas_size, self.canvas_size, 3
        pixels, image_sizes = torch.zeros(shape, dtype=torch.uint8, device=self.device), []
        for row, index in enumerate(indices):
            image = self._images[index] if index in self._images else self._decode(index)
            height, width, _ = image.shape
            pixels[row, :height, :width] = copy_to_device(image, self.device)
            image_sizes.append((width, height))
        return ImageBatch(pixels.permute(0, 3, 1, 2), copy_to_device(torch.tensor(image_sizes).float(), self.device))

    def _decode(self, index: int) -> Tensor:
        image = torch.from_numpy(np.array(load_resized_image(self.samples[index], self.canvas_size).image))
        with self._lock:
            device = next((device for device, free in self._free_bytes.items() if free >= image.nbytes), None)
            if device is not None and index not in self._images:
                self._free_bytes[device] -= image.nbytes
                self._images[index] = image = copy_to_device(image, device)
        return image


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy through pinned memory, because a copy from pageable memory waits for all queued GPU work."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
