"""What `partnet info` shows about a stored model."""

from collections.abc import Mapping
from typing import Any

from partnet.evaluation.summary import format_percent
from partnet.inference.decisions import AUTO_PRECISION
from partnet.serialization.directory import StoredModel
from partnet.serialization.metadata import EXAMPLES_FILE, TRAINING_FILE, ModelMetadata
from partnet.serialization.training_record import TrainingRecord


def describe_model(stored: StoredModel) -> dict[str, Any]:
    """Return the object that `partnet info --json` prints. No weights are read."""
    metadata = stored.metadata
    held_out = TrainingRecord.parse(stored.read_file(TRAINING_FILE)).held_out
    return {
        "id": metadata.id,
        "categories": metadata.class_names,
        "ranks": list(metadata.taxonomy.ranks) if metadata.taxonomy else [],
        "backbones": [backbone.architecture for backbone in metadata.backbones],
        "members": metadata.member_names,
        "calibrated": metadata.calibrated,
        "has_examples": EXAMPLES_FILE in stored.files,
        "photos": metadata.record.get("image_count"),
        "held_out": held_out
        and {
            "photos": len(held_out.correct),
            "top1": held_out.top1,
            "interval": list(held_out.interval),
            "balanced": held_out.balanced,
            "min_confidence": held_out.find_threshold(AUTO_PRECISION),
        },
        "settings": get_settings(metadata),
        "versions": metadata.record.get("versions", {}),
    }


def summarize_model(description: Mapping[str, Any]) -> str:
    """Format the result of `describe_model` as text."""
    held_out, image_count = description["held_out"], description["photos"]
    fields = {
        "Id": description["id"],
        f"Classes ({len(description['categories']):,})": ", ".join(description["categories"]),
        "Taxonomy": ", ".join(description["ranks"]),
        "Backbones": ", ".join(description["backbones"]),
        "Members": ", ".join(description["members"]),
        "Training images": image_count and f"{image_count:,}",
        "Calibrated": "yes" if description["calibrated"] else "no",
        "Stores example crops": "yes" if description["has_examples"] else "no",
    }
    if held_out:
        (low, high), threshold = held_out["interval"], held_out["min_confidence"]
        fields |= {
            "Held-out top-1": f"{format_percent(held_out['top1'])} (95% interval {low:.1f} to {high:.1f})",
            "Held-out balanced accuracy": held_out["balanced"] is not None and format_percent(held_out["balanced"]),
            "--min-confidence auto": "unavailable" if threshold is None else f"{threshold:.3f}",
        }
    fields["Trained with"] = ", ".join(f"{name} {version}" for name, version in description["versions"].items())
    return "\n".join([*(f"{name}: {value}" for name, value in fields.items() if value), "--json adds every setting."])


def get_settings(metadata: ModelMetadata) -> dict[str, Any]:
    """Return the recipe that trained a model, by dotted key as in `--set`."""
    return _flatten({**metadata.record.get("recipe", {}), "network": metadata.architecture.model_dump(mode="json")})


def _flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
