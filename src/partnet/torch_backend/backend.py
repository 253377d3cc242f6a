"""The torch backend: a network on a device. Training and prediction share it."""

import copy
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from partnet.config.architecture import Architecture
from partnet.data.resizing import ResizedImage, pad_images
from partnet.data.samples import Sample
from partnet.data.selective_search import run_selective_search
from partnet.errors import PartnetError
from partnet.inference.backend import NetworkOutput
from partnet.inference.onnx_session import count_session_workers
from partnet.models.box_ops import ImageBatch, compute_box_area
from partnet.models.build import Network
from partnet.models.encoder import NetworkInput
from partnet.models.proposal_filter import ProposalFilter
from partnet.models.proposals import sample_by_area
from partnet.models.tensor_ops import map_tensors
from partnet.serialization.metadata import BackboneSpec, ModelMetadata
from partnet.torch_backend.device import DeviceConfig
from partnet.torch_backend.fallback import Float32Fallback
from partnet.torch_backend.gpu_decoding import DeviceImage, GpuDecoder, collate_on_device, has_hardware_decoder
from partnet.torch_backend.logits_module import LogitsModule
from partnet.torch_backend.optimization import bind_optimized_module, optimize_module
from partnet.torch_backend.subsampling import can_subsample_regions
from partnet.torch_backend.workers import count_workers, create_worker_pool

if TYPE_CHECKING:
    from onnx import ModelProto


@dataclass(frozen=True)
class TorchBackend:
    """Implements `inference.backend.Backend`. Creating one moves the modules to the device."""

    architecture: Architecture
    backbones: list[BackboneSpec]
    ensemble: Network  # The float32 network, which training changes and checkpoints store.
    proposal_filter: ProposalFilter | None
    device_config: DeviceConfig
    process_id: int = field(default_factory=os.getpid, init=False)

    def __post_init__(self) -> None:
        self.modules.eval().to(self.device_config.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # Freeing one large block makes glibc keep such blocks for reuse (mallopt's dynamic threshold).
        # Otherwise each layer's output is fresh memory, and page faults take a tenth of the time.
        torch.empty(31 * 2**20, dtype=torch.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the optimized variants, which hold device-specific state."""
        return type(self), (self.architecture, self.backbones, self.ensemble, self.proposal_filter, self.device_config)

    @property
    def modules(self) -> nn.Module:
        return group_modules(self.ensemble, self.proposal_filter)

    @property
    def precision(self) -> str:
        return self.device_config.precision

    @property
    def is_cpu(self) -> bool:
        return self.device_config.is_cpu

    @property
    def batch_size(self) -> int:
        """A CPU is fastest when a batch's activations fit in its cache."""
        device, is_cnn = self.device_config.device, self.ensemble.family == "cnn"
        if device.type == "cpu":
            return 1 if is_cnn and self.architecture.size > 224 else 8
        if is_cnn or not self.device_config.is_cuda:
            return 32
        # A GPU finishes a transformer's short kernels faster than Python launches them, unless the batch is large.
        gigabytes: int = torch.cuda.get_device_properties(device).total_memory // 10**9
        return min(max(32, 4 * gigabytes), 256)

    @property
    def worker_count(self) -> int:
        if self.device_config.is_cuda:
            return 2  # One runs its Python while the other waits for the GPU.
        return count_session_workers() if self.device_config.int8 else count_workers(self.device_config.device)

    @property
    def uses_selective_search(self) -> bool:
        return self.architecture.proposer != "dpp" and self.architecture.needs_streams

    @cached_property
    def reference_model(self) -> Network:
        """The float32 variant for inference. Like `optimized_model`, read it only once the large layers are trained."""
        return optimize_module(self.ensemble, DeviceConfig(self.device_config.device))

    @cached_property
    def optimized_model(self) -> Network:
        """The variant in the device's precision. It shares the heads and buffers of `ensemble`."""
        if self.precision == "float32":
            return self.reference_model
        model = optimize_module(self.ensemble, self.device_config, can_subsample_regions(self.architecture))
        if self.architecture.steady and hasattr(getattr(model, "encoder", None), "localization_backbone"):
            # A crop box that moves by one pixel changes every patch, so the localization pass stays in float32.
            backbone = self.reference_model.get_submodule("encoder.backbone")
            model.get_submodule("encoder").localization_backbone = backbone
        return model

    @cached_property
    def _compiled_model(self) -> Callable[..., NetworkOutput[Tensor]]:
        return self._add_fallback(self.compile_function(nn.Module.__call__))

    def _add_fallback(self, model: Callable[..., NetworkOutput[Tensor]]) -> Callable[..., NetworkOutput[Tensor]]:
        has_fallback = self.architecture.steady and self.precision != "float32"
        return Float32Fallback(model, self.reference_model) if has_fallback else model

    def trace_network(self, metadata: ModelMetadata) -> ModelProto:
        """Return the whole prediction as an ONNX model, in int8 or float32. The device must be the CPU."""
        from partnet.tracing.network import trace_network

        part_count = self.architecture.detectors * metadata.has_parts
        model = self._add_fallback(self.optimized_model)
        return trace_network(model, self.architecture.canvas, len(metadata.class_names), part_count)

    def compile_function[Result](self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Return `function(network, *inputs)` as a function of `inputs`, with the numerics of prediction.

        See `optimization.compile_function` for what `function` may do.
        """
        return bind_optimized_module(function, self.optimized_model, self.device_config)

    def create_worker_pool(self) -> ThreadPoolExecutor:
        return create_worker_pool(self.worker_count)

    def decode_on_device(self, samples: Sequence[Sample]) -> list[ResizedImage | None]:
        return self._gpu_decoder.decode(samples) if self._gpu_decoder else [None] * len(samples)

    @cached_property
    def _gpu_decoder(self) -> GpuDecoder | None:
        """float32 is the reference, so it keeps Pillow's exact pixels. Selective Search needs them on the CPU."""
        device = self.device_config.device
        is_usable = self.precision != "float32" and not self.uses_selective_search and has_hardware_decoder(device)
        return GpuDecoder(device, self.architecture.canvas) if is_usable else None

    def collate(self, images: Sequence[ResizedImage]) -> ImageBatch:
        """Pad `images` into one batch: on the CPU, unless some of them are already on the device."""
        size = self.architecture.canvas
        if any(isinstance(image, DeviceImage) for image in images):
            return collate_on_device(images, size, self.device_config.device)
        # Torch reuses pinned memory, and a GPU copies from it asynchronously.
        pixels = torch.empty(len(images), size, size, 3, dtype=torch.uint8, pin_memory=self.device_config.is_cuda)
        image_sizes = torch.from_numpy(pad_images(pixels.numpy(), list(images)))
        return ImageBatch(pixels.permute(0, 3, 1, 2), image_sizes)

    def to_device[Batch](self, batch: Batch) -> Batch:
        return self.device_config.to_device(batch)

    def select_proposals(self, candidates: Tensor, images: ImageBatch | None) -> Tensor:
        """(B, R, 4): Selective Search's `candidates`, filtered if the architecture says so, and sampled to DPP's R.

        `images` may be None if there is no proposal filter.
        """
        proposals = []
        for index, boxes in enumerate(candidates):
            boxes = boxes[compute_box_area(boxes) > 0]
            if self.proposal_filter is not None:
                assert images is not None
                image = ImageBatch(images.pixels[index, None], images.image_sizes[index, None])
                boxes = boxes[self.proposal_filter(image, boxes[None])[0]]
            proposals.append(sample_by_area(boxes, self.architecture.regions))
        return torch.stack(proposals)

    @torch.inference_mode()
    def run(
        self, images: Sequence[ResizedImage], all_members: bool = False, class_mask: np.ndarray | None = None
    ) -> NetworkOutput[np.ndarray]:
        self._check_not_forked()
        batch, proposals = self.to_device(self.collate(images)), None
        if self.uses_selective_search:
            proposals = self.select_proposals(self.to_device(find_candidates(images)), batch)
        mask = None if class_mask is None else torch.from_numpy(class_mask).expand(len(images), -1)
        return self.run_network(NetworkInput(batch, proposals, class_mask=mask), all_members)

    @torch.inference_mode()
    def run_network(self, inputs: NetworkInput, all_members: bool = False) -> NetworkOutput[np.ndarray]:
        """Like `run`, for `inputs` that may already hold cached proposals and features."""
        output: NetworkOutput[Any] = self._compiled_model(self.to_device(inputs), all_members)
        return map_tensors(lambda tensor: tensor.cpu().numpy(), output)

    def to_float32(self) -> TorchBackend:
        if self.precision == "float32":
            return self
        return replace(self, device_config=DeviceConfig(self.device_config.device))

    def to_module(self) -> nn.Module:
        self.check_is_self_contained()
        return LogitsModule(copy.deepcopy(self.ensemble), self.architecture.canvas).eval()

    def check_is_self_contained(self) -> None:
        if self.uses_selective_search:
            raise PartnetError(
                f"This model has network.proposer = '{self.architecture.proposer}', which runs in OpenCV, so it "
                "cannot be converted to a torch module or exported. Train with network.proposer = 'dpp'."
            )

    def _check_not_forked(self) -> None:
        """CUDA and OpenMP's threads do not survive a fork, and the first operation would hang."""
        if os.getpid() != self.process_id and (not self.device_config.is_cpu or torch.get_num_threads() > 1):
            raise PartnetError(
                "This model was loaded before the process forked, and torch cannot run it here. Use the 'spawn' or "
                "'forkserver' start method or, on a CPU, call torch.set_num_threads(1) in the child process."
            )


def group_modules(ensemble: Network, proposal_filter: ProposalFilter | None) -> nn.Module:
    """Everything that has weights, under the names that checkpoints use."""
    modules = {"ensemble": ensemble, "proposal_filter": proposal_filter}
    return nn.ModuleDict({name: module for name, module in modules.items() if module is not None})


def find_candidates(images: Sequence[ResizedImage]) -> Tensor:
    """(B, candidates, 4) Selective Search boxes in canvas pixels, padded with empty boxes."""
    return torch.from_numpy(np.stack([run_selective_search(image) for image in images]))
