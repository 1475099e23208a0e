"""The kernel's side of the Ops panel.

The state of the ops is sent as a payload of each cell's `execute_reply`. It is therefore never
queued behind a Run All and, unlike a comm, a front end without the extension ignores it. The
panel's requests are silent executions of `handle_request`, whose replies are payloads too.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any

from ortlab import registry
from ortlab.api.export import export
from ortlab.api.op import Op
from ortlab.compiler import FUSED_DOMAIN
from ortlab.errors import Diagnostic, OrtlabError, SourceError
from ortlab.registry import OpDefinition
from ortlab.widgets import rpc

_panel: "PanelService | None" = None


def install_comm(shell: Any) -> None:
    global _panel
    if hasattr(shell, "kernel") and (_panel is None or _panel.shell is not shell):
        _panel = PanelService(shell)
        _panel.register_hooks()


def handle_request(request: str) -> None:
    if _panel:
        _panel.handle_request(**json.loads(request))


class PanelService:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        # Keyed by identity, because a redefined signature compares equal to the old one.
        self._cells: dict[int, tuple[object, str | None]] = {}
        # The cell that raised each compile error, by op and kernel name, with the error's text.
        self._error_cells: dict[tuple[OpDefinition, str], tuple[str, str | None]] = {}

    def register_hooks(self) -> None:
        self.shell.events.register("pre_run_cell", self._before_cell)
        self.shell.events.register("post_run_cell", self._after_cell)

    def _before_cell(self, info: Any) -> None:
        """Discard the cell's earlier compile errors: it may no longer define those kernels."""
        self._record_cell(None)
        for (definition, name), (_, cell) in self._error_cells.items():
            if cell is not None and cell == info.cell_id:
                del definition.status.compile_errors[name]

    def _after_cell(self, result: Any) -> None:
        if result is None:
            return
        self._record_cell(result.info.cell_id)
        diagnostics = _find_diagnostics(result.error_in_exec)
        diagnostics += _locate_syntax_error(result.error_before_exec, result.info.raw_cell)
        if self._cells or diagnostics:
            self._send_report(diagnostics=list(map(asdict, diagnostics)))

    def handle_request(self, method: str, parameters: dict[str, Any]) -> None:
        try:
            self._send_report(result=json.loads(rpc.dispatch_request(self, method, parameters)[0]))
        except (OrtlabError, OSError) as error:
            self._send_report(error=str(error))
        except KeyboardInterrupt:
            self._send_report(isInterrupted=True)

    def _record_cell(self, cell: str | None) -> None:
        """Record `cell` as the origin of each new signature, kernel and compile error."""
        items = [item for op in _get_definitions() for item in (op.signature, *op.kernels.values())]
        self._cells = {id(item): self._cells.get(id(item), (item, cell)) for item in items}
        previous, self._error_cells = self._error_cells, {}
        for definition in _get_definitions():
            for name, text in definition.status.compile_errors.items():
                entry = previous.get((definition, name))
                is_known = entry is not None and entry[0] is text
                self._error_cells[definition, name] = entry if entry and is_known else (text, cell)

    def _send_report(self, **fields: Any) -> None:
        from ortlab.lab.status import describe_op

        cells = {key: cell for key, (_, cell) in self._cells.items()}
        ops = [describe_op(definition, cells) for definition in _get_definitions()]
        self.shell.payload_manager.write_payload({"source": "ortlab", "ops": ops, **fields})

    @rpc.request
    def get_state(self) -> None:
        """Do nothing: every reply includes the state of the ops."""

    @rpc.request
    def select_kernel(self, op: str, kernel: str) -> None:
        definition = _find_definition(op)
        definition.binding.select_kernel(definition.get_kernel(kernel))

    @rpc.request
    def remove_kernel(self, op: str, kernel: str) -> None:
        _find_definition(op).remove_kernel(kernel)

    @rpc.request
    def check_op(self, op: str) -> str:
        from ortlab.verify.check import check_kernels

        definition = _find_definition(op)
        result = check_kernels(definition, (), _get_last_attributes(definition))
        return "" if result.failures else result.summary.removeprefix(f"{definition.name}: ")

    @rpc.request
    def benchmark_op(self, op: str) -> None:
        from ortlab.profiling.benchmark import benchmark_kernels
        from ortlab.verify.input_generator import InputGenerator

        definition = _find_definition(op)
        attributes = _get_last_attributes(definition)
        try:
            generator = InputGenerator(definition, None, attributes)
            if (case := generator.generate_case(generator.get_stress_spec())) is None:
                raise OrtlabError("Cannot generate inputs for this signature.")
            benchmark_kernels(definition, case.inputs, attributes)
        except OrtlabError as error:
            example = f"{self._find_variable(definition)}.benchmark(...)"
            raise OrtlabError(f"{error}\nPass inputs in a cell: `{example}`") from None

    @rpc.request
    def path_exists(self, path: str) -> bool:
        return Path(path).expanduser().exists()

    @rpc.request
    def export_op(self, op: str, path: str) -> str:
        library = export([_find_definition(op)], path)
        builds = [f"  {build}" for builds in library.builds.values() for build in builds]
        return "\n".join([f"Wrote `{Path(library.path).name}` for these types:", *builds])

    @rpc.request
    def generate_template(self, op: str, language: str, reserved_names: Sequence[str] = ()) -> str:
        """`reserved_names` are the notebook's functions, and its C kernels as `Op.name`."""
        from ortlab.lab import templates

        definition = _find_definition(op)
        generate = templates.generate_c_cell if language == "c" else templates.generate_python_cell
        return generate(definition, self._find_variable(definition), reserved_names)

    def _find_variable(self, definition: OpDefinition) -> str:
        """The expression that refers to the op in the notebook's namespace."""
        names = {k: v for k, v in self.shell.user_ns.items() if not k.startswith("_")}
        for prefix, module in list(names.items()):
            if type(module) is ModuleType:
                names |= {f"{prefix}.{key}": value for key, value in vars(module).items()}
        matches = [k for k, v in names.items() if type(v) is Op and v.definition is definition]
        return definition.name if definition.name in matches or not matches else matches[0]


def _get_definitions() -> list[OpDefinition]:
    return [op for op in registry.get_definitions() if op.domain != FUSED_DOMAIN]


def _find_definition(key: str) -> OpDefinition:
    from ortlab.lab.status import get_op_key

    for definition in _get_definitions():
        if get_op_key(definition) == key:
            return definition
    raise OrtlabError(f"The op {key} is no longer defined.")


def _get_last_attributes(definition: OpDefinition) -> dict[str, Any]:
    """The attributes of the op's most recent call, since some may have no default."""
    call_signature = definition.binding.call_signature
    return dict(call_signature.attributes) if call_signature else {}


def _find_diagnostics(error: BaseException | None) -> list[Diagnostic]:
    """The diagnostics of the first `SourceError` in the exception chain that has any."""
    visited = set()
    while error and id(error) not in visited:
        if isinstance(error, SourceError) and error.diagnostics:
            return list(error.diagnostics)
        visited.add(id(error))
        error = error.__cause__ or error.__context__
    return []


def _locate_syntax_error(error: BaseException | None, cell_source: str) -> list[Diagnostic]:
    if not isinstance(error, SyntaxError) or not error.lineno:
        return []
    source = re.sub(r"\A\s*\n", "", cell_source)  # IPython compiles it without leading blank lines.
    message = f"{type(error).__name__}: {error.msg}"
    return [Diagnostic(source, error.lineno, max(error.offset or 0, 0), message)]
