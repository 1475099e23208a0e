"""An internal op that records a CUDA event, for timing the nodes between two of them."""

from functools import cache

import numpy as np

from ortlab.binding import cuda
from ortlab.binding.devices import CPU, CUDA
from ortlab.binding.domains import Domain, get_domain
from ortlab.binding.ffi import ffi, get_address, lib
from ortlab.binding.nodes import BoundOpDescriptor, Node, PendingCall
from ortlab.binding.plans import ExecutionPlan
from ortlab.schema.signature import Signature, TensorParameter
from ortlab.schema.tensors import Bool

DOMAIN, OP_TYPE = "ortlab.profiler", "Mark"


class _EventPlanProvider:
    signature = Signature((), (TensorParameter("out", Bool[0]),), ())

    def create_plan(self, node: Node, call: PendingCall) -> ExecutionPlan:
        event = node.overrides.events[node.name] = cuda.Event()
        address = get_address(ffi.addressof(lib, "ortlab_record_cuda_event"))
        state = np.array([event.record_function, event.handle], np.uint64)
        plan = ExecutionPlan("mark", address, state=[state])
        plan.on_release.callback(event.close)
        return plan


@cache
def get_event_domain() -> Domain:
    """On its first run, each node adds its event to `SessionOverrides.events`."""
    descriptor = BoundOpDescriptor(OP_TYPE, 1, _EventPlanProvider(), None)
    return get_domain(DOMAIN, frozenset({(descriptor, (CPU, CUDA))}))
