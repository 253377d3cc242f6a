"""A ViT adapter for attention pooling, which starts from the way that the class token reads the patches."""

from collections.abc import Collection
from typing import Any

from torch import Tensor
from torch.nn import functional

from partnet.models.adapters import BackboneAdapter, BackboneFeatures, ViTAdapter, create_adapter
from partnet.models.adapters.transformer import apply_residuals, compute_class_attention, project_qkv
from partnet.models.backbones import Backbone

# The last layer separates species and models best. Halfway through, tokens keep more texture, such as lesions.
INTERMEDIATE_DEPTH = 0.5


def create_pooled_adapter(backbone: Backbone, input_sizes: Collection[int], depth: int) -> BackboneAdapter:
    if ViTAdapter.supports(backbone.model) and backbone.model.global_pool == "token":
        return PooledViTAdapter(backbone, input_sizes, depth, [INTERMEDIATE_DEPTH])
    return create_adapter(backbone, input_sizes, depth, [INTERMEDIATE_DEPTH])


class PooledViTAdapter(ViTAdapter):
    """Returns the normalized *inputs* of the last block and of a middle one, as their attention layers see them.

    No patch token goes through the last block, which saves 6% of a ViT with 12.
    `intermediate_global_features` holds the class token at both blocks, the last first.
    """

    def get_pooled_blocks(self) -> list[Any]:
        return [self.blocks[-1], self.blocks[min(self.intermediate_indices[0] + 1, len(self.blocks) - 1)]]

    def forward(self, crops: Tensor, token_indices: Tensor | None = None) -> BackboneFeatures:
        last_block, middle_block = self.get_pooled_blocks()
        tokens, prefix_count = self.embed_patches(crops, token_indices), self.prefix_tokens.shape[1]
        for block in self.blocks:
            if block is middle_block:
                middle_inputs = block.norm1(tokens)
            if block is not last_block:
                tokens = self.run_block(block, tokens, None).tokens
        last_inputs = last_block.norm1(tokens)
        query, key, value = project_qkv(last_block, tokens)
        attended = functional.scaled_dot_product_attention(query[:, :, :1], key, value)
        return BackboneFeatures(
            last_inputs[:, prefix_count:],
            self.norm(apply_residuals(last_block, tokens[:, :1], attended))[:, 0],
            (middle_inputs[:, prefix_count:],),
            (last_inputs[:, 0], middle_inputs[:, 0]),
            compute_class_attention(query, key, prefix_count),
        )
