"""The runtime's hooks. `python_host.c` wraps each one to defer interrupts."""

import atexit
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from ortlab.binding import domains, numpy_context, shape_functions
from ortlab.binding.failures import create_status, record_exception
from ortlab.binding.ffi import ffi, lib, read_string
from ortlab.binding.interrupts import deliver_interrupts, handle_hook_error, install_unraisable_hook
from ortlab.binding.nodes import DESCRIPTORS, NODES, Node
from ortlab.binding.numpy_call import COMPUTE_FUNCTIONS
from ortlab.console import print_output

_define_hook = partial(ffi.def_extern, onerror=handle_hook_error)


def _run_hook(fault: Any, action: Callable[[], None]) -> int:
    try:
        action()
    except BaseException as error:
        return record_exception(fault, error)
    return 0


@_define_hook(error=1)
def on_register(options: Any) -> int:
    install_unraisable_hook()
    domains.CURRENT_DOMAIN.get().register_ops(options)
    return 0


@_define_hook()
def on_infer_shapes(op: Any, context: Any, inference: Any) -> None:
    shape_functions.infer_outputs(DESCRIPTORS[op.id], context, inference)


@_define_hook(error=1)
def on_create_node(record: Any, info: Any, fault: Any) -> int:
    is_parsed = lib.ortlab_parse_node(record, info, fault)
    node = Node(record)  # Also after a failure, which is reported with the node's name.
    return _run_hook(fault, partial(node.initialize, info)) if is_parsed else 1


@_define_hook(error=1)
def on_create_plan(call: Any) -> int:
    # Ctrl-C also kills a compiler's process, which must not be taken for a failed build.
    action = deliver_interrupts()(lambda: NODES[call.node.id].assign_plan(call))
    return _run_hook(ffi.addressof(call, "fault"), action)


@_define_hook(error=1)
def on_allocate_outputs(call: Any) -> int:
    action = partial(shape_functions.allocate_outputs, NODES[call.node.id], call)
    return _run_hook(ffi.addressof(call, "fault"), action)


@_define_hook(error=1)
def on_compute(plan: int, buffer_hash: int, context: int) -> int:
    try:
        COMPUTE_FUNCTIONS[plan](buffer_hash, context)
    except BaseException as error:
        call = ffi.cast("ortlab_context *", context).call
        return record_exception(ffi.addressof(call, "fault"), error)
    return 0


@_define_hook()
def on_log_message(call: Any, text: Any) -> None:
    node = NODES[call.node.id]
    print_output(f"[{node.name or node.descriptor.name}] {read_string(text)}")


@_define_hook()
def on_create_status(record: Any, plan: Any, fault: Any) -> Any:
    node = NODES[record.id]
    name = node.descriptor.name
    location = name if node.name == name else f"{name} in {node}"
    return create_status(location, fault, node.find_plan(plan))


@_define_hook()
def on_destroy_node(node: Any) -> None:
    if node.id in NODES:
        NODES.pop(node.id).release_all_plans()


def _remove_shutdown_hooks() -> None:
    """Session destruction and interrupts can occur during interpreter shutdown."""
    lib.ortlab_hooks.destroy_node = lib.ortlab_python_hooks.interrupt = ffi.NULL


def install_hooks() -> None:
    _define_hook("on_task")(numpy_context.run_task)
    _define_hook("on_interrupt")(numpy_context.interrupt_tasks)
    hook_names = [name for name, _ in ffi.typeof("ortlab_host").fields if name != "before_kernel"]
    host = {name: getattr(lib, f"on_{name}") for name in hook_names}
    lib.ortlab_python_hooks = [host, lib.on_register, lib.on_compute, lib.on_interrupt]
    lib.ortlab_main_thread = threading.main_thread().ident
    install_unraisable_hook()
    lib.ortlab_install_hooks()
    atexit.register(_remove_shutdown_hooks)
