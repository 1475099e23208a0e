/* The loop of a kernel with `tile=`, `reduce=` or `mutates=`. A block is a view of its tensor,
   unless it is 16-bit or lacks the layout that the kernel is compiled for. */
#include "internal.h"

/* The axes of an operand's block. Strides are in elements. */
typedef struct block_layout {
  int64_t rank;
  int64_t shape[ORTLAB_MAX_RANK], symbols[ORTLAB_MAX_RANK]; /* A symbol is -1 unless tiled. */
  int64_t tensor_strides[ORTLAB_MAX_RANK], buffer_strides[ORTLAB_MAX_RANK];
  const char *buffered_address; /* The source of the buffer's content. */
} block_layout;

bool ortlab_is_mutated_input(const ortlab_call *call, int64_t input) {
  for (int64_t output = 0; output < call->plan->output_mode_count; output++)
    if (call->plan->output_modes[output].source == input) return true;
  return false;
}

/* Whether `operand` overlaps another, from `first` on, other than `excluded`. */
static bool overlaps_other_operand(const ortlab_call *call, int64_t operand, int64_t first,
                                   int64_t excluded) {
  for (int64_t other = first; other < call->node->operand_count; other++)
    if (other != operand && other != excluded &&
        ortlab_buffers_overlap(&call->tensors[operand], &call->tensors[other]))
      return true;
  return false;
}

/* Returns the number of tiled axes. */
static int64_t measure_block(const ortlab_loop *loop, int64_t index, block_layout *layout) {
  const ortlab_plan *plan = loop->call->plan;
  const ortlab_port *port = loop->call->node->ports[index];
  const ortlab_operand *operand = &loop->operands[index];
  const ortlab_tensor *tensor = operand->tensor;
  int64_t tiled_count = 0, stride = 1;
  int64_t slot = layout->rank = __builtin_popcountll(operand->core_axes);
  layout->buffered_address = NULL;
  for (int64_t axis = tensor->rank - 1; slot; stride *= tensor->shape[axis--]) {
    if (!(operand->core_axes >> axis & 1)) continue;
    int64_t dim = axis - (tensor->rank - port->rank);
    bool is_tiled = dim >= 0 && ortlab_get_tile_size(plan, &port->dims[dim]);
    layout->shape[--slot] = operand->shape[axis];
    layout->symbols[slot] = is_tiled ? port->dims[dim].symbol : -1;
    layout->tensor_strides[slot] = stride;
    tiled_count += is_tiled;
  }
  return tiled_count;
}

static bool select_block_access(ortlab_loop *loop, int64_t index) {
  ortlab_call *call = loop->call;
  ortlab_operand *operand = &loop->operands[index];
  const ortlab_tensor *tensor = operand->tensor;
  block_layout layout;
  int64_t tiled_count = measure_block(loop, index, &layout);
  bool is_input = index < call->node->input_count;
  operand->width = ortlab_get_compute_width(tensor->type);
  bool has_layout = tiled_count ? layout.tensor_strides[layout.rank - 1] == 1 : operand->packed;
  /* A block that several tiles share is cheaper to convert once, with its whole tensor. */
  if (tiled_count && tiled_count == loop->tiled_axis_count && has_layout && tensor->size &&
      ortlab_is_widened(call, tensor) && ortlab_get_stored_bytes(tensor->type, 1) == 2 &&
      tensor->data == tensor->origin && !((uintptr_t)tensor->origin & 1) && !call->guard_side &&
      !call->plan->accesses_full_tensors &&
      (is_input ? !overlaps_other_operand(call, index, call->node->input_count, -1)
                : !ortlab_get_output_mode(call, index)->reduction)) {
    operand->width = 2;
    return operand->access = ORTLAB_CONVERTED, true;
  }
  if (!has_layout) operand->access = ORTLAB_GATHERED;
  return ortlab_stage_operand(call, index);
}

/* Keeps an input's values readable until `copy_mutated_input` has run for each output. */
static bool stage_mutated_input(ortlab_call *call, int64_t output) {
  int64_t source = ortlab_get_output_mode(call, output)->source;
  const ortlab_tensor *input = &call->tensors[source];
  const ortlab_node *node = call->node;
  if (input->size != call->tensors[output].size)
    return REJECT(&call->fault, "`%s` is mutated, so it cannot be broadcast to the shape of `%s`",
                  node->ports[source]->name, node->ports[output]->name);
  bool is_misaligned = (uintptr_t)input->origin & (ortlab_get_stored_bytes(input->type, 1) - 1);
  if (!is_misaligned && !overlaps_other_operand(call, source, node->input_count, output))
    return true;
  return ortlab_stage_operand(call, source);
}

static void copy_mutated_input(const ortlab_call *call, const ortlab_tensor *input,
                               const ortlab_tensor *output) {
  if (input->data == output->data || !input->size) return;
  bool from_widened = input->data != input->origin && ortlab_is_widened(call, input);
  bool to_widened = output->data != output->origin && ortlab_is_widened(call, output);
  if (from_widened != to_widened)
    return (to_widened ? ortlab_widen : ortlab_narrow)(input->type, output->data, input->data,
                                                       input->size);
  memmove(output->data, input->data,
          to_widened ? ortlab_get_staged_bytes(call, input)
                     : ortlab_get_stored_bytes(input->type, input->size));
}

bool ortlab_plan_blocks(ortlab_loop *loop, int64_t *strides) {
  ortlab_call *call = loop->call;
  const ortlab_node *node = call->node;
  ortlab_measure_loop(loop, strides);
  for (int64_t index = 0; index < loop->operand_count; index++) {
    if (!call->tensors[index].value || node->ports[index]->alias >= 0) continue;
    if (__builtin_popcountll(loop->operands[index].core_axes) > ORTLAB_MAX_RANK)
      return REJECT(&call->fault, "`%s` has too many dimensions", node->ports[index]->name);
    if (ortlab_is_mutated_input(call, index)) continue;
    if (!select_block_access(loop, index)) return false;
    if (index >= node->input_count && ortlab_get_output_mode(call, index)->source >= 0 &&
        !stage_mutated_input(call, index))
      return false;
  }
  for (int64_t index = node->input_count; index < loop->operand_count; index++) {
    int64_t source = ortlab_get_output_mode(call, index)->source;
    if (source < 0) continue;
    ortlab_tensor *input = &call->tensors[source], *output = &call->tensors[index];
    copy_mutated_input(call, input, output);
    if (input->data != input->origin) ortlab_free_copy(call, input, input->data);
    input->data = output->data; /* For `ctx`, until `ortlab_end_blocks`. */
  }
  return true;
}

void ortlab_end_blocks(ortlab_call *call) {
  for (int64_t index = 0; index < call->node->input_count; index++)
    if (ortlab_is_mutated_input(call, index))
      call->tensors[index].data = call->tensors[index].origin;
}

/* Moves the axes of a block from `axis` on, to the buffer if `is_load`, else from it. */
static void transfer_axes(const ortlab_operand *operand, const block_layout *layout, bool is_load,
                          char *buffer, char *address, int64_t axis) {
  int64_t type = operand->tensor->type, count = layout->shape[axis];
  int64_t stride = layout->tensor_strides[axis];
  if (axis < layout->rank - 1) {
    int64_t buffer_step = layout->buffer_strides[axis] * ortlab_get_compute_width(type);
    for (int64_t i = 0; i < count; i++)
      transfer_axes(operand, layout, is_load, buffer + i * buffer_step,
                    address + i * stride * operand->width, axis + 1);
  } else if (operand->access == ORTLAB_GATHERED) {
    ortlab_transfer_elements(operand, is_load, &buffer, address, stride, count);
  } else if (is_load) {
    ortlab_widen(type, buffer, address, count);
  } else {
    ortlab_narrow(type, address, buffer, count);
  }
}

static void resize_block(block_layout *layout, const int64_t *tile_extents) {
  for (int64_t axis = layout->rank - 1, stride = 1; axis >= 0; stride *= layout->shape[axis--]) {
    if (layout->symbols[axis] >= 0) layout->shape[axis] = tile_extents[layout->symbols[axis]];
    layout->buffer_strides[axis] = stride;
  }
}

static void locate_tiles(const ortlab_loop *loop, const int64_t *position, int64_t *starts,
                         int64_t *extents) {
  const ortlab_plan *plan = loop->call->plan;
  const ortlab_sizes *sizes = &loop->call->sizes;
  for (int64_t axis = 0; axis < plan->over_count; axis++) {
    int64_t symbol = plan->over[axis], tile_size = plan->tile_sizes[axis];
    starts[symbol] = position[sizes->loop_rank + axis] * tile_size;
    extents[symbol] = MIN(tile_size, sizes->symbols[symbol] - starts[symbol]);
  }
}

/* Fills the buffer of an operand before the kernel runs on it. */
static void load_block(const ortlab_loop *loop, int64_t index, block_layout *layout, char *buffer,
                       char *address) {
  const ortlab_operand *operand = &loop->operands[index];
  if (index >= loop->call->node->input_count) {
    const ortlab_output_mode *mode = ortlab_get_output_mode(loop->call, index);
    if (!mode->reduction && mode->source < 0) {
      int fill = loop->call->guard_side && !loop->call->plan->accesses_full_tensors
                     ? loop->call->plan->guard_config->fill
                     : 0;
      memset(buffer, fill, operand->slice * ortlab_get_compute_width(operand->tensor->type));
      return;
    }
  } else if (layout->buffered_address == address) {
    return;
  }
  layout->buffered_address = address;
  transfer_axes(operand, layout, true, buffer, address, 0);
}

void ortlab_run_blocks(const ortlab_loop *loop, ortlab_context *context, char *const *copies,
                       int64_t begin, int64_t end) {
  int64_t operand_count = loop->operand_count, inner = loop->rank - 1;
  int64_t position[loop->rank], steps[operand_count];
  int64_t starts[ORTLAB_MAX_SYMBOLS], extents[ORTLAB_MAX_SYMBOLS];
  block_layout layouts[operand_count];
  const int64_t *shapes[operand_count], *strides[operand_count];
  char *data[operand_count], *addresses[operand_count];
  context->data = data, context->steps = steps;
  context->tile_starts = starts, context->tile_extents = extents;
  context->block_shapes = shapes, context->block_strides = strides;
  bool runs_rows = !loop->tiled_axis_count; /* Whether one invocation can take several slices. */
  for (int64_t index = 0; index < operand_count; index++) {
    const ortlab_operand *operand = &loop->operands[index];
    measure_block(loop, index, &layouts[index]);
    shapes[index] = layouts[index].shape, strides[index] = layouts[index].tensor_strides;
    steps[index] = operand->strides[inner] * operand->width;
    if (operand->access == ORTLAB_DIRECT) continue;
    strides[index] = layouts[index].buffer_strides, runs_rows = false;
    data[index] = ortlab_allocate(operand->slice * ortlab_get_compute_width(operand->tensor->type));
    if (!data[index]) ortlab_error("out of memory");
  }
  memset(position, 0, sizeof position);
  ortlab_advance_position(loop, position, begin);
  for (int64_t count; begin < end; begin += count, ortlab_advance_position(loop, position, count)) {
    count = context->count =
        runs_rows ? MIN(end - begin, loop->extents[inner] - position[inner]) : 1;
    if (loop->tiled_axis_count) locate_tiles(loop, position, starts, extents);
    for (int64_t index = 0; index < operand_count; index++) {
      const ortlab_operand *operand = &loop->operands[index];
      resize_block(&layouts[index], extents);
      addresses[index] = ortlab_get_address(loop, operand, position);
      if (copies && copies[index])
        addresses[index] = copies[index] + (addresses[index] - (char *)operand->tensor->data);
      if (operand->access == ORTLAB_DIRECT)
        data[index] = addresses[index];
      else
        load_block(loop, index, &layouts[index], data[index], addresses[index]);
    }
    loop->call->plan->kernel(context);
    for (int64_t index = loop->call->node->input_count; index < operand_count; index++) {
      const ortlab_operand *operand = &loop->operands[index];
      if (operand->access != ORTLAB_DIRECT)
        transfer_axes(operand, &layouts[index], false, data[index], addresses[index], 0);
    }
  }
  for (int64_t index = 0; index < operand_count; index++)
    if (loop->operands[index].access != ORTLAB_DIRECT) ortlab_release(data[index]);
}
