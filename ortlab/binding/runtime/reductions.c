/* `reduce=`. The reduced axes are the innermost of the loop, and are split into ranges that each
   accumulate into one copy of the outputs. The first copy is the output itself. The ranges and the
   order of combination depend only on shapes, so the result is the same at any thread count. */
#include <math.h>

#include "internal.h"

enum {
  MAX_COPIES = 32,
  CHUNK_ELEMENTS = 1 << 14, /* Of an output, in one task that fills or combines the copies. */
  MIN_COPY_WORK = 512,      /* The elements that the kernel must receive for each copy. */
  MIN_SIZE_RATIO = 16,      /* Of the other operands to all the copies, beyond two copies. */
};

/* Each case has `T`, and the identities of max and min. Floats propagate NaN, as in NumPy. */
#define FOR_COMPUTE_TYPE(type, CASE)                                 \
  switch (ortlab_get_compute_type(type)) {                           \
    case TYPE(FLOAT): CASE(float, float, -INFINITY, INFINITY);       \
    case TYPE(DOUBLE): CASE(double, double, -INFINITY, INFINITY);    \
    case TYPE(INT8): CASE(int8_t, uint32_t, INT8_MIN, INT8_MAX);     \
    case TYPE(INT16): CASE(int16_t, uint32_t, INT16_MIN, INT16_MAX); \
    case TYPE(INT32): CASE(int32_t, uint32_t, INT32_MIN, INT32_MAX); \
    case TYPE(INT64): CASE(int64_t, uint64_t, INT64_MIN, INT64_MAX); \
    case TYPE(UINT8): CASE(uint8_t, uint32_t, 0, UINT8_MAX);         \
    case TYPE(UINT16): CASE(uint16_t, uint32_t, 0, UINT16_MAX);      \
    case TYPE(UINT32): CASE(uint32_t, uint32_t, 0, UINT32_MAX);      \
    case TYPE(UINT64): CASE(uint64_t, uint64_t, 0, UINT64_MAX);      \
    case TYPE(BOOL): CASE(bool, uint32_t, 0, 1);                     \
  }

#define FILL(T, Wrapping, lowest, highest)                                                \
  {                                                                                       \
    T identity = reduction == ORTLAB_REDUCE_MIN   ? (T)highest                            \
                 : reduction == ORTLAB_REDUCE_MAX ? (T)lowest                             \
                                                  : (T)(reduction == ORTLAB_REDUCE_PROD); \
    for (int64_t i = begin; i < end; i++) ((T *)data)[i] = identity;                      \
    break;                                                                                \
  }

static void fill_identity(int64_t type, int64_t reduction, void *data, int64_t begin,
                          int64_t end){FOR_COMPUTE_TYPE(type, FILL)}
#define COMBINE_AS(T, expression)                 \
  for (int64_t i = begin; i < end; i++) {         \
    T a = ((T *)to)[i], b = ((const T *)from)[i]; \
    ((T *)to)[i] = expression;                    \
  }

#define COMBINE(T, Wrapping, lowest, highest)                                               \
  if (reduction == ORTLAB_REDUCE_SUM) COMBINE_AS(T, (Wrapping)a + (Wrapping)b)              \
  if (reduction == ORTLAB_REDUCE_PROD) COMBINE_AS(T, (Wrapping){(Wrapping)a * (Wrapping)b}) \
  if (reduction == ORTLAB_REDUCE_MIN) COMBINE_AS(T, b < a || b != b ? b : a)                \
  if (reduction == ORTLAB_REDUCE_MAX) COMBINE_AS(T, b > a || b != b ? b : a)                \
  break

static void combine_elements(int64_t type, int64_t reduction, void *restrict to,
                             const void *restrict from, int64_t begin, int64_t end) {
  FOR_COMPUTE_TYPE(type, COMBINE)
}

static bool is_reduced(const ortlab_call *call, int64_t operand) {
  return ortlab_get_output_mode(call, operand)->reduction && call->tensors[operand].size;
}

static int64_t select_copy_count(const ortlab_loop *loop) {
  const ortlab_call *call = loop->call;
  double work = 0, copy_size = 0, other_size = 0;
  for (int64_t index = 0; index < loop->operand_count; index++) {
    if (index >= call->node->input_count && is_reduced(call, index)) {
      copy_size += call->tensors[index].size;
    } else if (!ortlab_is_mutated_input(call, index)) {
      other_size += call->tensors[index].size;
      work += (double)loop->operands[index].slice * loop->total;
    }
  }
  int64_t limit = MIN(loop->reduced_total, MAX_COPIES / (loop->total / loop->reduced_total));
  limit = MIN(limit, work / MIN_COPY_WORK);
  /* A second thread gains the most, so its copy may be larger. */
  int64_t count = limit >= 2 && other_size >= 2 * copy_size ? 2 : 1;
  while (2 * count <= limit && 2 * count * copy_size * MIN_SIZE_RATIO <= other_size) count *= 2;
  return count;
}

typedef struct copy_pass {
  const ortlab_loop *loop;
  int64_t operand;
  bool combines; /* Else it fills. */
} copy_pass;

static void process_chunk(int64_t chunk, void *argument) {
  const copy_pass *pass = argument;
  const ortlab_loop *loop = pass->loop;
  const ortlab_tensor *output = &loop->call->tensors[pass->operand];
  const ortlab_output_mode *mode = ortlab_get_output_mode(loop->call, pass->operand);
  int64_t begin = chunk * CHUNK_ELEMENTS, end = MIN(begin + CHUNK_ELEMENTS, output->size);
  if (!pass->combines && mode->source < 0)
    fill_identity(output->type, mode->reduction, output->data, begin, end);
  for (int64_t copy = 1; copy < loop->copy_count; copy++) {
    void *data = loop->copies[copy * loop->operand_count + pass->operand];
    if (pass->combines)
      combine_elements(output->type, mode->reduction, output->data, data, begin, end);
    else
      fill_identity(output->type, mode->reduction, data, begin, end);
  }
}

static void process_copies(const ortlab_loop *loop, bool combines) {
  ortlab_call *call = loop->call;
  for (int64_t index = call->node->input_count; index < loop->operand_count; index++) {
    if (!is_reduced(call, index)) continue;
    copy_pass pass = {loop, index, combines};
    int64_t chunk_count = (call->tensors[index].size - 1) / CHUNK_ELEMENTS + 1;
    ortlab_context context = ortlab_create_context(call);
    ortlab_run_tasks(&context, process_chunk, chunk_count, MIN(chunk_count, MAX_COPIES), &pass);
  }
}

bool ortlab_begin_reduction(ortlab_loop *loop) {
  ortlab_call *call = loop->call;
  loop->copy_count = loop->total ? select_copy_count(loop) : 1;
  loop->copies = calloc(loop->copy_count * loop->operand_count, sizeof *loop->copies);
  if (!loop->copies) return REJECT(&call->fault, "out of memory");
  for (int64_t copy = 1; copy < loop->copy_count; copy++)
    for (int64_t index = call->node->input_count; index < loop->operand_count; index++)
      if (is_reduced(call, index) && !(loop->copies[copy * loop->operand_count + index] =
                                           ortlab_allocate_copy(call, &call->tensors[index])))
        return REJECT(&call->fault, "out of memory");
  process_copies(loop, false);
  return !FAILED(call);
}

void ortlab_run_partial_reductions(const ortlab_loop *loop, ortlab_context *context, int64_t begin,
                                   int64_t end) {
  int64_t length = loop->reduced_total, copy_count = loop->copy_count;
  if (copy_count == 1) return ortlab_run_blocks(loop, context, NULL, begin * length, end * length);
  for (int64_t item = begin; item < end; item++) {
    int64_t first = item / copy_count * length, copy = item % copy_count;
    ortlab_run_blocks(loop, context, loop->copies + copy * loop->operand_count,
                      first + length * copy / copy_count, first + length * (copy + 1) / copy_count);
  }
}

void ortlab_end_reduction(ortlab_loop *loop) {
  ortlab_call *call = loop->call;
  if (!loop->copies) return;
  if (loop->copy_count > 1 && !FAILED(call)) process_copies(loop, true);
  for (int64_t slot = 0; slot < loop->copy_count * loop->operand_count; slot++)
    if (loop->copies[slot])
      ortlab_free_copy(call, &call->tensors[slot % loop->operand_count], loop->copies[slot]);
  free(loop->copies);
}
