/* Converts between stored types and compute types: floats of fewer than 32 bits become float32, and
   4-bit integers become 8-bit integers. */
#include <math.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "internal.h"

typedef struct element_type {
  const char *name; /* NumPy's. */
  int bits;
  /* The rest describe a small float; the last four are bit patterns. */
  int mantissa, bias;
  unsigned max_finite, overflow, nan, infinity;
} element_type;

static const element_type element_types[64] = {
    [TYPE(DOUBLE)] = {"float64", .bits = 64},
    [TYPE(INT64)] = {"int64", .bits = 64},
    [TYPE(UINT64)] = {"uint64", .bits = 64},
    [TYPE(FLOAT)] = {"float32", .bits = 32},
    [TYPE(INT32)] = {"int32", .bits = 32},
    [TYPE(UINT32)] = {"uint32", .bits = 32},
    [TYPE(INT16)] = {"int16", .bits = 16},
    [TYPE(UINT16)] = {"uint16", .bits = 16},
    [TYPE(INT8)] = {"int8", .bits = 8},
    [TYPE(UINT8)] = {"uint8", .bits = 8},
    [TYPE(STRING)] = {"object", .bits = 0},
    [TYPE(BOOL)] = {"bool", .bits = 8},
    [TYPE(INT4)] = {"int4", .bits = 4},
    [TYPE(UINT4)] = {"uint4", .bits = 4},
    [TYPE(FLOAT16)] = {"float16", 16, 10, 15, 0x7bff, 0x7c00, 0x7e00, 0x7c00},
    [TYPE(BFLOAT16)] = {"bfloat16", 16, 7, 127, 0x7f7f, 0x7f80, 0x7fc0, 0x7f80},
    [TYPE(FLOAT8E4M3FN)] = {"float8_e4m3fn", 8, 3, 7, 0x7e, 0x7f, 0x7f, 0},
    [TYPE(FLOAT8E4M3FNUZ)] = {"float8_e4m3fnuz", 8, 3, 8, 0x7f, 0x80, 0x80, 0},
    [TYPE(FLOAT8E5M2)] = {"float8_e5m2", 8, 2, 15, 0x7b, 0x7c, 0x7e, 0x7c},
    [TYPE(FLOAT8E5M2FNUZ)] = {"float8_e5m2fnuz", 8, 2, 16, 0x7f, 0x80, 0x80, 0},
    [TYPE(FLOAT4E2M1)] = {"float4_e2m1fn", 4, 1, 1, 0x7, 0x7, 0x8, 0},
};

const char *ortlab_get_type_name(uint64_t type) {
  return type < 64 ? element_types[type].name : NULL;
}

int64_t ortlab_get_compute_type(int64_t type) {
  if (element_types[type].mantissa) return TYPE(FLOAT);
  return type == TYPE(INT4) ? TYPE(INT8) : type == TYPE(UINT4) ? TYPE(UINT8) : type;
}

int64_t ortlab_get_stored_bytes(int64_t type, int64_t count) {
  return (element_types[type].bits * count + 7) >> 3;
}

int64_t ortlab_get_compute_width(int64_t type) {
  return element_types[type].mantissa ? 4 : ortlab_get_stored_bytes(type, 1);
}

static float decode_float(const element_type *type, unsigned code) {
  unsigned sign = 1u << (type->bits - 1), magnitude = code & (sign - 1);
  if (type->bits == 8 && code == type->nan) return NAN;
  int exponent = magnitude >> type->mantissa, one = 1 << type->mantissa;
  float value = ldexpf((magnitude & (one - 1)) | (exponent ? one : 0),
                       MAX(exponent, 1) - type->bias - type->mantissa);
  if (magnitude > type->max_finite) value = magnitude == type->infinity ? INFINITY : NAN;
  return code & sign ? -value : value;
}

static unsigned encode_float(const element_type *type, float value) {
  if (isnan(value)) return type->nan;
  unsigned sign = 1u << (type->bits - 1), code = type->overflow;
  if (isfinite(value)) {
    int exponent = MAX(ilogbf(value), 1 - type->bias);
    code = ((exponent + type->bias - 1) << type->mantissa) +
           lrintf(ldexpf(fabsf(value), type->mantissa - exponent));
    if (code > type->max_finite) code = type->overflow;
  }
  bool has_negative_zero = type->bits != 8 || type->nan != sign;
  return signbit(value) && (code || has_negative_zero) ? code | sign : code;
}

#ifdef __x86_64__
__attribute__((target("f16c"))) static void widen_f16c(float *to, const uint16_t *from,
                                                       int64_t count) {
  for (int64_t i = 0; i + 8 <= count; i += 8)
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(from + i))));
  for (int64_t i = count & ~7; i < count; i++) to[i] = _cvtsh_ss(from[i]);
}

__attribute__((target("f16c"))) static void narrow_f16c(uint16_t *to, const float *from,
                                                        int64_t count) {
  for (int64_t i = 0; i + 8 <= count; i += 8)
    _mm_storeu_si128((__m128i *)(to + i), _mm256_cvtps_ph(_mm256_loadu_ps(from + i), 0));
  for (int64_t i = count & ~7; i < count; i++) to[i] = _cvtss_sh(from[i], 0);
}

/* The loop converts one block of one operand at a time, and the hardware prefetcher stalls between
   blocks. So each conversion prefetches the operand's next block. */
enum { PREFETCH_BYTES = 2048 };

__attribute__((target("avx512f,f16c"))) static void widen_avx512(float *to, const uint16_t *from,
                                                                 int64_t count) {
  int64_t i = 0;
  for (; i + 32 <= count; i += 32) {
    __builtin_prefetch((const char *)(from + i) + PREFETCH_BYTES);
    for (int64_t j = i; j != i + 32; j += 16)
      _mm512_storeu_ps(to + j, _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(from + j))));
  }
  widen_f16c(to + i, from + i, count - i);
}

__attribute__((target("avx512f,f16c"))) static void narrow_avx512(uint16_t *to, const float *from,
                                                                  int64_t count) {
  int64_t i = 0;
  for (; i + 32 <= count; i += 32) {
    __builtin_prefetch((const char *)(to + i) + PREFETCH_BYTES, 1);
    for (int64_t j = i; j != i + 32; j += 16)
      _mm256_storeu_si256((__m256i *)(to + j), _mm512_cvtps_ph(_mm512_loadu_ps(from + j), 0));
  }
  narrow_f16c(to + i, from + i, count - i);
}

#define TRY_F16C(type, name, ...)              \
  (type == TYPE(FLOAT16) && ortlab_cpu.f16c && \
   ((ortlab_cpu.avx512f ? name##_avx512 : name##_f16c)(__VA_ARGS__), true))
#else
#define TRY_F16C(type, name, ...) false
#endif

#define ALWAYS_INLINE static inline __attribute__((always_inline))

typedef uint16_t unaligned_half __attribute__((aligned(1)));

ALWAYS_INLINE void widen_bfloat(uint32_t *to, const unaligned_half *from, int64_t count) {
  for (int64_t i = 0; i < count; i++) to[i] = (uint32_t)from[i] << 16;
}

ALWAYS_INLINE void narrow_bfloat(uint16_t *to, const uint32_t *from, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    uint32_t bits = from[i], nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    to[i] = ((bits & 0x7fffffff) > 0x7f800000 ? bits | 0x400000 : nearest_even) >> 16;
  }
}

#ifdef __x86_64__
#define DEFINE_AVX2_CLONE(name)                                                         \
  __attribute__((target("avx2"))) static void name##_avx2(void *to, const void *from,   \
                                                          int64_t count) {              \
    name(to, from, count);                                                              \
  }
DEFINE_AVX2_CLONE(widen_bfloat)
DEFINE_AVX2_CLONE(narrow_bfloat)
#define CALL_BEST_CLONE(name, ...) (ortlab_cpu.avx2 ? name##_avx2(__VA_ARGS__) : name(__VA_ARGS__))
#else
#define CALL_BEST_CLONE(name, ...) name(__VA_ARGS__)
#endif

void ortlab_widen(int64_t type, void *to, const void *from, int64_t count) {
  const element_type *stored = &element_types[type];
  const uint8_t *bytes = from;
  if (TRY_F16C(type, widen, to, from, count)) return;
  if (type == TYPE(BFLOAT16)) return CALL_BEST_CLONE(widen_bfloat, to, from, count);
  float table[256];
  unsigned table_size = stored->mantissa && stored->bits <= 8 ? 1u << stored->bits : 0;
  for (unsigned code = 0; code < table_size; code++) table[code] = decode_float(stored, code);
  for (int64_t i = 0; i < count; i++) {
    unsigned code = stored->bits == 16  ? ((const unaligned_half *)from)[i]
                    : stored->bits == 8 ? bytes[i]
                                        : bytes[i / 2] >> i % 2 * 4 & 15;
    if (stored->mantissa)
      ((float *)to)[i] = stored->bits == 16 ? decode_float(stored, code) : table[code];
    else
      ((int8_t *)to)[i] = type == TYPE(INT4) ? (code ^ 8) - 8 : code;
  }
}

void ortlab_narrow(int64_t type, void *to, const void *from, int64_t count) {
  const element_type *stored = &element_types[type];
  uint8_t *bytes = to;
  if (TRY_F16C(type, narrow, to, from, count)) return;
  if (type == TYPE(BFLOAT16)) return CALL_BEST_CLONE(narrow_bfloat, to, from, count);
  for (int64_t i = 0; i < count; i++) {
    unsigned code = stored->mantissa ? encode_float(stored, ((const float *)from)[i])
                                     : ((const uint8_t *)from)[i] & 15u;
    if (stored->bits == 16)
      ((uint16_t *)to)[i] = code;
    else if (stored->bits == 8)
      bytes[i] = code;
    else
      bytes[i / 2] = i % 2 ? bytes[i / 2] | code << 4 : code;
  }
}
