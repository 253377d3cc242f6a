"""Build a validated `Recipe` from a built-in name or a TOML file, and the settings that override it."""

import json
import logging
import os
import tomllib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from partnet.config.dependent_keys import BackboneInspector, apply_override
from partnet.config.keys import RecipeValues, flatten_tables, get_recipe_fields, nest_tables, suggest_key
from partnet.config.recipe import Recipe
from partnet.config.shorthands import expand_shorthands
from partnet.config.unused_keys import find_unmet_requirement
from partnet.errors import PartnetError
from partnet.files import check_reachable, read_text

logger = logging.getLogger(__name__)

BUILT_IN_RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("recipes/*.toml"))}


def load_recipe(
    name: str | os.PathLike[str] = "default",
    settings: Mapping[str, Any] | None = None,
    *,
    shorthands: Mapping[str, Any] | None = None,
    inspect_backbone: BackboneInspector | None = None,
    allow_unused: bool = False,
) -> Recipe:
    """Load a built-in recipe or a TOML file, and apply overrides.

    Args:
        settings: values by dotted key, such as `{"network.size": 448}`.
        shorthands: values by the names in `SHORTHANDS`, such as `{"epochs": 20}`.
        inspect_backbone: lets keys follow the architecture of a backbone that the user names.
        allow_unused: accept `settings` that the recipe does not read.
    """
    inspect_backbone = inspect_backbone and cache(inspect_backbone)
    base_values, file_values = _read_recipe(name)
    values = apply_override(base_values, file_values, None if str(name) in BUILT_IN_RECIPES else inspect_backbone)
    source = f"{name}, with its settings" if settings or shorthands else str(name)

    changes = _validate_values(flatten_tables(settings or {}), source)
    recipe = _build_recipe(apply_override(values, changes, inspect_backbone), source)
    if shorthands:
        changes = _validate_values(expand_shorthands(shorthands, recipe, changes), source) | changes
        recipe = _build_recipe(apply_override(values, changes, inspect_backbone), source)

    if str(name) not in BUILT_IN_RECIPES:
        # A file may repeat its base's values, as a copy of a built-in file does.
        edited_keys = [key for key, value in file_values.items() if value != base_values[key] and key not in changes]
        _check_keys_are_read(edited_keys, recipe, str(name), same_source=file_values, later_source=changes)
    if not allow_unused:
        _check_keys_are_read(changes, recipe, source, same_source=changes, later_source={})
    return recipe


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` strings. A value is TOML, except that strings need no quotes."""
    settings = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise PartnetError(f"--set {assignment}: expected KEY=VALUE, such as network.detectors=5.")
        settings[key.strip()] = _parse_value(text.strip())
    return settings


def _parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        if text.startswith("[") and text.endswith("]"):
            return [_parse_value(item.strip()) for item in text[1:-1].split(",")]
        return text


def _read_recipe(name: str | os.PathLike[str]) -> tuple[RecipeValues, RecipeValues]:
    """Return the value of every key in the recipe's base, and the values that its own file sets."""
    path = BUILT_IN_RECIPES.get(str(name), Path(name).expanduser())
    check_reachable(path)
    if not path.is_file():
        raise PartnetError(
            f"{name}: there is no such recipe. Give a TOML file, or one of: {', '.join(BUILT_IN_RECIPES)}."
        )
    try:
        values = flatten_tables(tomllib.loads(read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise PartnetError(f"{path}: this is not valid TOML: {error}.") from error
    if not values:
        raise PartnetError(f"{path}: the file sets no keys. Check that it was saved.")
    base = values.pop("base", None if str(name) in BUILT_IN_RECIPES else _infer_base(values))
    values = _validate_values(values, str(path))
    if base is None:
        return flatten_tables(_build_recipe(values, str(path)).model_dump()), values
    if str(base) not in BUILT_IN_RECIPES:
        raise PartnetError(f"{path}: base is {base!r}. It must be one of: {', '.join(BUILT_IN_RECIPES)}.")
    return apply_override(*_read_recipe(base), None), values


def _infer_base(values: RecipeValues) -> str:
    """A copy of paper-resnet34.toml has no `base`, and must not inherit the frozen backbone of `default`."""
    is_paper_recipe = values.get("method") == "descend" and values.get("network.view") in ("centre", "whole")
    return "paper-resnet34" if is_paper_recipe and "network.tokens" not in values else "default"


def _validate_values(values: RecipeValues, source: str) -> RecipeValues:
    """Check each key and value alone, so that dependent keys are computed from valid values."""
    validated = {}
    for key, value in values.items():
        if key not in get_recipe_fields():
            raise PartnetError(f"{source}: '{key}' is not a recipe key. {suggest_key(key)}")
        try:
            validated[key] = _get_validator(key).validate_json(_to_json(value), strict=True)
        except ValidationError as error:
            raise PartnetError(f"{source}: {key} is {value!r}: {error.errors()[0]['msg']}.") from error
    return validated


@cache
def _get_validator(key: str) -> TypeAdapter[Any]:
    return TypeAdapter(get_recipe_fields()[key].rebuild_annotation(), config={"allow_inf_nan": False})


def _to_json(value: Any) -> str:
    """Strict validation accepts a list for a tuple only in JSON. NumPy scalars become Python numbers."""
    return json.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item))


def _build_recipe(values: RecipeValues, source: str) -> Recipe:
    try:
        return Recipe.model_validate_json(_to_json(nest_tables(values)))
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = first_error["msg"].removeprefix("Value error, ")
        if first_error["type"] != "value_error":
            cause = f"{'.'.join(map(str, first_error['loc']))}: {cause}"
        raise PartnetError(f"{source}: {cause}.") from error


def _check_keys_are_read(
    keys: Iterable[str], recipe: Recipe, source: str, same_source: RecipeValues, later_source: RecipeValues
) -> None:
    """Reject a key that has no effect, unless the user deliberately turned its feature off, as in an ablation."""
    for key in keys:
        requirement = find_unmet_requirement(key, recipe)
        if not requirement or requirement.controlling_key in later_source:
            continue
        message = f"{source}: {key} has no effect. It is read only with {requirement.description}."
        if requirement.controlling_key not in same_source or requirement.controlling_key == "method":
            raise PartnetError(f"{message} Remove it, or choose another recipe.")
        logger.warning(message)
