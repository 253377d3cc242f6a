"""Adapters for vision transformers with global attention, which can run on a subset of their tokens."""

import copy
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from timm.layers import Attention, PatchEmbed, apply_rot_embed_cat
from timm.models.deit import VisionTransformerDistilled
from timm.models.eva import Eva, EvaBlock
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from partnet.models.adapters.base import BackboneAdapter, BackboneFeatures, gather_tokens, select_layer_indices
from partnet.models.normalization import Normalize

if TYPE_CHECKING:
    from partnet.models.backbones import Backbone


class BlockOutput(NamedTuple):
    tokens: Tensor  # (B, prefix + T, N)
    query: Tensor | None  # (B, heads, prefix + T, N / heads). Required of the last block only.
    key: Tensor | None


class TransformerAdapter(BackboneAdapter):
    """Patch embedding, token pruning and pooling. A subclass runs the blocks of one family."""

    prunes_tokens = True

    def __init__(
        self, backbone: Backbone, input_sizes: Iterable[int], depth: int = 0, intermediate_depths: Sequence[float] = ()
    ) -> None:
        super().__init__()
        model, spec = backbone
        self.normalize = Normalize(spec.mean, spec.std)
        self.patch_embed, self.patch_norm = model.patch_embed.proj, model.patch_embed.norm
        self.norm_pre, self.blocks, self.norm = model.norm_pre, model.blocks[: depth or None], model.norm
        self.attn_pool, self.fc_norm = model.attn_pool, model.fc_norm
        self.patch_size: int = model.patch_embed.patch_size[0]
        self.embed_dim = model.embed_dim
        self.has_attention = model.cls_token is not None
        self.pool_type: str = "distilled" if isinstance(model, VisionTransformerDistilled) else model.global_pool
        # Eva's attention pooling always includes the prefix tokens. VisionTransformer has an option for it.
        self.pool_includes_prefix: bool = getattr(model, "pool_include_prefix", self.attn_pool is not None)
        self.intermediate_indices = select_layer_indices(len(self.blocks), intermediate_depths)
        self.intermediate_dims = (self.embed_dim,) * len(self.intermediate_indices)

        self.pos_embed = nn.ParameterDict()  # By grid size, as is `rotary_embed`.
        self.rotary_embed = nn.ParameterDict()
        for grid_size in sorted({self.get_grid_size(size) for size in input_sizes}):
            embedding, rotary_embedding = _compute_position_embeddings(model, grid_size)
            self.pos_embed[str(grid_size)] = embedding[:, model.num_prefix_tokens :].clone()
            if rotary_embedding is not None:
                self.rotary_embed[str(grid_size)] = nn.Parameter(rotary_embedding, requires_grad=False)
        self.prefix_tokens = nn.Parameter(embedding[:, : model.num_prefix_tokens].clone())

    def get_grid_size(self, requested_size: int) -> int:
        return max(1, round(requested_size / self.patch_size))

    def get_input_size(self, requested_size: int) -> int:
        return self.get_grid_size(requested_size) * self.patch_size

    def get_layer_parameters(self) -> list[list[nn.Parameter]]:
        stem = nn.ModuleList([self.patch_embed, self.patch_norm, self.pos_embed, self.norm_pre])
        layers = [[self.prefix_tokens, *stem.parameters()], *(list(block.parameters()) for block in self.blocks)]
        layers[-1] += nn.ModuleList(filter(None, [self.norm, self.attn_pool, self.fc_norm])).parameters()
        return layers

    def forward(self, crops: Tensor, token_indices: Tensor | None = None) -> BackboneFeatures:
        tokens = self.embed_patches(crops, token_indices)
        rotary_embedding = self._get_rotary_embedding(crops, token_indices)
        intermediates = {}
        for index, block in enumerate(self.blocks):
            tokens, query, key = self.run_block(block, tokens, rotary_embedding)
            if index in self.intermediate_indices:
                intermediates[index] = self._normalize_tokens(tokens)

        prefix_count = self.prefix_tokens.shape[1]
        selected = [intermediates[index] for index in self.intermediate_indices]
        normalized = self._normalize_tokens(tokens)
        assert query is not None and key is not None
        return BackboneFeatures(
            normalized[:, prefix_count:],
            self.fc_norm(self._pool(tokens if isinstance(self.norm, nn.Identity) else normalized)),
            tuple(layer[:, prefix_count:] for layer in selected),
            tuple(layer[:, 0] if self.has_attention else layer[:, prefix_count:].mean(dim=1) for layer in selected),
            compute_class_attention(query, key, prefix_count) if self.has_attention else None,
        )

    def embed_patches(self, crops: Tensor, token_indices: Tensor | None) -> Tensor:
        """Return the (B, prefix + T, N) input of the first block."""
        patches = self.patch_norm(project_patches(self.patch_embed, self.normalize(crops), token_indices))
        patches = patches + select_positions(self.pos_embed[str(crops.shape[3] // self.patch_size)], token_indices)
        tokens: Tensor = self.norm_pre(torch.cat([self.prefix_tokens.expand(patches.shape[0], -1, -1), patches], dim=1))
        return tokens

    @abstractmethod
    def run_block(self, block: Any, tokens: Tensor, rotary_embedding: Tensor | None) -> BlockOutput: ...

    def _get_rotary_embedding(self, crops: Tensor, token_indices: Tensor | None) -> Tensor | None:
        if not self.rotary_embed:
            return None
        table: Tensor = self.rotary_embed[str(crops.shape[3] // self.patch_size)].detach()
        return table if token_indices is None else table[token_indices][:, None]

    def _normalize_tokens(self, tokens: Tensor) -> Tensor:
        """Apply the final norm, which an average-pooled model keeps in `fc_norm`."""
        normalized: Tensor = (self.fc_norm if isinstance(self.norm, nn.Identity) else self.norm)(tokens)
        return normalized

    def _pool(self, tokens: Tensor) -> Tensor:
        if self.pool_type == "token":
            return tokens[:, 0]
        if self.pool_type == "distilled":
            return tokens[:, :2].mean(dim=1)
        pooled_tokens = tokens if self.pool_includes_prefix else tokens[:, self.prefix_tokens.shape[1] :]
        return pooled_tokens.mean(dim=1) if self.attn_pool is None else self.attn_pool(pooled_tokens)


class ViTAdapter(TransformerAdapter):
    """timm's `VisionTransformer` with standard blocks: DINO, DINOv2, DeiT, CLIP, SigLIP and MAE."""

    @staticmethod
    def supports(model: Any) -> bool:
        return (
            type(model) in (VisionTransformer, VisionTransformerDistilled)
            and _has_standard_embedding_and_pooling(model)
            and all(
                type(block) is Block and type(block.attn) is Attention and block.attn.gate is None
                for block in model.blocks
            )
        )

    def run_block(self, block: Any, tokens: Tensor, rotary_embedding: Tensor | None) -> BlockOutput:
        query, key, value = project_qkv(block, tokens)
        attended = functional.scaled_dot_product_attention(query, key, value)
        return BlockOutput(apply_residuals(block, tokens, attended), query, key)


class EvaAdapter(TransformerAdapter):
    """timm's `Eva` with rotary position embeddings (RoPE): DINOv3, EVA-02 and Perception Encoder."""

    @staticmethod
    def supports(model: Any) -> bool:
        return (
            type(model) is Eva
            and _has_standard_embedding_and_pooling(model)
            and not model.rope_mixed
            and all(type(block) is EvaBlock for block in model.blocks)
        )

    def run_block(self, block: Any, tokens: Tensor, rotary_embedding: Tensor | None) -> BlockOutput:
        output = block(tokens, rope=rotary_embedding)
        if block is not self.blocks[-1]:
            return BlockOutput(output, None, None)
        # timm's attention does not return its queries and keys, so they are projected again.
        attention, inputs = block.attn, block.norm1(tokens)
        if attention.qkv is None:
            projections = [attention.q_proj(inputs), attention.k_proj(inputs)]
        else:
            projections = list(attention.qkv(inputs).chunk(3, dim=2)[:2])
            if getattr(attention, "q_bias", None) is not None:
                projections[0] = projections[0] + attention.q_bias
        query, key = (values.unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for values in projections)
        query, key = attention.q_norm(query), attention.k_norm(key)
        if rotary_embedding is not None:  # Prefix tokens are not rotated, and only the class token's query is used.
            prefix_count, half = self.prefix_tokens.shape[1], getattr(attention, "rotate_half", False)
            rotated = apply_rot_embed_cat(key[:, :, prefix_count:], rotary_embedding, half=half)
            key = torch.cat([key[:, :, :prefix_count], rotated], dim=2)
        return BlockOutput(output, query, key)


def project_patches(projection: Any, images: Tensor, token_indices: Tensor | None) -> Tensor:
    """Apply the patch embedding to the selected patches of (B, 3, S, S) `images`. Returns (B, T, N)."""
    patch_size = projection.kernel_size[0]
    grid_size = images.shape[3] // patch_size
    patches = images.reshape(-1, 3, grid_size, patch_size, grid_size, patch_size)
    patches = patches.permute(0, 2, 4, 1, 3, 5).reshape(images.shape[0], grid_size**2, -1)
    tokens: Tensor = functional.linear(
        gather_tokens(patches, token_indices), projection.weight.flatten(1), projection.bias
    )
    return tokens


def select_positions(pos_embed: Tensor, token_indices: Tensor | None) -> Tensor:
    """Return the rows of the (1, L, N) position embeddings at (B, T) `token_indices`, or all of them for None."""
    return pos_embed if token_indices is None else pos_embed[0][token_indices]


def project_qkv(block: Any, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (B, heads, L, N / heads) query, key and value of a timm `Block` for (B, L, N) `tokens`."""
    attention = block.attn
    projected = attention.qkv(block.norm1(tokens)).unflatten(2, (3, attention.num_heads, -1))
    query, key, value = projected.permute(2, 0, 3, 1, 4).unbind(0)
    return attention.q_norm(query), attention.k_norm(key), value


def apply_residuals(block: Any, tokens: Tensor, attended: Tensor) -> Tensor:
    """Complete a timm `Block`, given the (B, heads, L, N / heads) output of its attention."""
    attention_output = block.attn.proj(block.attn.norm(attended.transpose(1, 2).flatten(2)))
    tokens = tokens + block.drop_path1(block.ls1(attention_output))
    output: Tensor = tokens + block.drop_path2(block.ls2(block.mlp(block.norm2(tokens))))
    return output


def compute_class_attention(query: Tensor, key: Tensor, prefix_count: int) -> Tensor:
    """Return the class token's (B, T) attention to the patches, summed over heads and normalized to sum to 1."""
    logits = (query[:, :, :1].float() * key.float()).sum(dim=-1) * key.shape[-1] ** -0.5
    attention: Tensor = logits.softmax(dim=-1)[..., prefix_count:].sum(dim=1)
    return attention / attention.sum(dim=1, keepdim=True)


def _has_standard_embedding_and_pooling(model: Any) -> bool:
    if type(model.patch_embed) is not PatchEmbed or len(set(model.patch_embed.patch_size)) > 1:
        return False
    if model.attn_pool is not None:
        return getattr(model.attn_pool, "pos_embed", None) is None and model.head_hidden_size == model.embed_dim
    return model.global_pool in ("token", "avg")


@torch.no_grad()
def _compute_position_embeddings(model: Any, grid_size: int) -> tuple[Tensor, Tensor | None]:
    """Return the (1, prefix + T, N) prefix tokens and position embeddings, and the (T, D) RoPE table if there is one.

    They come from timm's own embedding step on all-zero patches, which covers each variant's token layout.
    """
    resized = copy.deepcopy(model, {id(model.blocks): nn.Sequential()}).eval()  # The blocks are not needed.
    resized.set_input_size(img_size=grid_size * model.patch_embed.patch_size[0])
    patches = model.patch_embed.proj.weight.new_zeros(1, grid_size, grid_size, model.embed_dim)
    output = resized._pos_embed(patches if model.dynamic_img_size else patches.flatten(1, 2))
    return output if isinstance(output, tuple) else (output, None)
