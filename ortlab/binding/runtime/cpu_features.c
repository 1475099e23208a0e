/* Detects x86's instruction set extensions. With zig, `__builtin_cpu_supports` reports none. */
#include "internal.h"

#ifdef __x86_64__
#include <cpuid.h>

/* The bits of XCR0 that are set if the operating system saves the registers. */
enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 };

typedef struct cpuid_result {
  unsigned eax, ebx, ecx, edx;
} cpuid_result;

ortlab_cpu_features ortlab_cpu;

/* Returns zeros for a leaf that the CPU lacks. */
static cpuid_result read_cpuid(unsigned leaf, unsigned subleaf) {
  cpuid_result result = {0};
  __get_cpuid_count(leaf, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
  return result;
}

__attribute__((constructor)) static void detect_cpu_features(void) {
  cpuid_result leaf1 = read_cpuid(1, 0), leaf7 = read_cpuid(7, 0), leaf7_1 = read_cpuid(7, 1);
  unsigned state = 0;
  if (leaf1.ecx & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(state) : "c"(0) : "edx");
  bool has_ymm = (state & YMM_STATE) == YMM_STATE, has_zmm = (state & ZMM_STATE) == ZMM_STATE;
  ortlab_cpu = (ortlab_cpu_features){
      .popcnt = leaf1.ecx & bit_POPCNT,
      .movbe = leaf1.ecx & bit_MOVBE,
      .lzcnt = read_cpuid(0x80000001, 0).ecx & bit_LZCNT,
      .bmi = leaf7.ebx & bit_BMI,
      .bmi2 = leaf7.ebx & bit_BMI2,
      .fma = has_ymm && leaf1.ecx & bit_FMA,
      .f16c = has_ymm && leaf1.ecx & bit_F16C,
      .avx2 = has_ymm && leaf7.ebx & bit_AVX2,
      .avx512f = has_zmm && leaf7.ebx & bit_AVX512F,
      .avx512bw = has_zmm && leaf7.ebx & bit_AVX512BW,
      .avx512cd = has_zmm && leaf7.ebx & bit_AVX512CD,
      .avx512dq = has_zmm && leaf7.ebx & bit_AVX512DQ,
      .avx512vl = has_zmm && leaf7.ebx & bit_AVX512VL,
      /* Older compilers have no names for these bits. */
      .avx512vnni = has_zmm && leaf7.ecx >> 11 & 1,
      .avxvnni = has_ymm && leaf7_1.eax >> 4 & 1,
      .avx512bf16 = has_zmm && leaf7_1.eax >> 5 & 1,
  };
}
#endif
