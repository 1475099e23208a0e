"""The report of `export_model`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from ortlab.api.session import Session
from ortlab.engine.torch_allowlist import GENERATED_DOMAIN, is_third_party
from ortlab.errors import ExportError
from ortlab.export.builds import build_op
from ortlab.export.export_requests import collect_export_requests
from ortlab.export.export_target import get_export_target
from ortlab.graph import walk_nodes
from ortlab.graph.message_formatting import format_list
from ortlab.torch.generated_nodes import generate_cell
from ortlab.transforms.compile_reference import compile_reference

_MAX_LISTED_NODES = 5


@dataclass(frozen=True)
class CustomOp:
    domain: str
    op_type: str
    nodes: tuple[str, ...]
    ships_without_python: bool
    reason: str  # Why it needs Python, or empty.
    cell: str  # The source to start from, or empty if it ships without Python.

    def __str__(self) -> str:
        status = (
            "ships without Python" if self.ships_without_python else f"needs Python. {self.reason}"
        )
        nodes = format_list(list(map(repr, self.nodes)), _MAX_LISTED_NODES)
        heading = f"{self.domain}::{self.op_type}, in {nodes}: {status}"
        # Everything but the cell is a comment, so that the text can be pasted into a notebook.
        return "\n".join([*(f"# {line}" for line in heading.splitlines()), self.cell]).rstrip()


@dataclass(frozen=True, repr=False)
class ExportReport:
    """The result of `ortlab.torch.export_model`. It prints as a cell to start from.

    Attributes:
        path: The model file.
        ops: An item for each custom op, with `.domain`, `.op_type`, `.nodes` (their names),
            `.ships_without_python` and, if that is false, `.reason` and `.cell`.
        ships_without_python: Whether `ortlab.export` can compile every custom op.
    """

    path: str
    ops: tuple[CustomOp, ...]
    ships_without_python: bool

    def __repr__(self) -> str:
        heading = f"# {self.path!r} matches eager PyTorch" + (
            "." if self.ops else ", and has no custom nodes."
        )
        return "\n\n".join([heading, *map(str, self.ops)])


def create_report(
    path: str, session: Session, generated_calls: Mapping[str, Sequence[torch.fx.Node]]
) -> ExportReport:
    node_names = defaultdict(list)
    for node in walk_nodes(session.source.proto):
        node_names[node.domain, node.op_type].append(node.name)
    ops = []
    for request in collect_export_requests([session]) if session._get_session().bindings else ():
        domain, name = request.definition.domain, request.definition.name
        reason = cell = ""
        if domain == GENERATED_DOMAIN:
            reason, cell = "It calls PyTorch.", generate_cell(generated_calls[name])
            if is_third_party(name):
                reason += (
                    "\nTo load it in another process, import its package and run "
                    f"ortlab.torch.allow_operators(torch.ops.{name})."
                )
        else:
            try:
                build_op(request, get_export_target().with_lowest_level(), compile_reference)
            except ExportError as error:
                ports = request.definition.signature.inputs + request.definition.signature.outputs
                parameters = ", ".join(port.name for port in ports)
                reason, cell = str(error), f"@{name}.kernel\ndef compute({parameters}):\n    ..."
        ops.append(
            CustomOp(domain, name, tuple(node_names[domain, name]), not reason, reason, cell)
        )
    return ExportReport(path, tuple(ops), all(op.ships_without_python for op in ops))
