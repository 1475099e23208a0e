"""The instruction-set levels that an exported library has code for."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class CpuLevel:
    """A base level, or an extension of one that adds dot-product instructions."""

    name: str  # For a C compiler's -march. An extension has the name of its base level.
    llvm_cpu: str
    conditions: tuple[str, ...] = ()  # C expressions that are all true on a CPU of this level.
    llvm_features: tuple[str, ...] = ()
    accelerated_type: str = ""  # The element type that an extension adds instructions for.

    @property
    def constructor_section(self) -> str:
        """The section that lists the constructors of this level's objects."""
        return f"ortlab_constructors_{self.name.replace('-', '_')}"

    def extend(self, accelerated_type: str, feature: str, condition: str = "") -> "CpuLevel":
        """Return this level with the LLVM `feature`, which `condition` or x86's CPUID detects."""
        return replace(
            self,
            conditions=(*self.conditions, *([condition] if condition else _require_x86(feature))),
            llvm_features=(*self.llvm_features, f"+{feature}"),
            accelerated_type=accelerated_type,
        )


def _require_x86(features: str) -> tuple[str, ...]:
    return tuple(f"ortlab_cpu.{feature}" for feature in features.split())


_AVX2 = CpuLevel(
    "x86-64-v3", "x86-64-v3", _require_x86("avx2 fma bmi bmi2 f16c popcnt lzcnt movbe")
)
_AVX512 = CpuLevel(
    "x86-64-v4",
    "x86-64-v4",
    _AVX2.conditions + _require_x86("avx512f avx512bw avx512cd avx512dq avx512vl"),
    ("-prefer-256-bit",),  # ONNX Runtime's own kernels also use all 512 bits.
)
_AVX512_VNNI = _AVX512.extend("int8", "avx512vnni")
_ARMV8 = CpuLevel("armv8-a", "generic")

# In ascending order of preference. An extension follows the level that it extends.
CPU_LEVELS = {
    "x86_64": (
        CpuLevel("x86-64", "x86-64"),
        _AVX2,
        _AVX2.extend("int8", "avxvnni"),
        _AVX512,
        _AVX512_VNNI,
        _AVX512_VNNI.extend("bfloat16", "avx512bf16"),
    ),
    "aarch64": (_ARMV8, _ARMV8.extend("int8", "dotprod", "getauxval(AT_HWCAP) & HWCAP_ASIMDDP")),
}
