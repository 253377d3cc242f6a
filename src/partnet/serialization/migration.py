"""Upgrades the metadata and weights of released formats, so that stored names do not constrain the code."""

import re
from typing import Any, NamedTuple

import numpy as np
import pydantic_core

from partnet.serialization.metadata import FORMAT, WEIGHTS_FILE, compute_checksum

type Arrays = dict[str, np.ndarray]

# Patterns of weight names in formats 1 and 2, and their replacements, applied in order.
WEIGHT_RENAMES = [
    (r"^object_filter\.related$", "proposal_filter.class_mask"),
    (r"^object_filter\.", "proposal_filter."),
    (r"^ensemble\.doubt$", "ensemble.cascade_threshold"),
    (r"^ensemble\.weights$", "ensemble.member_weights"),
    (r"^ensemble\.closer\.", "ensemble.cascade_stage."),
    (r"^ensemble\.novelty\.centre$", "ensemble.novelty.center"),
    (r"^ensemble\.novelty\.means$", "ensemble.novelty.class_means"),
    (r"^ensemble\.novelty\.typical$", "ensemble.novelty.medians"),
    (r"^ensemble\.novelty\.limits$", "ensemble.novelty.thresholds"),
    (r"^ensemble\.novelty\.", "ensemble.ood_detector."),
    (r"\.transformer\.embed\.", ".transformer.patch_embed."),
    (r"\.transformer\.prefix$", ".transformer.prefix_tokens"),
    (r"\.transformer\.positions\.", ".transformer.pos_embed."),
    (r"\.transformer\.", ".backbone."),
    (r"\.encoder\.base\.", ".encoder.backbone."),
]
# Format 2 added these keys. Their values here give format 1's predictions, and are left out of the id.
FORMAT_2_DEFAULTS = {"closer_backbone": None, "steady": True, "early_answer": False}
# Keys of `Architecture` that format 3 added, with the values that give the predictions of formats 1 and 2.
FORMAT_3_DEFAULTS: dict[str, Any] = {}


class UpgradedModel(NamedTuple):
    metadata: dict[str, Any]
    weights: Arrays
    training_arrays: Arrays


def upgrade_model(metadata: dict[str, Any], arrays: Arrays) -> UpgradedModel:
    """Convert the parsed `partnet.json` and `weights.safetensors` of format 1 or 2 to the current format."""
    architecture = FORMAT_3_DEFAULTS | FORMAT_2_DEFAULTS | metadata["architecture"]
    weights = {_rename_weight(name): array for name, array in arrays.items()}
    training_arrays = {name: weights.pop(name) for name in arrays if name.startswith("held_out.")}
    training_arrays["digests"] = weights.pop("training_digests")
    members = architecture["members"]
    member_names = [name for name in ("partnet", "image") if name in members]
    member_names += [f"part model {index + 1}" for index in range(architecture["detectors"]) if "parts" in members]
    record = dict(metadata["record"])
    record["image_count"] = record.pop("photos")
    upgraded_metadata = {
        "format": FORMAT,
        "id": _compute_released_id(metadata),
        "class_names": metadata["categories"],
        "architecture": architecture,
        "backbones": [spec for spec in (metadata["backbone"], metadata.get("closer_backbone")) if spec],
        "encoder_family": "vit" if "ensemble.encoder.transformer.prefix" in arrays else "cnn",
        "member_names": member_names + ["closer look"] * ("closer" in members),
        "calibrated": metadata["calibrated"],
        "sha256": metadata["sha256"],
        "record": record,
    }
    return UpgradedModel(upgraded_metadata, weights, training_arrays)


def _rename_weight(name: str) -> str:
    for pattern, replacement in WEIGHT_RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _compute_released_id(metadata: dict[str, Any]) -> str:
    """Formats 1 and 2 did not store the id. They hashed this serialization of the metadata."""
    fields = {key: value for key, value in metadata.items() if key not in ("record", "sha256") and value is not None}
    fields["architecture"] = {
        key: value for key, value in fields["architecture"].items() if (key, value) not in FORMAT_2_DEFAULTS.items()
    }
    return compute_checksum(pydantic_core.to_json(fields) + metadata["sha256"][WEIGHTS_FILE].encode())[:12]
