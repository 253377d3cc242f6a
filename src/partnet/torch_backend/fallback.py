"""The float32 fallback of `network.steady`: a low-margin prediction is computed again without reduced precision."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from partnet.inference.backend import NetworkOutput
from partnet.models.build import Network
from partnet.models.encoder import NetworkInput
from partnet.models.tensor_ops import compute_top2_margin, run_on_subset

# The margins that int8 can overturn, as fractions of the highest probability. docs/backends.md gives their origin.
FALLBACK_MARGINS = {"attention": 0.35, "vit": 0.35, "cnn": 0.1}
PART_MODEL_FALLBACK_MARGIN = 0.5  # Quantization also moves the boxes that part-level models crop.


class Float32Fallback(nn.Module):
    def __init__(self, optimized_model: Callable[..., NetworkOutput[Tensor]], reference_model: Network) -> None:
        super().__init__()
        self.optimized_model, self.reference_model = optimized_model, reference_model
        has_part_models, family = bool(getattr(reference_model, "part_models", None)), reference_model.family
        self.min_margin = PART_MODEL_FALLBACK_MARGIN if has_part_models else FALLBACK_MARGINS[family]

    def forward(self, inputs: NetworkInput, all_members: bool = False) -> NetworkOutput[Tensor]:
        output: NetworkOutput[Tensor] = self.optimized_model(inputs, all_members)
        low_margin_mask = compute_top2_margin(output.probabilities) < output.probabilities.amax(dim=1) * self.min_margin
        run_reference = partial(self.reference_model, all_members=all_members)
        return run_on_subset(run_reference, low_margin_mask, (inputs._replace(features=None),), output)
