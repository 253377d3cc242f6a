"""An exported `.onnx` file as a stored model: partnet's entries in its metadata, and its undeclared outputs.

Protobuf's wire format is read here directly, so that predicting does not need the `onnx` package.
"""

import base64
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from partnet.errors import PartnetError
from partnet.serialization.directory import StoredModel, check_format, make_corrupt_model_error
from partnet.serialization.metadata import WEIGHTS_FILE, ModelMetadata, compute_checksum

PROPERTY_KEY = "partnet"
# Field numbers in onnx.proto.
MODEL_GRAPH, MODEL_METADATA_PROPS, ENTRY_KEY, ENTRY_VALUE = 7, 14, 1, 2
VARINT, LENGTH_DELIMITED = 0, 2  # The only wire types in a `ModelProto`.


class ExportProperties(BaseModel):
    """The value of the `partnet` metadata entry."""

    metadata: ModelMetadata
    precision: str
    # A serialized model, in Base64, that declares the optional inputs and the other outputs of the graph. Appending it
    # to the file adds them, because protobuf merges concatenated messages.
    extension: str
    graph_sha256: str
    files: dict[str, str]  # In Base64, by name.


class ExportedModel(NamedTuple):
    stored: StoredModel
    precision: str
    content: bytes  # The ONNX model, with the network's outputs declared.


def create_properties(stored: StoredModel, precision: str, graph: bytes, extension: bytes) -> dict[str, str]:
    """Return the metadata entries for the serialized `graph`. The float32 weights are left out."""
    files = {name: base64.b64encode(stored.read_file(name)).decode() for name in stored.files if name != WEIGHTS_FILE}
    properties = ExportProperties(
        metadata=stored.metadata,
        precision=precision,
        extension=base64.b64encode(extension).decode(),
        graph_sha256=compute_checksum(graph),
        files=files,
    )
    return {
        "categories": json.dumps(stored.metadata.class_names),
        "calibrated": json.dumps(stored.metadata.calibrated),
        "model": stored.metadata.id,
        PROPERTY_KEY: properties.model_dump_json(),
    }


def read_exported_file(path: Path) -> ExportedModel:
    try:
        return parse_exported_file(path.read_bytes(), path)
    except OSError as error:
        raise PartnetError(f"{path}: {error.strerror}.") from error


def parse_exported_file(content: bytes, path: Path) -> ExportedModel:
    try:
        fields = list(_iterate_fields(memoryview(content)))
        entries = (dict(_iterate_fields(value)) for number, value in fields if number == MODEL_METADATA_PROPS)
        values = {bytes(entry[ENTRY_KEY]): bytes(entry.get(ENTRY_VALUE, b"")) for entry in entries}
        if (value := values.get(PROPERTY_KEY.encode())) is None:
            cause = "partnet 0.3.0 or earlier exported it" if b"categories" in values else "it has no partnet metadata"
            raise PartnetError(f"{path}: this file cannot be loaded: {cause}. 'partnet export' writes one that can.")
        check_format(path, json.loads(value)["metadata"]["format"])
        properties = ExportProperties.model_validate_json(value)
        files = {name: base64.b64decode(text) for name, text in properties.files.items()}
        graph, extension = dict(fields)[MODEL_GRAPH], base64.b64decode(properties.extension)
    except (ValueError, IndexError, KeyError, TypeError) as error:
        raise make_corrupt_model_error(path, "it is not a complete ONNX file") from error
    checksums = {name: compute_checksum(file) for name, file in files.items()}
    if compute_checksum(graph) != properties.graph_sha256 or checksums.items() - properties.metadata.sha256.items():
        raise make_corrupt_model_error(path, "it is not the file that was exported")
    stored = StoredModel(properties.metadata, files, path)
    return ExportedModel(stored, properties.precision, content + extension)


def _iterate_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the number and content of each length-delimited field."""
    while message:
        tag, message = _read_varint(message)
        value, message = _read_varint(message)
        if tag & 7 == LENGTH_DELIMITED and value <= len(message):
            yield tag >> 3, message[:value]
            message = message[value:]
        elif tag & 7 != VARINT:
            raise ValueError("invalid or truncated field")


def _read_varint(message: memoryview) -> tuple[int, memoryview]:
    value = 0
    for index in range(10):
        value |= (message[index] & 0x7F) << 7 * index
        if message[index] < 0x80:
            return value, message[index + 1 :]
    raise ValueError("invalid varint")
