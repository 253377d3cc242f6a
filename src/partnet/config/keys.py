"""Dotted recipe keys such as `network.size`: listing them, and suggesting one for an unknown name."""

import difflib
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from partnet.config.recipe import Recipe

type RecipeValues = dict[str, Any]  # By dotted key

# The names that timm, Ultralytics, fastai and torchvision use, by the last component of the matching keys.
SYNONYMS = {
    "rate": "lr lr0 base_lr max_lr learning_rate",
    "backbone_rate": "backbone_lr lr_backbone",
    "size": "resolution image_size img_size imgsz input_size crop_size",
    "batch": "batch_size bs",
    "device_batch": "micro_batch micro_batch_size per_device_batch_size grad_accum_steps accumulate",
    "epochs": "epoch num_epochs n_epochs n_epoch max_epochs",
    "backbone": "model arch architecture model_name encoder weights",
    "detectors": "parts num_parts n_parts part_count",
    "frozen": "freeze freeze_backbone",
    "optimizer": "opt optim optimiser opt_func",
    "weight_decay": "wd",
    "drops": "milestones decay_milestones lr_steps sched scheduler",
    "dropout": "drop drop_rate",
    "precision": "amp dtype half fp16 bf16 quantize quantization",
    "folds": "cv k_folds n_splits",
    "validation": "valid_pct val_split validation_split val_fraction",
    "doubt": "cascade cascade_threshold",
    "glance": "localization_size",
    "tokens": "token_count num_tokens keep_tokens",
    "hidden": "hidden_dim hidden_size",
    "seed": "random_seed random_state",
}


def get_recipe_fields(model: type[BaseModel] = Recipe, prefix: str = "") -> dict[str, FieldInfo]:
    """Return the schema's field for each dotted key."""
    fields: dict[str, FieldInfo] = {}
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            fields |= get_recipe_fields(field.annotation, f"{name}.")
        else:
            fields[prefix + name] = field
    return fields


def flatten_tables(table: Mapping[str, Any], prefix: str = "") -> RecipeValues:
    values: RecipeValues = {}
    for key, value in table.items():
        values |= flatten_tables(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return values


def nest_tables(values: RecipeValues) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for key, value in values.items():
        table, _, name = key.rpartition(".")
        (tables.setdefault(table, {}) if table else tables)[name] = value
    return tables


def suggest_key(unknown_key: str) -> str:
    """Return a sentence that names the keys that `unknown_key` probably means, or else all keys."""
    keys = list(get_recipe_fields())
    table, _, name = unknown_key.lower().replace("-", "_").rpartition(".")
    names = {name} | {target for target, synonyms in SYNONYMS.items() if name in synonyms.split()}
    matches = [key for key in keys if key.rpartition(".")[2] in names]
    matches = [key for key in matches if key.startswith(f"{table}.")] or matches
    matches = matches or difflib.get_close_matches(unknown_key.lower(), keys, n=1)
    return f"Did you mean {' or '.join(matches)}?" if matches else f"The keys are: {', '.join(keys)}."
