"""The graph view's requests for one model, independent of the transport."""

import contextlib
import gc
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from ortlab import registry
from ortlab.engine import Runner, find_unimplemented
from ortlab.errors import ModelError
from ortlab.graph import Body, LoadedModel, is_external, read_weight
from ortlab.graph.message_formatting import format_count
from ortlab.graph.validation import ValidationIssue, find_validation_issues
from ortlab.transforms.region import Region, find_nodes_between, make_region
from ortlab.widgets import rpc
from ortlab.widgets.graph import literals, ops
from ortlab.widgets.graph.hierarchy import GraphHierarchy
from ortlab.widgets.graph.markdown import render_markdown
from ortlab.widgets.graph.tree import TreeNode, walk_tree
from ortlab.widgets.tensor.summary import compute_histogram, summarize_tensor
from ortlab.widgets.text_formatting import format_counts, format_short_list

_MAX_ISSUES = 200
_MAX_NOTE_LENGTH = 2000


@contextlib.contextmanager
def _disable_gc() -> Iterator[None]:
    """Repeated garbage collection of a growing graph would take nearly half the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _truncate_rows(rows: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(key, text[:_MAX_NOTE_LENGTH]) for key, text in rows if text]


class GraphViewModel:
    """`runner` supplies the custom-op libraries of a session.

    For an optimized model, `sources` names the original nodes that each node derives from.
    """

    @_disable_gc()
    def __init__(
        self,
        source: LoadedModel,
        title: str,
        runner: Runner | None = None,
        sources: Mapping[str, Iterable[str]] | None = None,
    ) -> None:
        self.source, self.title, self.sources = source, title, sources
        self._runner, self.is_optimized = runner, sources is not None
        self.hierarchy = hierarchy = GraphHierarchy(source.proto)
        self.ops = list(self.hierarchy.ops)
        self._tree = list(walk_tree(self.hierarchy.root))
        self.issues = find_validation_issues(source.proto) if hierarchy.needs_validation else []
        self.statuses = self.get_op_statuses()

    def get_op_statuses(self) -> list[ops.Status]:
        """Return what currently implements each op, which changes as the user defines ops."""
        # One node per op is sufficient, and keeps the query independent of the model's size.
        probe = onnx.ModelProto()
        for op in self.ops:
            if op.opset is not None:
                probe.opset_import.add(domain=op.domain, version=op.opset)
            probe.graph.node.add(domain=op.domain, op_type=op.type)
        find_ops = self._runner.find_unimplemented if self._runner else find_unimplemented
        unimplemented = find_ops(probe)

        def get_status(op: ops.Op) -> ops.Status:
            if registry.find_definition(op.domain, op.type, op.opset):
                return "custom"
            if op.is_function:
                return "function"
            return "unimplemented" if (op.domain, op.type) in unimplemented else "builtin"

        return list(map(get_status, self.ops))

    @rpc.request
    @_disable_gc()
    def get_initial_state(self) -> dict[str, Any]:
        types: dict[object, int] = {}
        tensors = self.hierarchy.tensors
        tensor_rows = [(t.name, types.setdefault(t.type, len(types)), t.value) for t in tensors]
        items = [
            (
                *(item.kind, parent, item.name, item.op, item.caption, item.note, item.repeats),
                int(item.is_shape_only),
                [tensor.index if tensor else -1 for tensor in item.inputs],
                [tensor.index if tensor else -1 for tensor in item.outputs],
            )
            for item, parent in self._tree
        ]
        nodes, sources = self.hierarchy.nodes if self.is_optimized else {}, self.sources or {}
        return {
            "title": self.title,
            "properties": self._list_properties(),
            "isOptimized": self.is_optimized,
            "items": items,
            "tensors": tensor_rows,
            "types": list(types),
            "ops": [self._serialize_op(index) for index in range(len(self.ops))],
            "issues": list(map(self._serialize_issue, self.issues[:_MAX_ISSUES])),
            "sources": {self.indices[nodes[name]]: list(sources.get(name, ())) for name in nodes},
        }

    @rpc.request
    def get_node_details(self, index: int) -> dict[str, Any]:
        item = self._tree[index][0]
        if item.kind != "node":
            return {}
        node = item.proto
        notes = [("doc", node.doc_string), *((e.key, e.value) for e in node.metadata_props)]
        attributes = [(a.name, literals.format_attribute(a)) for a in node.attribute]
        details = {"attributes": attributes, "notes": _truncate_rows(notes)}
        return {key: rows for key, rows in details.items() if rows}

    @rpc.request
    def get_op_details(self, index: int) -> dict[str, Any]:
        op = self.ops[index]
        definition = registry.find_definition(op.domain, op.type, op.opset)
        if definition is None:
            functions = self.source.proto.functions
            docs = [f.doc_string for f in functions if (f.domain, f.name) == (op.domain, op.type)]
            return {"doc": render_markdown(str(docs[0]))} if docs else ops.get_documentation(op)
        active = definition.binding.get_active_kernels()
        kernels = [
            {"name": name, "language": k.language, "source": k.source, "isCurrent": k in active}
            for name, k in definition.kernels.items()
        ]
        return {"signature": f"{op.type}{definition.signature}", "kernels": kernels}

    @rpc.request
    def get_weight_details(self, index: int) -> dict[str, Any]:
        """This is the only request that reads a weight."""
        weight = self.hierarchy.tensors[index].weight
        assert weight is not None
        if self.is_optimized and is_external(weight):
            raise ModelError("Weights can be read only in the original model.")
        array = read_weight(self.source, weight)
        summary = summarize_tensor(array)
        histogram = compute_histogram(array, summary)
        counts = histogram["counts"] if histogram else []
        values = np.array2string(array, precision=5, threshold=400, max_line_width=120)
        return {"statistics": summary.statistics, "histogram": counts, "values": values}

    def get_region(self, names: Iterable[str]) -> Region:
        """Return the region of the named nodes, with the shape computations between them."""
        nodes = self.hierarchy.nodes
        requested = [name for name in names if name not in self.hierarchy.constant_nodes]
        if unknown := [name for name in requested if name not in nodes]:
            raise ModelError(f"The model has no node named {unknown[0]!r}.")
        selected = {nodes[name] for name in requested}
        for parent_node in [node for node in selected if node.children]:
            selected -= {inner for inner, parent in walk_tree(parent_node) if parent >= 0}
        if not selected:
            raise ModelError("Select at least one node to make a region.")
        locations = [(node.body, node.position) for node in selected if node.body is not None]
        body = locations[0][0]
        shape_positions = {n.position for n in nodes.values() if n.is_shape_only and n.body is body}
        positions = {position for other, position in locations if other is body}
        between = find_nodes_between(body, positions) & shape_positions
        locations += [(body, position) for position in between]
        return make_region(locations, self.source.proto.ir_version)

    def collect_replies(self) -> dict[str, list[dict[str, Any]]]:
        """Return the replies that an exported page needs, which exclude weights."""
        return {
            "get_node_details": [self.get_node_details(index) for index in range(len(self._tree))],
            "get_op_details": [self.get_op_details(index) for index in range(len(self.ops))],
        }

    @cached_property
    def indices(self) -> dict[TreeNode, int]:
        """The index that identifies each item in the browser."""
        return {item: index for index, (item, _) in enumerate(self._tree)}

    @cached_property
    def _nodes_by_location(self) -> dict[tuple[int, int], TreeNode]:
        return {(id(node.body), node.position): node for node in self.hierarchy.nodes.values()}

    def get_node_at(self, body: Body | None, position: int) -> TreeNode | None:
        return self._nodes_by_location.get((id(body), position))

    def to_text(self) -> str:
        graph, hierarchy = self.source.proto.graph, self.hierarchy
        counts = Counter(self.ops[node.op].type for node in hierarchy.nodes.values())
        terminals = [item for item, _ in self._tree if item.kind in ("input", "output")]
        tensors_by_name = {(t.kind, t.name): (*t.inputs, *t.outputs)[0] for t in terminals[::-1]}

        def format_values(kind: Any, values: Iterable[onnx.ValueInfoProto]) -> list[str]:
            tensors = filter(None, (tensors_by_name.get((kind, value.name)) for value in values))
            return [f"{tensor.name} {tensor.type}".strip() for tensor in tensors]

        def list_ops(status: ops.Status) -> list[str]:
            matches = (op for i, op in enumerate(self.ops) if self.statuses[i] == status)
            return [f"{op.domain}.{op.type}".lstrip(".") for op in matches]

        lines = {
            "inputs": format_values("input", graph.input),
            "outputs": format_values("output", graph.output),
            "ops": format_counts(counts),
            "ortlab ops": list_ops("custom"),
            "not implemented": list_ops("unimplemented"),
            "faults": [issue.message for issue in self.issues],
        }
        listed = [f"  {key}: {format_short_list(items)}" for key, items in lines.items() if items]
        return "\n".join([f"Graph of {self.title}: {self._format_size()}", *listed])

    def _format_size(self) -> str:
        size, count = format_count(len(self.hierarchy.nodes), "node"), self.hierarchy.constant_count
        return f"{size} and {format_count(count, 'Constant')}" if count else size

    def _list_properties(self) -> list[tuple[str, str]]:
        model, tensors = self.source.proto, self.hierarchy.tensors
        weights = sum(tensor.element_count for tensor in tensors if tensor.value == "")
        properties = {
            "Size": self._format_size(),
            "Weights": f"{weights:,}" if weights else "",
            "Opsets": ", ".join(f"{o.domain or 'ai.onnx'} {o.version}" for o in model.opset_import),
            "Producer": f"{model.producer_name} {model.producer_version}".strip(),
            "Description": model.doc_string or model.graph.doc_string,
        }
        metadata = [(entry.key, entry.value) for entry in model.metadata_props[:20]]
        return _truncate_rows([*properties.items(), *metadata])

    def _serialize_op(self, index: int) -> dict[str, Any]:
        op, status = self.ops[index], self.statuses[index]
        category = {"custom": "custom", "function": "control"}.get(status)
        definition = registry.find_definition(op.domain, op.type, op.opset)
        schema = definition.signature if definition else ops.find_schema(op)
        return {
            "index": index,
            "type": op.type,
            "domain": op.domain,
            "status": status,
            "category": category or ops.get_category(op.type),
            "parameters": [parameter.name for parameter in schema.inputs] if schema else [],
        }

    def _serialize_issue(self, issue: ValidationIssue) -> dict[str, Any]:
        nodes = filter(None, (self.get_node_at(issue.body, position) for position in issue.nodes))
        return {"message": issue.message, "items": [self.indices[node] for node in nodes]}
