"""An ONNX graph under construction."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from partnet.inference.onnx_session import CONVOLUTIONAL_MARKER

OPSET = 21
IR_VERSION = 10
RUNTIME_DOMAIN = "com.microsoft"  # ONNX Runtime's own operators.
MAX_MODEL_BYTES = 2**31 - 2**24  # Protobuf's limit on one message, less room for the nodes.
MAX_LOCAL_CONSTANT_BYTES = 256

# A value's name, a constant, or None for an omitted optional input. A list of integers is an int64 constant.
type Input = str | np.ndarray | np.generic | Sequence[int] | None


class TracingError(Exception):
    """The function cannot be converted to ONNX. The message gives the cause."""


@dataclass
class Node:
    op_type: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


@dataclass(eq=False)
class Branch:
    """The main graph, or one branch of an `If`."""

    nodes: list[Node] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    used_names: set[str] = field(default_factory=set)  # By its nodes and nested branches, once it is pruned.


class Graph:
    def __init__(self) -> None:
        self.inputs: list[onnx.ValueInfoProto] = []
        self.producers: dict[str, Node] = {}
        self._branches = [Branch()]
        self._constants: dict[str, np.ndarray] = {}
        self._constant_names: dict[object, str] = {}
        self._counter = count()
        self._used_names: set[str] = set()

    def add_input(self, name: str, dtype: np.dtype[Any], shape: Sequence[int | str]) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape))
        return name

    def add(self, op_type: str, *inputs: Input, **attributes: Any) -> str:
        """Append a node with one output to the current branch, and return that output's name."""
        return self.add_multiple(op_type, 1, *inputs, **attributes)[0]

    def add_multiple(self, op_type: str, output_count: int, *inputs: Input, **attributes: Any) -> list[str]:
        names = [
            value if isinstance(value, str) else "" if value is None else self.add_constant(value) for value in inputs
        ]
        node = Node(op_type, names, [f"v{next(self._counter)}" for _ in range(output_count)], attributes)
        self._branches[-1].nodes.append(node)
        self.producers |= dict.fromkeys(node.outputs, node)
        return node.outputs

    def add_cast(self, name: str, dtype: Any) -> str:
        return self.add("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def add_constant(self, value: np.ndarray | np.generic | Sequence[int]) -> str:
        """Equal arrays are stored once, except small ones, which ONNX Runtime's optimizers expect in each branch."""
        array = np.array(value, None if isinstance(value, np.ndarray | np.generic) else np.int64, order="C")
        branch = self._branches[-1] if array.nbytes <= MAX_LOCAL_CONSTANT_BYTES else None
        key = branch, array.dtype, array.shape, hashlib.sha256(array.data).digest()
        name = self._constant_names.setdefault(key, f"c{len(self._constants)}")
        self._constants.setdefault(name, array)
        return name

    @contextmanager
    def open_branch(self) -> Iterator[Branch]:
        """Collect the nodes that the block adds in a new branch, for an attribute of `If`."""
        self._branches.append(branch := Branch())
        try:
            yield branch
            branch.outputs = [self.add("Identity", name) for name in branch.outputs]  # They must be its own values.
        finally:
            self._branches.pop()

    def build_model(self, outputs: Mapping[str, str]) -> onnx.ModelProto:
        """Return the nodes that `outputs`, a map from output names to values, depend on. The outputs have no types."""
        copies = [Node("Identity", [value], [name], {}) for name, value in outputs.items()]
        main = Branch([*self._branches[0].nodes, *copies], list(outputs))
        _prune(main)
        self._used_names = main.used_names
        constants = main.used_names & self._constants.keys()
        if sum(self._constants[name].nbytes for name in constants) > MAX_MODEL_BYTES:
            raise TracingError("its weights are over the 2 GB that one ONNX file can hold")
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(RUNTIME_DOMAIN, 1)]
        model = onnx.ModelProto(ir_version=IR_VERSION, opset_import=opsets, producer_name="partnet")
        if any(node.op_type == "Conv" and name in main.used_names for name, node in self.producers.items()):
            model.doc_string = CONVOLUTIONAL_MARKER
        self._fill_proto(model.graph, main, constants)
        model.graph.input.extend(self.inputs)
        return model

    def is_used(self, name: str) -> bool:
        """Whether the model that `build_model` last returned reads this value."""
        return name in self._used_names

    def _fill_proto(self, proto: onnx.GraphProto, branch: Branch, constants: set[str]) -> None:
        """Each of `constants` goes to the innermost branch that holds all its uses.

        ONNX Runtime chooses its fast convolution kernel only where the weights are in the same graph.
        """
        proto.name = f"graph{next(self._counter)}"
        proto.output.extend(map(helper.make_empty_tensor_value_info, branch.outputs))
        children = [child for node in branch.nodes for child in _get_branches(node).values()]
        local_names, child_names = {name for node in branch.nodes for name in node.inputs}, set[str]()
        for child in children:
            local_names |= child_names & child.used_names
            child_names |= child.used_names
        for name in sorted(constants & local_names):
            proto.initializer.append(numpy_helper.from_array(self._constants[name], name))
        for node in branch.nodes:
            branches = _get_branches(node)
            attributes = {name: value for name, value in node.attributes.items() if name not in branches}
            proto.node.append(helper.make_node(node.op_type, node.inputs, node.outputs, **attributes))
            for name, child in branches.items():
                attribute = proto.node[-1].attribute.add(name=name, type=onnx.AttributeProto.GRAPH)
                self._fill_proto(attribute.g, child, (constants - local_names) & child.used_names)


def _get_branches(node: Node) -> dict[str, Branch]:
    return {name: value for name, value in node.attributes.items() if isinstance(value, Branch)}


def _prune(branch: Branch) -> None:
    """Remove the nodes that no output depends on, and set `used_names`."""
    used_names, nodes = set(branch.outputs), []
    for node in reversed(branch.nodes):
        if not used_names.isdisjoint(node.outputs):
            nodes.append(node)
            used_names.update(node.inputs)
            for child in _get_branches(node).values():
                _prune(child)
                used_names |= child.used_names
    branch.nodes, branch.used_names = nodes[::-1], used_names
