"""The latest compile errors, check results and timings of an op's kernels."""

from dataclasses import dataclass, field

from ortlab.kernels.base import Kernel

KernelVersions = tuple[tuple[Kernel, int], ...]


@dataclass(frozen=True)
class CheckRecord:
    fault: str | None
    kernel_versions: KernelVersions  # Of the kernel, and then of the reference.

    def applies_to(self, kernel: Kernel) -> bool:
        """Whether `kernel` is unchanged since the check. The reference may have changed."""
        return self.kernel_versions[:1] == get_kernel_versions(kernel)


@dataclass(frozen=True)
class TimingRecord:
    seconds: float
    shape: tuple[int, ...]  # Of the largest input.
    threads: int
    kernel_versions: KernelVersions


def get_kernel_versions(*kernels: Kernel | None) -> KernelVersions:
    """Return a key that changes when one of `kernels` is redefined or rebuilt."""
    return tuple((kernel, kernel.generation) for kernel in kernels if kernel)


@dataclass
class KernelStatus:
    """Each mapping is keyed by kernel name."""

    compile_errors: dict[str, str] = field(default_factory=dict)
    checks: dict[str, CheckRecord] = field(default_factory=dict)
    timings: dict[str, TimingRecord] = field(default_factory=dict)

    def discard_results(self, name: str) -> None:
        self.compile_errors.pop(name, None)
        self.checks.pop(name, None)
        self.timings.pop(name, None)
