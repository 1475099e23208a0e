"""What a run depended on, so that a result can tell later whether it is stale."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import onnx

from ortlab.engine.binder import collect_op_keys, get_current_bindings
from ortlab.registry.kernel_status import get_kernel_versions


class KernelSnapshot:
    """The kernels that run `model` now. `pinned` has those selected by name, by op definition.

    Create it after the run, which may rebuild a kernel.
    """

    def __init__(self, model: onnx.ModelProto, pinned: Mapping[Hashable, Any] | None = None):
        self._op_keys = collect_op_keys(model)
        self._pinned_names = {op: kernel.name for op, kernel in (pinned or {}).items()}
        self._versions = self._get_versions()

    def find_changed_ops(self) -> set[str]:
        """Return the names of the ops that would now run other code."""
        current = self._get_versions()
        keys = current.keys() | self._versions.keys()
        return {key[1] for key in keys if current.get(key) != self._versions.get(key)}

    def _get_versions(self) -> dict[tuple[str, str, int | None], object]:
        versions: dict[tuple[str, str, int | None], object] = {}
        for key, binding in get_current_bindings(self._op_keys).items():
            if name := self._pinned_names.get(binding.definition):
                versions[key] = binding.signature, get_kernel_versions(binding.kernels.get(name))
            else:
                kernels = get_kernel_versions(*binding.get_active_kernels())
                versions[key] = binding.signature, binding.tuning, kernels
        return versions


def describe_changed_ops(snapshots: Iterable[KernelSnapshot]) -> str:
    """Return why a run of `snapshots` is stale, or "" if it is not."""
    names = sorted({name for snapshot in snapshots for name in snapshot.find_changed_ops()})
    return f"the kernel of {', '.join(names)} has changed since this run." if names else ""


def copy_feeds(feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the arrays of `feeds`, which the caller may later modify in place."""
    return {name: _copy_arrays(feed) for name, feed in feeds.items()}


def _copy_arrays(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_copy_arrays, value))
    return value.copy() if isinstance(value, np.ndarray) else value
