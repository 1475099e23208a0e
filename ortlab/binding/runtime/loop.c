/* The loop over slices. A kernel is compiled for contiguous data in its compute type; an operand
   that is broadcast, strided or 16-bit is copied through a cache-sized buffer. */
#include "internal.h"

enum { BLOCK_ELEMENTS = 1024, SHORT_ROW = 48 };

static int64_t find_over_axis(const ortlab_plan *plan, int64_t symbol) {
  for (int64_t index = 0; index < plan->over_count; index++)
    if (plan->over[index] == symbol) return index;
  return -1;
}

int64_t ortlab_get_tile_size(const ortlab_plan *plan, const ortlab_dim *dim) {
  int64_t axis = find_over_axis(plan, dim->symbol);
  return axis < 0 ? 0 : plan->tile_sizes[axis];
}

/* In postfix order, a product of names and ints is `a b * c * ...`. Returns 0 for another form. */
static int64_t count_factors(const ortlab_dim *dim) {
  for (int64_t index = 1; index < dim->step_count; index++) {
    int64_t opcode = dim->steps[index].opcode;
    if (index % 2 ? opcode > ORTLAB_SYMBOL : opcode != ORTLAB_MULTIPLY) return 0;
  }
  return (dim->step_count + 1) / 2;
}

/* Makes a loop axis of each leading factor of the product `dim` that is in `over=`, and divides
   `extent` by it. Returns whether any factor remains in the slice. */
static bool split_factors(const ortlab_call *call, const ortlab_dim *dim, int64_t stride,
                          int64_t *extent, ortlab_operand *operand) {
  int64_t count = count_factors(dim), index = 0;
  for (; index < count; index++) {
    const ortlab_step *factor = &dim->steps[MAX(2 * index - 1, 0)];
    int64_t over = find_over_axis(call->plan, factor->argument);
    if (factor->opcode != ORTLAB_SYMBOL || over < 0) break;
    *extent /= MAX(call->sizes.symbols[factor->argument], 1);
    operand->strides[call->sizes.loop_rank + over] += stride * *extent;
  }
  return !count || index < count;
}

static void set_split_extent(const ortlab_loop *loop, ortlab_operand *operand, int64_t axis,
                             int64_t extent) {
  if (!loop->split_shapes) return;
  int64_t *shape = loop->split_shapes + (operand - loop->operands) * ORTLAB_MAX_RANK;
  operand->shape = memmove(shape, operand->shape, operand->tensor->rank * sizeof *shape);
  shape[axis] = extent;
}

static void compute_strides(const ortlab_loop *loop, const ortlab_port *port,
                            ortlab_operand *operand) {
  const ortlab_call *call = loop->call;
  const ortlab_tensor *tensor = operand->tensor;
  int64_t leading_rank = tensor->rank - port->rank, broadcast_rank = call->sizes.loop_rank;
  for (int64_t axis = tensor->rank - 1, stride = 1; axis >= 0; stride *= tensor->shape[axis--]) {
    int64_t extent = tensor->shape[axis];
    const ortlab_dim *dim = axis >= leading_rank ? &port->dims[axis - leading_rank] : NULL;
    int64_t over = dim ? find_over_axis(call->plan, dim->symbol) : -1;
    if (over >= 0 && call->plan->tile_sizes[over]) {
      extent = MIN(extent, call->plan->tile_sizes[over]);
      operand->strides[broadcast_rank + over] = stride * extent;
      operand->slice *= extent;
      operand->core_axes |= 1ull << axis;
    } else if (over >= 0) {
      operand->strides[broadcast_rank + over] += stride;
    } else if (axis < leading_rank && port->loops) {
      operand->strides[broadcast_rank - leading_rank + axis] = extent == 1 ? 0 : stride;
    } else if (!dim || !call->plan->over_count ||
               split_factors(call, dim, stride, &extent, operand)) {
      operand->packed &= extent == 1 || stride == operand->slice;
      operand->slice *= extent;
      operand->core_axes |= 1ull << axis;
      if (extent != tensor->shape[axis]) set_split_extent(loop, operand, axis, extent);
    }
  }
}

/* Removes axes of extent 1, and merges adjacent axes that are contiguous in every operand. */
static void merge_axes(ortlab_loop *loop) {
  int64_t merged_rank = 0;
  ortlab_operand *first = loop->operands, *last = first + loop->operand_count;
  for (int64_t axis = 0; axis < loop->rank; axis++) {
    int64_t extent = loop->extents[axis];
    if (extent == 1) continue;
    bool can_merge = merged_rank > 0;
    for (ortlab_operand *operand = first; can_merge && operand < last; operand++)
      can_merge = operand->strides[merged_rank - 1] == operand->strides[axis] * extent;
    if (can_merge)
      loop->extents[merged_rank - 1] *= extent;
    else
      loop->extents[merged_rank++] = extent;
    for (ortlab_operand *operand = first; operand < last; operand++)
      operand->strides[merged_rank - 1] = operand->strides[axis];
  }
  if (!merged_rank) loop->extents[merged_rank++] = 1;
  loop->rank = merged_rank;
}

static bool is_linear(const ortlab_loop *loop, const ortlab_operand *operand) {
  int64_t expected = operand->slice;
  for (int64_t axis = loop->rank - 1; axis >= 0; expected *= loop->extents[axis--])
    if (operand->strides[axis] != expected && loop->extents[axis] != 1) return false;
  return operand->packed;
}

typedef enum { DISJOINT, SAME_SLICES, OTHER_OVERLAP } overlap_kind;

/* How the outputs overlap the memory of an input that is linear. */
static overlap_kind classify_overlap(const ortlab_loop *loop, const ortlab_tensor *input) {
  overlap_kind overlap = DISJOINT;
  for (int64_t index = loop->call->node->input_count; index < loop->operand_count; index++) {
    const ortlab_tensor *output = loop->operands[index].tensor;
    if (loop->call->node->ports[index]->alias >= 0 || !ortlab_buffers_overlap(input, output))
      continue;
    if (!loop->operands[index].linear || output->origin != input->origin ||
        output->size != input->size || output->type != input->type)
      return OTHER_OVERLAP;
    overlap = SAME_SLICES;
  }
  return overlap;
}

static bool select_access(ortlab_loop *loop, int64_t index) {
  ortlab_call *call = loop->call;
  const ortlab_plan *plan = call->plan;
  const ortlab_port *port = call->node->ports[index];
  ortlab_operand *operand = &loop->operands[index];
  const ortlab_tensor *tensor = operand->tensor;
  bool widened = ortlab_is_widened(call, tensor);
  operand->width = ortlab_get_compute_width(tensor->type);
  if (operand->linear && tensor->size && plan->loops && !plan->accesses_full_tensors &&
      !call->guard_side && tensor->data == tensor->origin && loop->total > 1) {
    overlap_kind overlap =
        index < call->node->input_count ? classify_overlap(loop, tensor) : DISJOINT;
    if (widened && ortlab_get_stored_bytes(tensor->type, 1) == 2 && overlap != OTHER_OVERLAP) {
      operand->width = 2;
      return operand->access = ORTLAB_CONVERTED, true;
    }
    if (!widened && overlap == SAME_SLICES) return operand->access = ORTLAB_GATHERED, true;
  }
  if (!ortlab_stage_operand(call, index)) return false;
  int64_t inner = loop->rank - 1;
  bool sliced = port->loops || operand->core_axes != (1ull << tensor->rank) - 1 ||
                operand->shape != tensor->shape;
  bool whole_rows = operand->strides[inner] == 1 && loop->extents[inner] >= SHORT_ROW;
  if (!operand->packed || (plan->elementwise && sliced && !operand->linear && !whole_rows))
    operand->access = ORTLAB_GATHERED;
  /* Buffers let a block span many short rows; on long ones they would only be refilled. */
  if (sliced && !operand->linear && (!plan->elementwise || loop->extents[inner] >= SHORT_ROW))
    loop->crosses_rows = false;
  return true;
}

/* Fast path for an elementwise op with no broadcasting or staging. */
static bool plan_flat_loop(ortlab_loop *loop) {
  static int64_t strides[] = {0, 1};
  const ortlab_call *call = loop->call;
  const ortlab_tensor *last = &call->tensors[loop->operand_count - 1];
  if (!call->plan->elementwise || call->plan->over_count || call->guard_side ||
      call->node->output_count > 1)
    return false;
  for (int64_t index = 0; index < loop->operand_count; index++) {
    const ortlab_tensor *tensor = &call->tensors[index];
    bool loops = call->node->ports[index]->loops;
    int64_t width = ortlab_get_compute_width(tensor->type);
    if (!tensor->value || (loops && tensor->size != last->size) ||
        ortlab_is_widened(call, tensor) || (uintptr_t)tensor->data & (width - 1) ||
        (tensor != last && ortlab_buffers_overlap(tensor, last)))
      return false;
    loop->operands[index] = (ortlab_operand){
        ORTLAB_DIRECT, tensor, &strides[loops], loops ? 1 : tensor->size, width, 0, true, true,
        tensor->shape};
  }
  loop->rank = loop->crosses_rows = 1;
  loop->total = loop->block = loop->extents[0] = last->size;
  return call->node->ports[loop->operand_count - 1]->alias < 0;
}

void ortlab_measure_loop(ortlab_loop *loop, int64_t *strides) {
  const ortlab_call *call = loop->call;
  const ortlab_plan *plan = call->plan;
  loop->rank = loop->tiled_axis_count = 0;
  loop->total = loop->reduced_total = 1;
  if (plan->loops) {
    for (int64_t axis = 0; axis < call->sizes.loop_rank; axis++)
      loop->total *= loop->extents[loop->rank++] = call->sizes.loop_shape[axis];
    for (int64_t axis = 0; axis < plan->over_count; axis++) {
      int64_t extent = call->sizes.symbols[plan->over[axis]], tile_size = plan->tile_sizes[axis];
      if (extent < 0) extent = REJECT(&loop->call->fault, "an `over=` dimension is negative");
      if (tile_size) extent = (extent + tile_size - 1) / tile_size, loop->tiled_axis_count++;
      if (axis >= plan->over_count - plan->reduced_axis_count) loop->reduced_total *= extent;
      loop->total *= loop->extents[loop->rank++] = extent;
    }
  }
  for (int64_t index = 0; index < loop->operand_count; index++) {
    const ortlab_port *port = call->node->ports[index];
    ortlab_operand *operand = &loop->operands[index];
    *operand = (ortlab_operand){
        .tensor = &call->tensors[index], .strides = strides, .slice = 1, .packed = true};
    operand->shape = operand->tensor->shape;
    for (int64_t axis = 0; axis <= loop->rank; axis++) *(volatile int64_t *)strides++ = 0;
    if (plan->loops && operand->tensor->value && port->alias < 0)
      compute_strides(loop, port, operand);
  }
  if (!loop->tiled_axis_count) merge_axes(loop); /* A tile's offset comes from its own axis. */
  for (int64_t index = 0; index < loop->operand_count; index++)
    loop->operands[index].linear = is_linear(loop, &loop->operands[index]);
}

bool ortlab_plan_loop(ortlab_loop *loop, int64_t *strides) {
  const ortlab_call *call = loop->call;
  if ((loop->is_flat = plan_flat_loop(loop))) return true;
  ortlab_measure_loop(loop, strides);
  loop->block = loop->total;
  loop->crosses_rows = true;
  for (int64_t index = 0; index < loop->operand_count; index++) {
    const ortlab_operand *operand = &loop->operands[index];
    if (!operand->tensor->value || call->node->ports[index]->alias >= 0) continue;
    if (!select_access(loop, index)) return false;
    if (operand->access != ORTLAB_DIRECT)
      loop->block = MIN(loop->block, MAX(1, BLOCK_ELEMENTS / MAX(operand->slice, 1)));
  }
  return true;
}

#define COPY_AS(type)                                                          \
  if (from_step == 0 && to_step == 1)                                          \
    for (int64_t i = 0; i < count; i++) ((type *)to)[i] = *(const type *)from; \
  else                                                                         \
    for (int64_t i = 0; i < count; i++)                                        \
      ((type *)to)[i * to_step] = ((const type *)from)[i * from_step];         \
  break

static void copy_strided(char *restrict to, int64_t to_step, const char *restrict from,
                         int64_t from_step, int64_t count, int64_t width) {
  if (to_step == 1 && from_step == 1 && count > 8) return (void)memcpy(to, from, count * width);
  switch (width) {
    case 1: COPY_AS(uint8_t);
    case 2: COPY_AS(uint16_t);
    case 4: COPY_AS(uint32_t);
    default: COPY_AS(uint64_t);
  }
}

void ortlab_transfer_elements(const ortlab_operand *operand, bool is_input, char **buffer,
                              char *address, int64_t step, int64_t count) {
  if (is_input)
    copy_strided(*buffer, 1, address, step, count, operand->width);
  else
    copy_strided(address, step, *buffer, 1, count, operand->width);
  *buffer += count * operand->width;
}

static void transfer_strided_slice(const ortlab_operand *operand, bool is_input, char **buffer,
                                   char *address, int64_t axis, int64_t span) {
  const int64_t *shape = operand->tensor->shape;
  for (; !(operand->core_axes >> axis & 1); axis++) span /= shape[axis];
  span /= shape[axis];
  int64_t extent = operand->shape[axis];
  if (operand->core_axes >> axis == 1)
    return ortlab_transfer_elements(operand, is_input, buffer, address, span, extent);
  for (int64_t i = 0; i < extent; i++)
    transfer_strided_slice(operand, is_input, buffer, address + i * span * operand->width, axis + 1,
                           span);
}

static void transfer_row(const ortlab_operand *operand, bool is_input, char **buffer, char *address,
                         int64_t step, int64_t count) {
  if (operand->slice == 1)
    return ortlab_transfer_elements(operand, is_input, buffer, address, step, count);
  for (int64_t i = 0; operand->slice && i < count; i++, address += step * operand->width)
    if (operand->packed)
      ortlab_transfer_elements(operand, is_input, buffer, address, 1, operand->slice);
    else
      transfer_strided_slice(operand, is_input, buffer, address, 0, operand->tensor->size);
}

char *ortlab_get_address(const ortlab_loop *loop, const ortlab_operand *operand,
                         const int64_t *position) {
  int64_t offset = 0;
  for (int64_t axis = 0; axis < loop->rank; axis++)
    offset += position[axis] * operand->strides[axis];
  return (char *)operand->tensor->data + offset * operand->width;
}

void ortlab_advance_position(const ortlab_loop *loop, int64_t *position, int64_t count) {
  int64_t axis = loop->rank - 1;
  for (position[axis] += count; axis && position[axis] >= loop->extents[axis]; axis--) {
    int64_t carry =
        position[axis] == loop->extents[axis] ? 1 : position[axis] / loop->extents[axis];
    position[axis] -= carry * loop->extents[axis];
    position[axis - 1] += carry;
  }
}

static void transfer_block(const ortlab_loop *loop, const ortlab_operand *operand, bool is_input,
                           char *buffer, const int64_t *start, int64_t count) {
  int64_t inner = loop->rank - 1, position[loop->rank];
  if (operand->access == ORTLAB_CONVERTED) {
    char *address = ortlab_get_address(loop, operand, start);
    if (is_input)
      return ortlab_widen(operand->tensor->type, buffer, address, count * operand->slice);
    return ortlab_narrow(operand->tensor->type, address, buffer, count * operand->slice);
  }
  for (int64_t axis = 0; axis <= inner; axis++) position[axis] = start[axis];
  for (int64_t run; count; count -= run, ortlab_advance_position(loop, position, run)) {
    run = MIN(count, loop->extents[inner] - position[inner]);
    transfer_row(operand, is_input, &buffer, ortlab_get_address(loop, operand, position),
                 operand->strides[inner], run);
  }
}

__attribute__((noinline)) static void run_buffered_slices(const ortlab_loop *loop,
                                                          ortlab_context *context, int64_t begin,
                                                          int64_t end) {
  int64_t operands = loop->operand_count, inputs = loop->call->node->input_count,
          inner = loop->rank - 1;
  int64_t position[loop->rank], steps[operands], cached_count[operands];
  char *data[operands], *cached_source[operands]; /* The source address of each buffer's content. */
  context->data = data;
  context->steps = steps;
  for (int64_t axis = 0; axis <= inner; axis++) *(volatile int64_t *)&position[axis] = 0;
  ortlab_advance_position(loop, position, begin);
  for (int64_t index = 0; index < operands; index++) {
    const ortlab_operand *operand = &loop->operands[index];
    steps[index] = operand->strides[inner] * operand->width;
    if (operand->access == ORTLAB_DIRECT) continue;
    steps[index] = operand->slice * ortlab_get_compute_width(operand->tensor->type);
    data[index] = ortlab_allocate(steps[index] * loop->block);
    if (!data[index]) ortlab_error("out of memory");
    cached_count[index] = 0;
  }
  for (int64_t count; begin < end; begin += count, ortlab_advance_position(loop, position, count)) {
    int64_t row = loop->extents[inner] - position[inner];
    count = context->count = MIN(MIN(end - begin, loop->block), loop->crosses_rows ? end : row);
    for (int64_t index = 0; index < operands; index++) {
      const ortlab_operand *operand = &loop->operands[index];
      char *address = ortlab_get_address(loop, operand, position);
      if (operand->access == ORTLAB_DIRECT) {
        data[index] = address;
      } else if (index < inputs &&
                 !(count <= MIN(row, cached_count[index]) && cached_source[index] == address)) {
        transfer_block(loop, operand, true, data[index], position, count);
        cached_source[index] = address, cached_count[index] = MIN(count, row);
      }
    }
    loop->call->plan->kernel(context);
    for (int64_t index = inputs; index < operands; index++)
      if (loop->operands[index].access != ORTLAB_DIRECT)
        transfer_block(loop, &loop->operands[index], false, data[index], position, count);
  }
  for (int64_t index = 0; index < operands; index++)
    if (loop->operands[index].access != ORTLAB_DIRECT) ortlab_release(data[index]);
}

void ortlab_run_slices(const ortlab_loop *loop, ortlab_context *context, int64_t begin,
                       int64_t end) {
  if (!loop->is_flat || begin == end) return run_buffered_slices(loop, context, begin, end);
  int64_t steps[loop->operand_count];
  char *data[loop->operand_count];
  for (int64_t index = 0; index < loop->operand_count; index++) {
    const ortlab_operand *operand = &loop->operands[index];
    steps[index] = operand->strides[0] * operand->width;
    data[index] = (char *)operand->tensor->data + begin * steps[index];
  }
  context->data = data, context->steps = steps, context->count = end - begin;
  loop->call->plan->kernel(context);
}
