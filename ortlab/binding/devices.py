"""The back ends that kernels run on."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ortlab.binding import cuda


@dataclass(frozen=True, eq=False)
class Device:
    """A back end. Instances are singletons, compared by identity."""

    name: str
    execution_provider: str
    display_name: str = field(repr=False)
    # Returns why kernels cannot run on this device in this process, or None if they can.
    get_unavailable_reason: Callable[[], str | None] = field(default=lambda: None, repr=False)

    @property
    def providers(self) -> tuple[str, ...]:
        """The `providers` argument of a session on this device, with the CPU as the fallback."""
        return tuple(dict.fromkeys([self.execution_provider, CPU.execution_provider]))


CPU = Device("cpu", "CPUExecutionProvider", "CPU")
CUDA = Device("cuda", cuda.PROVIDER, "GPU", cuda.get_unavailable_reason)

DEVICES = (CPU, CUDA)  # The registered devices.


def get_device(execution_provider: str) -> Device:
    """Under a provider that has no registered device, custom ops run on the CPU."""
    return next((d for d in DEVICES if d.execution_provider == execution_provider), CPU)
