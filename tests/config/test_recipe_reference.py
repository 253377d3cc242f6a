"""docs/recipes.md must list every key of the schema, with its type and its value in the default recipe."""

import json
import re
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from partnet.config.keys import flatten_tables, get_recipe_fields
from partnet.config.loading import BUILT_IN_RECIPES, load_recipe

MANUAL = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text("utf-8")
TYPE_NAMES = {"integer": "int", "number": "float", "boolean": "bool", "string": "string", "array": "list"}


def describe_type(key):
    schema = TypeAdapter(get_recipe_fields()[key].annotation).json_schema()
    schema = schema.get("anyOf", [schema])[0]
    return ", ".join(f"`{value}`" for value in schema["enum"]) if "enum" in schema else TYPE_NAMES[schema["type"]]


def describe_default(key):
    value = flatten_tables(load_recipe().model_dump(mode="json"))[key]
    text = re.sub(r"(\.\d{3})\d+", r"\1", json.dumps(value)) if isinstance(value, list) else json.dumps(value)
    return "empty" if value is None else "the paper's" if len(text) > 100 else f"`{text}`"


def test_key_tables_match_the_schema():
    rows = re.findall(r"^\| `([\w.]+)` \| (.*?) \| (.*?) \| .+ \|$", MANUAL.partition("\n## Keys")[2], re.MULTILINE)
    actual = {key: (type_name, default) for key, type_name, default in rows}
    assert actual == {key: (describe_type(key), describe_default(key)) for key in get_recipe_fields()}


@pytest.mark.parametrize("name", BUILT_IN_RECIPES)
def test_each_built_in_recipe_is_listed(name):
    assert f"\n| `{name}` |" in MANUAL
