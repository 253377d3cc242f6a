"""Add how a model was trained to its stored form: the record in `partnet.json`, the model card and `history.csv`."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from partnet.config.keys import nest_tables
from partnet.config.recipe import Recipe
from partnet.config.unused_keys import get_used_values
from partnet.data.groups import IndexedDataset
from partnet.evaluation.metrics import HeldOut
from partnet.models.pretrained import resolve_backbone_source
from partnet.serialization.directory import StoredModel
from partnet.serialization.history import HISTORY_FILE, EpochRecord, serialize_history
from partnet.serialization.metadata import MODEL_CARD_FILE
from partnet.training.learning_curve import LearningCurve
from partnet.training.model_card import format_model_card
from partnet.training.suspects import RankedImage

BACKBONE_KEYS = ("backbone", "closer_backbone")


@dataclass(frozen=True)
class TrainingResult:
    """What a trainer measured. Each trainer fills the fields that apply to it."""

    held_out: HeldOut | None
    history: list[EpochRecord] = field(default_factory=list)
    ranking: list[RankedImage] = field(default_factory=list)
    learning_curve: LearningCurve | None = None


def add_provenance(stored: StoredModel, recipe: Recipe, dataset: IndexedDataset, result: TrainingResult) -> StoredModel:
    """Return a copy of `stored` with the same id. Only the recipe keys that training read are recorded."""
    tables = nest_tables(get_used_values(recipe))
    network = tables.pop("network")
    backbone_names = [name for key in BACKBONE_KEYS if (name := network.pop(key, None))]
    counts = Counter(sample.label for sample in dataset.samples)
    record = stored.metadata.record | {
        "recipe": tables,
        "network": network,
        "backbones": [_describe_backbone(name, recipe.pretrained) for name in dict.fromkeys(backbone_names)],
        "class_counts": [counts[name] for name in stored.metadata.class_names],
        "group_count": len(np.unique(dataset.groups)),
        "learning_curve": result.learning_curve and result.learning_curve._asdict(),
    }
    metadata = stored.metadata.model_copy(update={"record": record})
    files = {MODEL_CARD_FILE: format_model_card(metadata, result.held_out).encode()}
    if result.history:
        files[HISTORY_FILE] = serialize_history(result.history)
    return replace(stored, metadata=metadata).add_files(files)


def _describe_backbone(name: str, pretrained: bool) -> dict[str, str]:
    source = resolve_backbone_source(name)
    return {
        "name": f"{source.timm_name}, from a local directory" if source.is_local else name,
        "license": str(source.pretrained_config.get("license", "not declared")) if pretrained else "no weights used",
    }
