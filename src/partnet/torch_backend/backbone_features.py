"""Features from a pretrained backbone, for a review that has no model."""

from collections.abc import Iterator, Sequence
from itertools import batched, chain

import numpy as np
import torch

from partnet.config.architecture import Precision
from partnet.data.resizing import load_resized_image, prefetch_map
from partnet.data.samples import Sample
from partnet.errors import PhotoError
from partnet.inference.onnx_session import count_session_workers
from partnet.inference.prediction import Failure
from partnet.models.adapters import create_adapter
from partnet.models.backbones import create_backbone
from partnet.torch_backend.device import select_device_config
from partnet.torch_backend.optimization import compile_function
from partnet.torch_backend.workers import count_workers, create_worker_pool

IMAGE_SIZE = 224
CPU_BATCH_SIZE, GPU_BATCH_SIZE = 8, 64


def embed_samples(
    samples: Sequence[Sample], backbone_name: str, device: str | None, precision: Precision
) -> Iterator[np.ndarray | Failure]:
    """Yield the global feature of each whole sample, resized to a square, in order."""
    config = select_device_config(device, precision)
    adapter = create_adapter(create_backbone(backbone_name, True, num_classes=0), [IMAGE_SIZE]).eval().to(config.device)
    embed = compile_function(lambda module, crops: module(crops.float()).global_feature, adapter, config)
    size, batch_size = adapter.get_input_size(IMAGE_SIZE), CPU_BATCH_SIZE if config.is_cpu else GPU_BATCH_SIZE

    def load_pixels(sample: Sample) -> np.ndarray | Failure:
        try:
            return np.asarray(load_resized_image(sample, 2 * size).image.resize((size, size)))
        except PhotoError as error:
            return Failure(sample, str(error))

    @torch.no_grad()
    def embed_batch(batch: Sequence[np.ndarray | Failure]) -> list[np.ndarray | Failure]:
        if not (pixels := [item for item in batch if not isinstance(item, Failure)]):
            return list(batch)
        crops = torch.from_numpy(np.stack(pixels)).to(config.device).permute(0, 3, 1, 2)
        rows = iter(embed(crops).float().cpu().numpy())
        return [item if isinstance(item, Failure) else next(rows) for item in batch]

    worker_count = count_session_workers() if config.int8 else count_workers(config.device)
    batches = batched(prefetch_map(load_pixels, samples, 2 * batch_size), batch_size)
    with create_worker_pool(worker_count) as pool:
        yield from chain.from_iterable(pool.map(embed_batch, batches, buffersize=2 * worker_count))
