"""Selecting the device, and the precision at which it is fastest."""

import os
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from partnet.config.architecture import Precision
from partnet.errors import PartnetError
from partnet.inference.onnx_session import has_onnx_runtime
from partnet.models.box_ops import ImageBatch, crop_and_resize, get_full_box
from partnet.models.tensor_ops import map_tensors


@dataclass(frozen=True)
class DeviceConfig:
    device: torch.device
    bfloat16: bool = False
    int8: bool = False  # For inference, including feature extraction. It takes precedence over `bfloat16`.

    @property
    def precision(self) -> str:
        return "int8" if self.int8 else "bfloat16" if self.bfloat16 else "float32"

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    def to_device[Batch](self, batch: Batch) -> Batch:
        """Move every tensor in nested tuples and dicts."""
        return map_tensors(lambda tensor: tensor.to(self.device, non_blocking=self.is_cuda), batch)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bfloat16")

    def for_gradients(self) -> DeviceConfig:
        return replace(self, int8=False)


def select_device_config(device: str | None = None, precision: Precision = "auto") -> DeviceConfig:
    try:
        if device and device != "auto":
            selected = torch.device(device)
        else:
            selected = torch.device("cpu") if precision == "int8" else _find_best_device()
        if selected.type == "cuda" and selected.index is None:
            selected = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.zeros(1, device=selected).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise PartnetError(f"The device '{device}' cannot be used ({cause}). Try --device cpu.") from error
    has_int8 = selected.type == "cpu" and has_onnx_runtime()
    if precision == "auto":
        return DeviceConfig(selected, has_fast_bfloat16(selected), has_int8)
    if precision == "int8" and not has_int8:
        cause = "ONNX Runtime is not installed" if selected.type == "cpu" else f"the device is '{selected}'"
        raise PartnetError(f"precision 'int8' runs in ONNX Runtime on a CPU, and {cause}. Use precision 'auto'.")
    return DeviceConfig(selected, precision == "bfloat16", precision == "int8")


def has_onednn(device: torch.device) -> bool:
    """Whether it is an x86 CPU for which oneDNN has fast kernels."""
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and has_avx2 and torch.backends.mkldnn.is_available()


def has_cudnn(device: torch.device) -> bool:
    """Whether it is a GPU with cuDNN's fused bfloat16 kernels. Torch calls AMD's GPUs `cuda` too."""
    is_nvidia = device.type == "cuda" and torch.version.cuda is not None
    return is_nvidia and torch.backends.cudnn.is_available() and has_fast_bfloat16(device)


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    # Other CPUs emulate it, many times slower than float32. Those with AMX have this capability too.
    uses_avx512 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return uses_avx512 and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def agrees_with_cpu(device: torch.device) -> bool:
    """Compare the kinds of operation that the network relies on between `device` and the CPU."""
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (2, 3, 32, 32), generator=generator, dtype=torch.uint8)
    kernel = torch.randn(16, 3, 4, 4, generator=generator)

    def run_operations(target: torch.device) -> Tensor:
        image_sizes = torch.tensor([[32.0, 20.0], [24.0, 32.0]], device=target)
        crops = crop_and_resize(ImageBatch(pixels.to(target), image_sizes), get_full_box(image_sizes), 16) / 255
        tokens = functional.conv2d(crops, kernel.to(target), stride=4).flatten(2)[:, None]
        mask = torch.ones(16, 16, dtype=torch.bool, device=target).tril()
        attended = functional.scaled_dot_product_attention(tokens, tokens, tokens, mask)
        return attended.gather(3, attended.topk(4).indices).cpu()

    try:
        return torch.allclose(run_operations(device), run_operations(torch.device("cpu")), atol=1e-3)
    except RuntimeError:
        return False


def _find_best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    if torch.backends.mps.is_available() and agrees_with_cpu(torch.device("mps")):
        return torch.device("mps")
    return torch.device("cpu")
