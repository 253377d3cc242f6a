"""Builds the network from its architecture and its backbones."""

import copy
from typing import Any

from torch import nn

from partnet.config.architecture import Architecture
from partnet.errors import PartnetError
from partnet.models.adapters.token_map import TokenFeatureMap, has_channels_first_output
from partnet.models.attention_network import AttentionNetwork, PooledHeads
from partnet.models.attention_pooling import PooledClassifier
from partnet.models.backbone_pass import BackbonePass
from partnet.models.backbones import Backbone
from partnet.models.cascade import CascadeStage
from partnet.models.cnn_encoder import CNNBackbone, CNNEncoder
from partnet.models.encoder import Encoder
from partnet.models.ensemble import Classifier, Ensemble
from partnet.models.normalization import Normalize
from partnet.models.ood import OODDetector
from partnet.models.part_detectors import PartDetectors
from partnet.models.pooled_vit import create_pooled_adapter
from partnet.models.proposals import DiscretizedProposals, select_extents
from partnet.models.streams import Streams, build_stream
from partnet.models.vit import ViTBackbone, check_vit_adapter, is_vision_transformer
from partnet.models.vit_encoder import ViTEncoder

type Network = AttentionNetwork | Ensemble


def build_network(
    architecture: Architecture,
    backbones: list[Backbone],
    class_count: int,
    *,
    attention_pooling: bool,
    detects_ood: bool = False,
    dropout: float = 0.0,
) -> Network:
    """`backbones` may be on the meta device, for stored weights to be assigned afterwards."""
    if attention_pooling:
        return build_attention_network(architecture, backbones, class_count, detects_ood)
    return build_ensemble(architecture, backbones, class_count, detects_ood=detects_ood, dropout=dropout)


def build_attention_network(
    architecture: Architecture, backbones: list[Backbone], class_count: int, detects_ood: bool
) -> AttentionNetwork:
    members, localizes, center_crop = architecture.members, architecture.localizes, architecture.view == "centre"
    main, *others = backbones
    input_sizes = [architecture.size, *[architecture.glance] * localizes]
    input_sizes += [architecture.closer_size] * ("closer" in members and not others)
    adapter = create_pooled_adapter(main, input_sizes, architecture.depth)
    if localizes and not adapter.has_attention:
        raise PartnetError(
            f"network.view='{architecture.view}' needs a transformer with a class token, which "
            f"'{architecture.backbone}' is not. Set network.view='whole'."
        )
    main_pass = BackbonePass(adapter, architecture.size, architecture.tokens, center_crop)

    classifier = detectors = cascade_pass = cascade_classifier = None
    if "partnet" in members:
        classifier = PooledClassifier(adapter, main_pass.token_dims, class_count)
    if "partnet" in members and not architecture.degenerate:
        proposer = _build_proposer(architecture, main_pass.grid_size)
        detectors = PartDetectors(adapter.embed_dim, architecture.detectors, proposer, architecture.sharpness)
    if "closer" in members:
        size, token_count = architecture.closer_size, architecture.closer_tokens * localizes
        cascade_adapter = create_pooled_adapter(others[0], [size], architecture.depth) if others else adapter
        cascade_pass = BackbonePass(cascade_adapter, size, token_count, center_crop, flip=True)
        cascade_classifier = PooledClassifier(cascade_adapter, cascade_pass.token_dims, class_count)
    image_head = nn.Linear(adapter.embed_dim, class_count) if "image" in members else None
    network = AttentionNetwork(
        BackbonePass(adapter, architecture.glance) if localizes else None,
        main_pass,
        cascade_pass,
        PooledHeads(classifier, detectors, image_head, cascade_classifier),
        OODDetector(adapter.embed_dim, class_count) if detects_ood else None,
    )
    return network.requires_grad_(False).eval()


def build_ensemble(
    architecture: Architecture,
    backbones: list[Backbone],
    class_count: int,
    *,
    detects_ood: bool = False,
    dropout: float = 0.0,
) -> Ensemble:
    main_model = backbones[0].model
    reads_out_regions = architecture.frozen and is_vision_transformer(main_model)
    build_encoder = _build_vit_encoder if reads_out_regions else _build_cnn_encoder
    encoder = build_encoder(architecture, backbones).requires_grad_(not architecture.frozen)
    _check_cell_count(architecture, encoder.grid_size)

    def build_classifier(is_member: bool) -> Classifier:
        own_encoder = copy.deepcopy(encoder) if is_member and not architecture.frozen else None
        return Classifier(nn.Linear(encoder.global_feature_dim, class_count), own_encoder)

    members = architecture.members
    # The image-level model comes first, so that its random initialization does not depend on the other members.
    image_model = build_classifier("image" in members)
    return Ensemble(
        encoder,
        _build_streams(architecture, encoder, class_count, dropout) if architecture.needs_streams else None,
        image_model,
        [build_classifier(True) for _ in range(architecture.detectors) if "parts" in members],
        _build_cascade_stage(architecture, backbones, class_count) if "closer" in members else None,
        OODDetector(main_model.num_features, class_count) if detects_ood else None,
        includes_partnet="partnet" in members,
        includes_image_model="image" in members,
        early_exit=architecture.early_answer,
    ).eval()


def _check_cell_count(architecture: Architecture, grid_size: int) -> None:
    if architecture.cells > grid_size:
        raise PartnetError(
            f"network.cells is {architecture.cells}, but the feature map is only {grid_size} wide. "
            "Lower it, or raise network.size."
        )


def _build_proposer(architecture: Architecture, grid_size: int) -> DiscretizedProposals:
    _check_cell_count(architecture, grid_size)
    extents = select_extents(architecture.extents, architecture.boxes, grid_size)
    return DiscretizedProposals(grid_size, architecture.cells, extents)


def _build_streams(architecture: Architecture, encoder: Encoder[Any], class_count: int, dropout: float) -> Streams:
    classification = build_stream(encoder.region_feature_dim, architecture.hidden, class_count + 1, dropout)
    if architecture.degenerate:
        return Streams(classification, None, architecture.sharpness)
    detection = build_stream(encoder.detection_feature_dim, architecture.hidden, architecture.detectors + 1, dropout)
    return Streams(classification, detection, architecture.sharpness)


def _build_cnn_encoder(architecture: Architecture, backbones: list[Backbone]) -> CNNEncoder:
    """The paper's encoder, on a CNN's feature map or on any other family's tokens."""
    model, spec = backbones[0]
    if architecture.localizes:
        raise PartnetError(
            f"With method='descend', network.view='{architecture.view}' needs a frozen vision transformer. "
            "Set network.view='centre' or 'whole'."
        )
    backbone: CNNBackbone | TokenFeatureMap
    if not architecture.depth and has_channels_first_output(model, architecture.size):
        backbone, input_size = CNNBackbone(model, Normalize(spec.mean, spec.std)), architecture.size
    else:
        backbone = TokenFeatureMap(backbones[0], architecture.size, architecture.depth)
        input_size = backbone.input_size
    return CNNEncoder(
        backbone,
        input_size=input_size,
        center_crop=architecture.view == "centre",
        cells=architecture.cells,
        extents=architecture.extents,
        box_count=architecture.boxes,
        bins=architecture.pool,
    )


def _build_vit_encoder(architecture: Architecture, backbones: list[Backbone]) -> ViTEncoder:
    main, *others = backbones
    input_sizes = [architecture.size, architecture.glance] + ([] if others else [architecture.closer_size])
    backbone = build_vit_backbone(main, input_sizes, architecture.depth)
    return ViTEncoder(
        backbone,
        _build_proposer(architecture, get_grid_size(main, architecture.size)),
        center_crop=architecture.view == "centre",
        localization_grid_size=get_grid_size(main, architecture.glance) if architecture.localizes else 0,
        token_count=architecture.tokens,
    )


def _build_cascade_stage(architecture: Architecture, backbones: list[Backbone], class_count: int) -> CascadeStage:
    input_size = architecture.closer_size
    backbone = build_vit_backbone(backbones[1], [input_size], architecture.depth) if len(backbones) > 1 else None
    stage = CascadeStage(get_grid_size(backbones[-1], input_size), architecture.closer_tokens, backbone, class_count)
    return stage.requires_grad_(False)


def build_vit_backbone(backbone: Backbone, input_sizes: list[int], depth: int) -> ViTBackbone:
    model, spec = backbone
    try:
        check_vit_adapter(model, depth)
    except ValueError as error:
        raise PartnetError(
            f"'{spec.architecture}' is not a vision transformer that partnet supports: {error}. "
            "Choose another backbone, such as DINOv2."
        ) from error
    grid_sizes = {get_grid_size(backbone, size) for size in input_sizes}
    return ViTBackbone(model, Normalize(spec.mean, spec.std), grid_sizes, depth)


def get_grid_size(backbone: Backbone, input_size: int) -> int:
    """The number of patches along each side of an input of `input_size` pixels."""
    return max(1, round(input_size / int(backbone.model.patch_embed.patch_size[0])))
