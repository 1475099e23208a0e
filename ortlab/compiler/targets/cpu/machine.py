"""LLVM's description of a CPU."""

import functools
import re
from dataclasses import dataclass

import llvmlite.binding as llvm

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

_FMA_PROBE = """define double @f(double %x) {
  %y = call double @llvm.fma(double %x, double %x, double %x)
  ret double %y
}"""
_BYTE_VECTOR_PROBE = """define <64 x i8> @f(<64 x i8> %x) {
  %y = add <64 x i8> %x, %x
  ret <64 x i8> %y
}"""
_VNNI_PROBE = """define i32 @f(<16 x i8> %x, <16 x i8> %y) {
  %unsigned = zext <16 x i8> %x to <16 x i32>
  %signed = sext <16 x i8> %y to <16 x i32>
  %products = mul <16 x i32> %unsigned, %signed
  %sum = call i32 @llvm.vector.reduce.add(<16 x i32> %products)
  ret i32 %sum
}"""


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str

    def create_target_machine(self) -> llvm.TargetMachine:
        """Create a code generator whose output suits both the JIT linker and a shared library."""
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.features, opt=2, reloc="pic", codemodel="small"
        )

    def emit_assembly(self, ir: str) -> str:
        with llvm.create_context() as context, llvm.parse_assembly(ir, context) as module:
            return self.create_target_machine().emit_assembly(module)

    @functools.cached_property
    def has_fma(self) -> bool:
        """Whether `llvm.fma` is an instruction. `cpu` can imply a feature that `features` omits."""
        return not re.search(r"\bfma\b", self.emit_assembly(_FMA_PROBE))

    @functools.cached_property
    def integer_vector_bits(self) -> int:
        """The width of the vectors of bytes: 512 with AVX-512 BW, 256 with AVX2, and else 128."""
        registers = re.findall(r"vpaddb\s+%(.)mm", self.emit_assembly(_BYTE_VECTOR_PROBE))
        return 512 if "z" in registers else 256 if "y" in registers else 128

    @property
    def has_bfloat16_dot(self) -> bool:
        return self.has_avx512 and "+avx512bf16" in self.features.split(",")

    @property
    def has_avx512(self) -> bool:
        """Whether the CPU has AVX-512 BW, and so also the DQ and VL extensions."""
        return self.integer_vector_bits == 512

    @functools.cached_property
    def has_vnni(self) -> bool:
        """Whether the CPU has `vpdpbusd`, from AVX-512 VNNI or AVX-VNNI."""
        return "vpdpbusd" in self.emit_assembly(_VNNI_PROBE)


@functools.cache
def get_machine(cpu: str = "native", features: str = "", triple: str = "") -> Machine:
    """By default, `triple` is that of this process."""
    if triple:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    if cpu == "native":
        cpu = llvm.get_host_cpu_name()
        features = ",".join(filter(None, [llvm.get_host_cpu_features().flatten(), features]))
    return Machine(triple or llvm.get_process_triple(), cpu, features)
