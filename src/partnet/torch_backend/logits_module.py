"""The network as a plain image classifier, for `Model.to_module`."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from partnet.models.box_ops import ImageBatch
from partnet.models.build import Network
from partnet.models.encoder import NetworkInput


class LogitsModule(nn.Module):
    """(B, 3, H, W) RGB values from 0 to 255, uint8 or float, to (B, C) logits."""

    def __init__(self, ensemble: Network, canvas_size: int) -> None:
        super().__init__()
        self.ensemble, self.canvas_size = ensemble, canvas_size

    def forward(self, pixels: Tensor) -> Tensor:
        scale = min(1.0, self.canvas_size / max(pixels.shape[2:]))
        height, width = (max(1, round(side * scale)) for side in pixels.shape[2:])
        if scale < 1:
            pixels = functional.interpolate(pixels.float(), (height, width), mode="bicubic", antialias=True)
            pixels = pixels.clamp(0, 255)
        canvases = functional.pad(pixels, (0, self.canvas_size - width, 0, self.canvas_size - height))
        image_sizes = torch.tensor([[width, height]] * len(pixels), dtype=torch.float32, device=pixels.device)
        probabilities: Tensor = self.ensemble(NetworkInput(ImageBatch(canvases, image_sizes))).probabilities
        return probabilities.clamp(min=1e-30).log()
