"""Chooses, for each operator, a translation, a library op, a decomposition or a generated node.

A choice is revised when it fails, and the export is then repeated: a failed decomposition may
already have specialized a dynamic size.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import getitem
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.onnx._internal.exporter import _core, _decomp, _errors
from torch.utils._pytree import tree_leaves, tree_structure, tree_unflatten

from ortlab.engine.torch_allowlist import ALLOWED_OVERLOADS, GENERATED_DOMAIN
from ortlab.engine.torch_operators import allow_operator, find_unsupported_feature
from ortlab.errors import CheckError, ExportError, ModelError, OrtlabError
from ortlab.torch import capture, generated_nodes, op_library
from ortlab.torch.decompositions import DECOMPOSITIONS
from ortlab.torch.translation_checks import ExampleRun, load_translation

Function = Callable[..., Any]


class LoweringPlan:
    def __init__(self, args: Any, kwargs: Any) -> None:
        self.decomposed: set[OpOverload] = set()  # Although the exporter has a translation.
        self.preserved: set[OpOverload] = set()  # Although PyTorch has a decomposition.
        self.checks_kernels = False  # Whether to load each translation in ONNX Runtime.
        self.checks_values = False  # Whether to also compare its outputs with PyTorch's.
        self.generated_calls: dict[str, list[torch.fx.Node]] = defaultdict(list)
        self._translated: set[Any] = set()
        self._decomposable: set[OpOverload] = set()
        self._attributed_nodes: set[torch.fx.Node] = set()
        # For each operator, the innermost ones on the allowlist whose decompositions call it.
        self._callers: dict[Any, set[OpOverload]] = defaultdict(set)
        self._uses_equivalents, self._uses_library = False, True
        self._example_inputs = args, kwargs
        self._example_run: ExampleRun | None = None

    def revise_after_failure(self, *, has_loaded: bool) -> bool:
        """Respond to a model that does not load, or is incorrect. False if nothing is left."""
        before = self.checks_kernels, self.checks_values, self._uses_library
        if not has_loaded:
            self.checks_kernels = True
        elif not self.checks_values:
            self.checks_values = True
        else:
            # No one translation is at fault. A decomposition may amplify rounding errors, or a
            # library op may select another of several valid results.
            self.preserved.update(*self._callers.values())
            self._uses_library = False
        return before != (self.checks_kernels, self.checks_values, self._uses_library)

    def run_export(self, export: Callable[[], Any]) -> Any:
        """Call `export` until the plan no longer changes. Its sets only grow, so this ends."""
        while True:
            before = len(self.decomposed), len(self.preserved)
            self.generated_calls.clear()
            self._attributed_nodes.clear()
            program = failure = None
            try:
                with self._patch_exporter(), contextlib.ExitStack() as stack:
                    if self._uses_equivalents:
                        stack.enter_context(capture.use_traceable_equivalents())
                    program = export()
            except torch.onnx.OnnxExporterError as error:
                failure = error
            if isinstance(failure, _errors.TorchExportError) and not self._uses_equivalents:
                self._uses_equivalents = True
                continue
            if before != (len(self.decomposed), len(self.preserved)):
                continue
            if failure:
                raise _find_ortlab_error(failure) or failure
            return program

    @contextlib.contextmanager
    def _patch_exporter(self) -> Iterator[None]:
        create_table = _decomp.create_onnx_friendly_decomposition_table
        translate_node = _core._handle_call_function_node_with_lowering
        translate_program = _core._exported_program_to_onnx_program

        def create_monitored_table(registered: set[Any]) -> dict[Any, Function]:
            self._translated = registered
            self._decomposable = set(create_table(set()) | DECOMPOSITIONS)
            # What remains with every operator registered is the user's replacements.
            replacements = create_table(self._decomposable)
            kept = (registered - self.decomposed) | self.preserved
            table = create_table(kept)
            table |= {key: item for key, item in DECOMPOSITIONS.items() if key not in kept}
            monitored = {key: self._monitor_decomposition(key, item) for key, item in table.items()}
            library = op_library.create_decompositions(monitored, registered - self.decomposed)
            return monitored | (library if self._uses_library else {}) | replacements

        def lower_node(*args: Any, **kwargs: Any) -> None:
            self._lower_node(translate_node, *args, **kwargs)

        def lower_program(program: Any, **options: Any) -> Any:
            if self.checks_values:
                self._example_run = ExampleRun(program, *self._example_inputs)
            return translate_program(program, **options)

        with (
            mock.patch.object(_core, "_exported_program_to_onnx_program", lower_program),
            mock.patch.object(
                _decomp, "create_onnx_friendly_decomposition_table", create_monitored_table
            ),
            mock.patch.object(_core, "_handle_call_function_node_with_lowering", lower_node),
        ):
            yield

    def _monitor_decomposition(self, operator: OpOverload, decompose: Function) -> Function:
        """Preserve `operator` if its decomposition fails, fixes a size or is untranslatable."""
        if str(operator) not in ALLOWED_OVERLOADS:
            return decompose

        def call_decomposition(*args: Any, **kwargs: Any) -> Any:
            if not (mode := get_proxy_mode()):
                return decompose(*args, **kwargs)
            node = next(iter(reversed(mode.tracer.graph.nodes)))
            symbol_count = _count_symbolic_sizes((args, kwargs))
            try:
                result = decompose(*args, **kwargs)
            except Exception:
                self.preserved.add(operator)
                raise
            is_usable = _count_symbolic_sizes((args, kwargs)) == symbol_count
            while (node := node.next).op != "root":
                # The innermost operator on the allowlist is the one to preserve.
                if node not in self._attributed_nodes:
                    self._attributed_nodes.add(node)
                    self._callers[node.target].add(operator)
                    is_usable &= not self._is_untranslatable(node)
            if not is_usable:
                self.preserved.add(operator)
            return result

        return call_decomposition

    def _is_untranslatable(self, node: torch.fx.Node) -> bool:
        if node.target is torch.ops.higher_order.with_effects:  # Wraps `_linalg_check_errors`.
            return True
        if not isinstance(node.target, OpOverload) or node.target.namespace == "ortlab":
            return False
        is_assertion = node.target.__name__.startswith(("_assert", "sym_"))
        return not (
            is_assertion or node.target in self._translated or node.target in self.preserved
        )

    def _lower_node(
        self,
        translate_node: Function,
        model: ir.Model,
        node: torch.fx.Node,
        values: dict[str, Any],
        *,
        graph_like: Any,
        **options: Any,
    ) -> None:
        operator, start = node.target, len(graph_like)
        results = values[node.args[0].name] if operator is getitem else None
        if isinstance(results, tuple) and isinstance(results[node.args[1]], list):
            values[node.name] = results[node.args[1]]  # The exporter handles no nested list.
            return
        is_replaceable = isinstance(operator, OpOverload) and operator.namespace != "ortlab"
        try:
            translate_node(model, node, values, graph_like=graph_like, **options)
            if is_replaceable and (self.checks_kernels or self.checks_values):
                nodes = [graph_like[index] for index in range(start - len(graph_like), 0)]
                self._check_translation(model, node, nodes, values, options["registry"])
            return
        except (torch.onnx.OnnxExporterError, ModelError, CheckError) as error:
            if not is_replaceable:
                raise
            failure = error
        if not self._select_alternative(operator):
            if not isinstance(failure, torch.onnx.OnnxExporterError) and self.checks_values:
                return  # It may not affect the model's outputs, whose comparison decides.
            raise ExportError(
                f"{operator} has no translation that ONNX Runtime can load, and a model file "
                f"cannot call it: {find_unsupported_feature(operator)}. Replace it by an op. A "
                f"cell to start from:\n\n{generated_nodes.generate_cell([node])}"
            ) from failure
        # Later translations share the constants of a rejected one.
        rejected = [graph_like[index] for index in range(start - len(graph_like), 0)]
        graph_like.remove([item for item in rejected if item.op_type != "Constant"], safe=True)
        self._add_generated_nodes(node, values, graph_like)

    def _check_translation(
        self, model: ir.Model, node: torch.fx.Node, nodes: Any, values: Any, registry: Any
    ) -> None:
        session = load_translation(model, nodes, values[node.name], registry.opset_version)
        if session and self._example_run:
            self._example_run.compare_translation(session, node, values)

    def _select_alternative(self, operator: OpOverload) -> bool:
        """Whether a call whose translation failed gets a generated node, or a revised plan."""
        if operator in self._decomposable and operator not in self.decomposed | self.preserved:
            self.decomposed.add(operator)
        elif not find_unsupported_feature(operator):
            allow_operator(operator)  # The user's own model calls it.
        elif callers := self._callers[operator] - self.preserved:
            self.preserved |= callers
        else:
            return False
        return True

    def _add_generated_nodes(self, node: torch.fx.Node, values: dict[str, Any], graph: Any) -> None:
        nodes = generated_nodes.create_nodes(node, values)
        is_generated = nodes[-1].domain == GENERATED_DOMAIN
        outputs = list(nodes[-1].outputs) if is_generated else [item.outputs[0] for item in nodes]
        _core._set_shape_types(outputs, tree_leaves(node.meta["val"]))
        for index, output in enumerate(outputs):
            output.name = f"{node.name}__{index}" if len(outputs) > 1 else node.name
        values[node.name] = tree_unflatten(outputs, tree_structure(node.meta["val"]))
        nodes[-1].name = f"node_{node.name}"
        for item in nodes:
            _core._set_node_metadata(node, item)
        graph.extend(nodes)
        self.generated_calls[str(node.target)].append(node)


def _count_symbolic_sizes(arguments: Any) -> int:
    leaves = tree_leaves(arguments)
    sizes = [size for leaf in leaves if isinstance(leaf, torch.Tensor) for size in leaf.shape]
    return sum(
        isinstance(size, torch.SymInt) and not size.node.expr.is_number for size in sizes + leaves
    )


def _find_ortlab_error(error: BaseException | None) -> BaseException | None:
    while error and not isinstance(error, OrtlabError):
        error = error.__cause__
    return error
