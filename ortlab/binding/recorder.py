"""Records the time span of each ParallelFor batch in a fixed-size buffer."""

from typing import Any

import numpy as np

from ortlab.binding.arrays import Array
from ortlab.binding.ffi import ffi

_RECORD_FIELDS = [(name, np.int64) for name, _ in ffi.typeof("ortlab_batch_record").fields]


class BatchRecorder:
    """Records every batch of the sessions whose `SessionOverrides` include it."""

    def __init__(self, capacity: int) -> None:
        self._records = np.zeros(capacity, _RECORD_FIELDS)
        self._names: dict[int, str] = {}
        memory = ffi.cast("ortlab_batch_record *", self._records.ctypes.data)
        self._record = ffi.new("ortlab_recorder *", {"capacity": capacity, "records": memory})
        self.dropped = 0

    def attach_node(self, node: int, name: str) -> Any:
        self._names[node] = name
        return self._record

    def drain_records(self) -> Array:
        """The records since the last drain, which must come between runs.

        Their fields are node (its name), thread, begin, end, total, start_ns and stop_ns. The
        clock is that of `time.monotonic_ns`.
        """
        count, self._record.count = self._record.count, 0
        stored = self._records[:count]
        self.dropped += count - len(stored)
        drained = stored.astype([("node", object), *_RECORD_FIELDS[1:]])
        drained["node"] = [self._names[node] for node in drained["node"]]
        return drained
