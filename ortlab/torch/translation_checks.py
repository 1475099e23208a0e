"""Loads and runs the translation of one operator call, to find the one that breaks a model."""

import contextlib
import operator
from collections.abc import Mapping
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch.utils._pytree import tree_leaves

from ortlab.engine.loaded_session import LoadedSession
from ortlab.errors import CheckError
from ortlab.graph.source import read_model
from ortlab.torch import verification
from ortlab.torch.patching import suspend_replacements


class ExampleRun(torch.fx.Interpreter):
    """The value of each node of an exported program for the example inputs."""

    def __init__(self, program: Any, args: Any, kwargs: Any) -> None:
        super().__init__(program.graph_module, garbage_collect_values=False)
        self._tolerance = verification.select_tolerance(program)
        self._random_nodes: set[torch.fx.Node] = set()
        inputs = program._graph_module_flat_inputs(*program.example_inputs or (args, kwargs))
        # If an operator fails, as without a kernel for this device, later nodes are not compared.
        with (
            contextlib.suppress(RuntimeError),
            suspend_replacements(),
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
        ):
            self.run(*inputs, enable_io_processing=False)

    def run_node(self, node: torch.fx.Node) -> Any:
        state = torch.get_rng_state()
        result = super().run_node(node)
        if "empty" in str(node.target) or not torch.equal(state, torch.get_rng_state()):
            self._random_nodes.add(node)
        return result

    def compare_translation(
        self, session: LoadedSession, node: torch.fx.Node, values: Mapping[str, Any]
    ) -> None:
        """Raise `ModelError` if `session` fails, or `CheckError` if its outputs are incorrect."""
        if node not in self.env or node in self._random_nodes:
            return
        arrays = {
            value.name: verification.convert_to_array(example)
            for item in node.all_input_nodes
            for value, example in zip(
                tree_leaves(values[item.name]), tree_leaves(self.env[item]), strict=False
            )
            if value is not None and example is not None
        }
        names = [item.name for item in session.inference.get_inputs()]
        if not arrays.keys() >= set(names):
            return
        feeds = {name: arrays[name] for name in names}
        outputs, expected = values[node.name], self.env[node]
        pairs = [(outputs, expected)]
        if isinstance(outputs, list | tuple):  # Translations leave unused outputs incorrect.
            users = [user for user in node.users if user.target is operator.getitem]
            pairs = [(outputs[user.args[1]], expected[user.args[1]]) for user in users]
        for output, example in pairs:
            if output.name not in session.outputs or isinstance(example, list | tuple):
                continue
            [actual] = session.run([output.name], feeds)
            if text := verification.describe_difference(
                example, actual, list(feeds.values()), self._tolerance, None
            ):
                raise CheckError(f"The translation of {node.target} is incorrect: {text}.")


def load_translation(
    model: ir.Model, nodes: list[ir.Node], results: Any, opset_version: int
) -> LoadedSession | None:
    """Load `nodes` as a model whose outputs include `results`.

    Returns None if they cannot stand alone. Raises `ModelError` if ONNX Runtime rejects them.
    """
    outputs = [output for node in nodes for output in node.outputs]
    inputs = {value: None for node in nodes for value in node.inputs if value is not None}
    external = [value for value in inputs if value not in outputs]
    constants = [
        producer
        for value in external
        if (producer := value.producer()) and producer.op_type == "Constant"
    ]
    external = [value for value in external if value.producer() not in constants]
    has_subgraph = any(
        item.type == ir.AttributeType.GRAPH for node in nodes for item in node.attributes.values()
    )
    if not nodes or has_subgraph or any(value.type is None for value in external):
        return None
    graph = onnx.helper.make_graph(
        list(map(ir.serde.serialize_node, constants + nodes)),
        "translation",
        list(map(ir.serde.serialize_value, external)),
        [
            onnx.ValueInfoProto(name=value.name)
            for value in outputs
            if value.name and (not value.uses() or value in tree_leaves(results))
        ],
    )
    domains = {node.domain: 1 for node in nodes} | {"": opset_version}
    proto = onnx.helper.make_model(
        graph,
        ir_version=model.ir_version,
        opset_imports=list(map(onnx.helper.make_opsetid, domains, domains.values())),
        functions=[
            ir.serde.serialize_function(item)
            for key, item in model.functions.items()
            if key[0] in domains
        ],
    )
    return LoadedSession(read_model(proto), log_severity_level=4, intra_op_num_threads=1)
