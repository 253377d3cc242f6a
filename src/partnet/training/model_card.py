"""The model card: a Markdown description of a model's data, scores, backbones and recipe. It holds no file paths."""

import json
import re

from partnet.config.keys import flatten_tables
from partnet.evaluation.metrics import HeldOut
from partnet.progress import escape_control_characters
from partnet.serialization.metadata import ModelMetadata
from partnet.training.summary import summarize_training

MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~$@]|:(?=//)|(?<=www)\.", re.IGNORECASE)


def format_model_card(metadata: ModelMetadata, held_out: HeldOut | None) -> str:
    """`metadata.record` must hold the entries that `partnet.train` writes."""
    record = metadata.record
    recalls = {item.class_index: f"{item.recall:.0f}%" for item in held_out.compute_class_recalls()} if held_out else {}
    class_rows = [
        [name, f"{count:,}", recalls.get(index, "")]
        for index, (name, count) in enumerate(zip(metadata.class_names, record["class_counts"], strict=True))
    ]
    backbone_rows = [[backbone["name"], backbone["license"]] for backbone in record["backbones"]]
    settings = flatten_tables(record["recipe"] | {"network": record["network"]})
    versions = ", ".join(f"{library} {version}" for library, version in record["versions"].items())
    sections = [
        f"# partnet model {metadata.id}",
        f"An image classifier for {len(metadata.class_names):,} classes. Trained with {versions}.",
        "```sh\npartnet predict MODEL PHOTOS -o predictions.csv  # MODEL is this directory.\n```",
        "## Scores",
        "\n".join(f"- {_escape_markdown(line)}" for line in summarize_training(metadata, held_out)),
        "Accuracy on images from other sites, seasons or cameras can be lower: measure it with `partnet evaluate`. "
        "An image of any other class still gets one of the labels below.",
        "## Training data",
        f"{record['image_count']:,} images in {record['group_count']:,} groups. A group is held out as a whole.",
        _format_table(["Class", "Images", "Held-out recall"], class_rows),
        "## Backbones",
        "The model contains these backbones' weights, so their licences apply to it, as do the terms of its data.",
        _format_table(["Backbone", "Licence, as its publisher declares it"], backbone_rows),
        "## Recipe",
        _format_table(["Key", "Value"], [[key, json.dumps(value)] for key, value in settings.items()]),
    ]
    return "\n\n".join(sections) + "\n"


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *([_escape_markdown(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _escape_markdown(text: str) -> str:
    """Keep a class name from becoming markup, a link or a second line."""
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(escape_control_characters(text).split()))
