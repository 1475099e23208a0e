/* Prepended to the source of every C, C++ and CUDA kernel. */
#include <math.h>
#ifdef __cplusplus
#include <exception>
extern "C" {
#define restrict __restrict
#endif
#include "kernel.h"
#ifdef _WIN32 /* Its C library lacks these, but the runtime defines them. */
void *aligned_alloc(size_t alignment, size_t size);
int posix_memalign(void **data, size_t alignment, size_t size);
#endif
/* glibc has had the first few in vector form since 2.22, and the rest since 2.35. Its own header
   declares them only under -ffast-math, which would give up NaN. */
#if defined __x86_64__ && defined __GLIBC__ && !defined __clang__ && !defined __CUDACC__
#define ORTLAB_SIMD __THROW __attribute__((const, simd("notinbranch")))
#define ORTLAB_VECTOR(name) double name(double) ORTLAB_SIMD; float name##f(float) ORTLAB_SIMD;
ORTLAB_VECTOR(exp) ORTLAB_VECTOR(log) ORTLAB_VECTOR(sin) ORTLAB_VECTOR(cos)
double pow(double, double) ORTLAB_SIMD; float powf(float, float) ORTLAB_SIMD;
#if __GLIBC_PREREQ(2, 35)
ORTLAB_VECTOR(expm1) ORTLAB_VECTOR(log1p) ORTLAB_VECTOR(tanh) ORTLAB_VECTOR(erf)
ORTLAB_VECTOR(exp2) ORTLAB_VECTOR(log2) ORTLAB_VECTOR(tan) ORTLAB_VECTOR(atan) ORTLAB_VECTOR(erfc)
#endif
#endif
#ifdef __cplusplus
ORTLAB_NORETURN void __real___cxa_throw(void *, void *, void (*)(void *));
ORTLAB_NORETURN void __wrap___cxa_throw(void *exception, void *type, void (*destroy)(void *)) {
  ortlab_capture_frames();
  __real___cxa_throw(exception, type, destroy);
}
}
/* No exception may reach the runtime, and no jump may leave a handler. */
template <class Body> static inline void ortlab_catching(const Body &body) {
  char description[256] = "of an unknown type";
  try {
    return body();
  } catch (const std::exception &error) {
    __builtin_snprintf(description, sizeof description, "\"%s\"", error.what());
  } catch (...) {
  }
  ortlab_error("a C++ exception, %s", description);
}
template <class Task>
static void ortlab_run_tasks(ortlab_context *ctx, const Task &task, int64_t total,
                             int64_t num_batch = 0) {
  auto run = [](int64_t i, void *user_data) {
    ortlab_catching([&] { (*(const Task *)user_data)(i); });
  };
  ortlab_parallel_for(ctx, run, total, num_batch, (void *)&task);
}
static inline void ortlab_run_tasks(ortlab_context *ctx, ortlab_task task, int64_t total,
                                    int64_t num_batch, void *user_data) {
  ortlab_run_tasks(ctx, [=](int64_t i) { task(i, user_data); }, total, num_batch);
}
#define ortlab_parallel_for ortlab_run_tasks
#define ORTLAB_ENTRY extern "C" ORTLAB_PUBLIC
#define ORTLAB_RUN(call) ortlab_catching([&] { call; })
#else
#define ORTLAB_ENTRY ORTLAB_PUBLIC
#define ORTLAB_RUN(call) call
#endif
#define ORTLAB_INLINE static inline __attribute__((always_inline))
