/* Replacements for the libc functions that could terminate or deadlock the process. The linker's
   --wrap redirects the calls of C and C++ kernels here. */
#include <errno.h>

#include "internal.h"

ORTLAB_PUBLIC void *__wrap_malloc(size_t size) { return ortlab_allocate(size); }
ORTLAB_PUBLIC void *__wrap_realloc(void *data, size_t size) {
  return ortlab_reallocate(data, size);
}
ORTLAB_PUBLIC void __wrap_free(void *data) { ortlab_release(data); }

ORTLAB_PUBLIC void *__wrap_calloc(size_t count, size_t size) {
  void *data = __builtin_mul_overflow(count, size, &size) ? NULL : ortlab_allocate(size);
  return data ? memset(data, 0, size) : NULL;
}

ORTLAB_PUBLIC void *__wrap_aligned_alloc(size_t alignment, size_t size) {
  if (alignment <= 64) return ortlab_allocate(size);
#ifdef _WIN32 /* There, `free` cannot release memory from `_aligned_malloc`. */
  ortlab_error("on Windows, `alignment` must be at most 64, not %zu", alignment);
#endif
  return aligned_alloc(alignment, size);
}

ORTLAB_PUBLIC int __wrap_posix_memalign(void **data, size_t alignment, size_t size) {
  return (*data = __wrap_aligned_alloc(alignment, size)) ? 0 : ENOMEM;
}

ORTLAB_PUBLIC void __wrap_abort(void) { ortlab_error("abort was called"); }
ORTLAB_PUBLIC void __wrap_exit(int code) { ortlab_error("exit(%d) was called", code); }
ORTLAB_PUBLIC void __wrap__exit(int code) { __wrap_exit(code); }
ORTLAB_PUBLIC void __wrap__Exit(int code) { __wrap_exit(code); }
ORTLAB_PUBLIC void __wrap_quick_exit(int code) { __wrap_exit(code); }

ORTLAB_PUBLIC void __wrap___assert_fail(const char *condition) {
  ortlab_error("assertion failed: %s", condition);
}
