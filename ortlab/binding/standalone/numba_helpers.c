/* Functions that numba's generated code otherwise imports from numba's extension module. */
#include <math.h>
#include <stdbool.h>
#include <stdint.h>

double numba_gamma(double x) { return tgamma(x); }
float numba_gammaf(float x) { return tgamma(x); }
double numba_frexp(double x, int *exponent) { return frexp(x, exponent); }
float numba_frexpf(float x, int *exponent) { return frexpf(x, exponent); }
double numba_ldexp(double x, int exponent) { return ldexp(x, exponent); }
float numba_ldexpf(float x, int exponent) { return ldexpf(x, exponent); }
double numba_nextafter(double x, double toward) { return nextafter(x, toward); }
float numba_nextafterf(float x, float toward) { return nextafterf(x, toward); }

/* Computes the strides of a reshaped view, if one exists. From the last axis on, each new axis is
   split from a contiguous group of old axes. */
int numba_attempt_nocopy_reshape(int64_t rank, const int64_t *shape, const int64_t *strides,
                                 int64_t new_rank, const int64_t *new_shape, int64_t *new_strides,
                                 int64_t width) {
  int64_t stride = width, remaining = 1;
  bool is_empty = false;
  for (int64_t axis = 0; axis < rank; axis++) is_empty |= !shape[axis];
  for (int64_t axis = new_rank - 1; axis >= 0; axis--) {
    while (!is_empty && remaining % new_shape[axis]) {
      if (--rank < 0) return false;
      if (remaining == 1) stride = strides[rank];
      if (shape[rank] != 1 && strides[rank] != stride * remaining) return false;
      remaining *= shape[rank];
    }
    new_strides[axis] = stride;
    stride *= new_shape[axis];
    if (!is_empty) remaining /= new_shape[axis];
  }
  return true;
}
