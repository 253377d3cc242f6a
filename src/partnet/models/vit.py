"""The region readout: a frozen timm `VisionTransformer` whose class token describes each proposed region."""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from partnet.models.adapters.transformer import (
    apply_residuals,
    compute_class_attention,
    project_patches,
    project_qkv,
    select_positions,
)
from partnet.models.box_ops import ImageBatch, crop_and_resize, get_full_box
from partnet.models.normalization import Normalize

READOUT_BLOCK_COUNT = 3
CHECK_GRID_SIZE = 3


class ViTOutput(NamedTuple):
    """The result of one forward pass."""

    patch_tokens: Tensor  # (B, T, N), after the last block, if they were requested
    intermediate_tokens: Tensor  # (B, T, N), the patch tokens after the middle block
    attention: Tensor  # (B, T), the class token's attention in the last block, summing to 1
    class_tokens: list[Tensor]  # (B, 1, N) before each readout block, and after the last
    keys: list[Tensor]  # (B, heads, prefix tokens + T, N / heads) in each readout block
    values: list[Tensor]


class ViTBackbone(nn.Module):
    """Runs the first `depth` blocks (0 for all) of a timm `VisionTransformer`, at each of the `grid_sizes`."""

    def __init__(self, model: Any, normalize: Normalize, grid_sizes: Iterable[int], depth: int) -> None:
        super().__init__()
        self.normalize, self.patch_embed, self.norm_pre = normalize, model.patch_embed.proj, model.norm_pre
        self.blocks, self.norm = model.blocks[: depth or None], model.norm
        self.patch_size: int = model.patch_embed.patch_size[0]
        self.embed_dim: int = model.embed_dim

        prefix_tokens = torch.cat([token for token in (model.cls_token, model.reg_token) if token is not None], dim=1)
        pos_embed, prefix_count = model.pos_embed, prefix_tokens.shape[1]
        if not model.no_embed_class:
            prefix_tokens, pos_embed = prefix_tokens + pos_embed[:, :prefix_count], pos_embed[:, prefix_count:]
        self.prefix_tokens = nn.Parameter(prefix_tokens.detach())
        self.pos_embed = nn.ParameterDict(
            {
                str(size): resample_abs_pos_embed(pos_embed, [size, size], num_prefix_tokens=0).detach().clone()
                for size in grid_sizes
            }
        )

    def forward(
        self,
        images: ImageBatch,
        crop_boxes: Tensor,
        grid_size: int,
        token_indices: Tensor | None = None,
        *,
        return_patch_tokens: bool = True,
    ) -> ViTOutput:
        """Encode each crop as grid_size x grid_size patches: all of them, or only the (B, T) `token_indices`.

        Without `return_patch_tokens`, only the class token goes through the last block.
        """
        tokens = self.embed_patches(images, crop_boxes, grid_size, token_indices)
        prefix_count = self.prefix_tokens.shape[1]
        tokens = self.norm_pre(torch.cat([self.prefix_tokens.expand(tokens.shape[0], -1, -1), tokens], dim=1))

        class_tokens, keys, values = [], [], []
        middle, last = (len(self.blocks) - 1) // 2, len(self.blocks) - 1
        for index, block in enumerate(self.blocks):
            query, key, value = project_qkv(block, tokens)
            if index > last - READOUT_BLOCK_COUNT:
                class_tokens.append(tokens[:, :1])
                keys.append(key)
                values.append(value)
            if index == last != middle and not return_patch_tokens:
                tokens, query = tokens[:, :1], query[:, :, :1]
            tokens = apply_residuals(block, tokens, functional.scaled_dot_product_attention(query, key, value))
            if index == middle:
                intermediate_tokens = self.norm(tokens[:, prefix_count:])

        attention = compute_class_attention(query, key, prefix_count)
        patch_tokens = self.norm(tokens[:, prefix_count:])
        return ViTOutput(patch_tokens, intermediate_tokens, attention, [*class_tokens, tokens[:, :1]], keys, values)

    def embed_patches(
        self, images: ImageBatch, crop_boxes: Tensor, grid_size: int, token_indices: Tensor | None = None
    ) -> Tensor:
        """(B, T, N) patch embeddings with their position embeddings, computed for the selected patches only."""
        crops = self.normalize(crop_and_resize(images, crop_boxes, grid_size * self.patch_size))
        pos_embed = select_positions(self.pos_embed[str(grid_size)], token_indices)
        return project_patches(self.patch_embed, crops, token_indices) + pos_embed

    def extract_global_features(self, output: ViTOutput) -> Tensor:
        """(B, 3N): the image-level feature, which equals the readout of a region that covers every token."""
        return self._concatenate_features(output.class_tokens, output.intermediate_tokens.mean(dim=1, keepdim=True))[
            :, 0
        ]

    def extract_region_features(self, output: ViTOutput, region_mask: Tensor) -> Tensor:
        """The region readout: send one copy of the class token for each region through the last blocks.

        Each copy attends only to itself, to the register tokens and to the patch tokens in its region.

        Args:
            region_mask: (B, R, T), whether each token lies in each region.

        Returns:
            (B, R, 3N) region features.
        """
        batch_size, region_count, _ = region_mask.shape
        register_mask = torch.arange(self.prefix_tokens.shape[1], device=region_mask.device) > 0
        self_mask = torch.eye(region_count, dtype=torch.bool, device=region_mask.device)
        masks = [register_mask.expand(batch_size, region_count, -1), region_mask, self_mask.expand(batch_size, -1, -1)]
        attention_mask = torch.cat(masks, dim=2)[:, None]

        class_tokens = [output.class_tokens[0].expand(-1, region_count, -1)]
        for block, keys, values in zip(self.blocks[-READOUT_BLOCK_COUNT:], output.keys, output.values, strict=True):
            query, key, value = project_qkv(block, class_tokens[-1])
            attended = functional.scaled_dot_product_attention(
                query, torch.cat([keys, key], dim=2), torch.cat([values, value], dim=2), attention_mask
            )
            class_tokens.append(apply_residuals(block, class_tokens[-1], attended))
        weights = region_mask.float()
        pooled = weights @ output.intermediate_tokens / weights.sum(dim=2, keepdim=True).clamp(min=1)
        return self._concatenate_features(class_tokens, pooled)

    def _concatenate_features(self, class_tokens: list[Tensor], pooled_tokens: Tensor) -> Tensor:
        """The final class token, an earlier one and the pooled intermediate tokens, each with a mean square of 1.

        The final token separates species best. The other two keep more texture, such as spots and lesions.
        """
        features = torch.stack([self.norm(class_tokens[-1]), self.norm(class_tokens[1]), pooled_tokens.float()], dim=2)
        return functional.normalize(features, dim=-1).flatten(2) * float(self.embed_dim**0.5)


def is_vision_transformer(model: Any) -> bool:
    return isinstance(model, VisionTransformer)


@torch.no_grad()
def check_vit_adapter(model: Any, depth: int) -> None:
    """Raise `ValueError` unless `ViTBackbone` reproduces the model's own `forward_features` on a small image."""
    if not is_vision_transformer(model) or type(model.blocks[0]) is not Block:
        raise ValueError("it is not a timm VisionTransformer with standard blocks")
    if model.cls_token is None or model.pos_embed is None:
        raise ValueError("it has no class token or no position embedding")
    if model.cls_token.is_meta:  # A stored model, which was checked when it was trained.
        return
    if isinstance(model.norm, nn.Identity):
        raise ValueError("it is average-pooled, and the region readout needs a trained class token")
    input_size = CHECK_GRID_SIZE * model.patch_embed.patch_size[0]
    pixels = torch.randint(256, (1, 3, input_size, input_size), generator=torch.Generator().manual_seed(0))
    images = ImageBatch(pixels, torch.full((1, 2), float(input_size)))
    try:
        adapter = ViTBackbone(model.eval(), Normalize((0, 0, 0), (1, 1, 1)), [CHECK_GRID_SIZE], depth)
        actual = adapter(images, get_full_box(images.image_sizes), CHECK_GRID_SIZE).patch_tokens
        reference = copy.deepcopy(model, {id(model.blocks): adapter.blocks})
        reference.set_input_size(img_size=(input_size, input_size))
        expected = reference.forward_features(pixels / 255)[:, -(CHECK_GRID_SIZE**2) :]
    except (RuntimeError, AssertionError, AttributeError) as error:
        raise ValueError("its patch embedding or prefix tokens are not the standard ones") from error
    if (actual - expected).norm() > 1e-2 * expected.norm():
        raise ValueError("its forward_features differs from the standard one")
