"""A linear layer that casts its weights once, and uses oneDNN's kernels on x86 CPUs.

`nn.Linear` leaves float32 to MKL, which uses no AVX-512 on AMD's CPUs. Autocast casts its weights on each call.
"""

from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import has_torch_function

from partnet.torch_backend.device import has_fast_bfloat16, has_onednn


class FloatLinear(nn.Module):
    def __init__(self, layer: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias, self.dtype = layer.weight, layer.bias, dtype
        device = layer.weight.device
        self.uses_onednn = has_onednn(device) and (dtype == torch.float32 or has_fast_bfloat16(device))

    @cached_property
    def cast_parameters(self) -> tuple[Tensor, Tensor | None]:
        return self.weight.detach().to(self.dtype), None if self.bias is None else self.bias.detach().to(self.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.dtype)
        if not self.uses_onednn or has_torch_function((inputs,)):  # A tracer must see the standard function.
            return functional.linear(inputs, *self.cast_parameters)
        output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, *self.cast_parameters, "none", [], "")
        return output
