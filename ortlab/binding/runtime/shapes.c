/* Validates shapes against the signature, for calls and for shape inference. In inference a size
   may be unknown, and then it matches any value. */

#include "internal.h"

const int64_t ORTLAB_UNKNOWN = INT64_MIN / 2;
const int64_t ORTLAB_UNBOUND = INT64_MIN;

static int64_t apply_operator(int64_t opcode, int64_t left, int64_t right) {
  if (!is_known(left) || !is_known(right)) return ORTLAB_UNKNOWN;
  int64_t result;
  switch (opcode) {
    case ORTLAB_ADD: return __builtin_add_overflow(left, right, &result) ? ORTLAB_UNKNOWN : result;
    case ORTLAB_SUBTRACT: return apply_operator(ORTLAB_ADD, left, -right);
    case ORTLAB_MULTIPLY:
      return __builtin_mul_overflow(left, right, &result) ? ORTLAB_UNKNOWN : result;
    case ORTLAB_MIN: return MIN(left, right);
    case ORTLAB_MAX: return MAX(left, right);
  }
  if (!right) return ORTLAB_UNKNOWN;
  int64_t floor = left / right - (left % right && (left < 0) != (right < 0));
  return opcode == ORTLAB_DIVIDE ? floor : left - floor * right;
}

static int64_t evaluate_dim(const ortlab_dim *dim, const ortlab_sizes *sizes) {
  if (dim->symbol >= 0) return sizes->symbols[dim->symbol];
  int64_t stack[ORTLAB_MAX_STEPS], top = 0;
  stack[0] = ORTLAB_UNKNOWN;
  for (const ortlab_step *step = dim->steps; step < dim->steps + dim->step_count; step++) {
    if (step->opcode == ORTLAB_CONSTANT)
      stack[top++] = step->argument;
    else if (step->opcode == ORTLAB_SYMBOL)
      stack[top++] = sizes->symbols[step->argument];
    else
      top--, stack[top - 1] = apply_operator(step->opcode, stack[top - 1], stack[top]);
  }
  return stack[0];
}

static const char *format_shape(char *text, const int64_t *shape, int64_t rank) {
  int length = sprintf(text, "(");
  for (int64_t axis = 0; axis < rank && length < ORTLAB_MAX_TEXT - 32; axis++)
    length += sprintf(text + length, "%s%" PRId64, axis ? ", " : "", shape[axis]);
  strcpy(text + length, rank == 1 ? ",)" : ")");
  return text;
}

__attribute__((cold)) static bool report_mismatch(ortlab_fault *fault, const ortlab_port *port,
                                                  const ortlab_tensor *tensor, const char *reason) {
  char shape[ORTLAB_MAX_TEXT];
  return REJECT(fault, "`%s` has shape %s, which does not fit %s%s", port->name,
                format_shape(shape, tensor->shape, tensor->rank), port->text, reason);
}

__attribute__((cold)) static bool report_loop_mismatch(ortlab_fault *fault, const ortlab_port *port,
                                                       const ortlab_tensor *tensor,
                                                       const ortlab_sizes *sizes,
                                                       const char *verb) {
  char shape[ORTLAB_MAX_TEXT], reason[2 * ORTLAB_MAX_TEXT];
  sprintf(reason, ": its `...` must %s %s", verb,
          format_shape(shape, sizes->loop_shape, sizes->loop_rank));
  return report_mismatch(fault, port, tensor, reason);
}

static bool check_rank(const ortlab_port *port, const ortlab_tensor *tensor) {
  if (tensor->rank > ORTLAB_MAX_RANK) return false;
  return port->has_unknown_rank ||
         (port->loops ? tensor->rank >= port->rank : tensor->rank == port->rank);
}

static void bind_symbols(const ortlab_port *port, const ortlab_tensor *tensor,
                         ortlab_sizes *sizes) {
  const int64_t *core = tensor->shape + tensor->rank - port->rank;
  for (int64_t axis = 0; axis < port->rank; axis++) {
    int64_t symbol = port->dims[axis].symbol;
    if (symbol < 0) continue;
    int64_t *size = &sizes->symbols[symbol];
    bool is_unset = *size == ORTLAB_UNBOUND || *size == ORTLAB_UNKNOWN;
    if (is_unset || (!is_known(*size) && is_known(core[axis]))) *size = core[axis];
  }
}

static bool check_core_dims(const ortlab_port *port, const ortlab_tensor *tensor,
                            const ortlab_sizes *sizes, ortlab_fault *fault) {
  const int64_t *core = tensor->shape + tensor->rank - port->rank;
  for (int64_t axis = 0; axis < port->rank; axis++) {
    const ortlab_dim *dim = &port->dims[axis];
    int64_t size = evaluate_dim(dim, sizes);
    if (size == core[axis] || !is_known(core[axis]) || (!is_known(size) && !tensor->value))
      continue;
    char reason[ORTLAB_MAX_TEXT] = "";
    if (!is_known(size))
      snprintf(reason, sizeof reason, ": %s cannot be evaluated", dim->text);
    else if (dim->step_count > 1 || dim->symbol >= 0)
      snprintf(reason, sizeof reason, " with %s = %" PRId64, dim->text, size);
    return report_mismatch(fault, port, tensor, reason);
  }
  return true;
}

static bool broadcast_shape(ortlab_sizes *sizes, const int64_t *shape, int64_t rank) {
  for (int64_t offset = 1; offset <= MIN(rank, sizes->loop_rank); offset++) {
    int64_t loop_size = sizes->loop_shape[sizes->loop_rank - offset], size = shape[rank - offset];
    if (loop_size != size && loop_size != 1 && size != 1 && is_known(loop_size) && is_known(size))
      return false;
  }
  int64_t result_rank = MAX(rank, sizes->loop_rank);
  for (int64_t offset = 1; offset <= result_rank; offset++) {
    int64_t loop_size =
        offset <= sizes->loop_rank ? sizes->loop_shape[sizes->loop_rank - offset] : 1;
    int64_t size = offset <= rank ? shape[rank - offset] : 1;
    if (loop_size == 1 || (is_known(size) && size != 1))
      loop_size = size;
    else if (!is_known(loop_size) && size != loop_size && size != 1)
      loop_size = ORTLAB_UNKNOWN; /* Either could be the 1. */
    sizes->loop_shape[result_rank - offset] = loop_size;
  }
  sizes->loop_rank = result_rank;
  return true;
}

bool ortlab_bind_inputs(const ortlab_port *const *ports, const ortlab_tensor *inputs, int64_t count,
                        ortlab_sizes *sizes, ortlab_fault *fault) {
  sizes->loop_rank = 0;
  for (int64_t index = 0; index < count; index++) {
    const ortlab_port *port = ports[index];
    const ortlab_tensor *input = &inputs[index];
    if (!input->type || input->rank < 0) continue;
    if (!check_rank(port, input)) return report_mismatch(fault, port, input, "");
    if (port->loops && !broadcast_shape(sizes, input->shape, input->rank - port->rank))
      return report_loop_mismatch(fault, port, input, sizes, "broadcast with");
    bind_symbols(port, input, sizes);
  }
  for (int64_t index = 0; index < count; index++)
    if (inputs[index].type && inputs[index].rank >= 0 &&
        !check_core_dims(ports[index], &inputs[index], sizes, fault))
      return false;
  return true;
}

/* Validates a shape that a kernel or a shape function requested. */
bool ortlab_check_output(const ortlab_port *port, const ortlab_tensor *output, ortlab_sizes *sizes,
                         ortlab_fault *fault) {
  if (!check_rank(port, output)) return report_mismatch(fault, port, output, "");
  if (port->loops && (output->rank != sizes->loop_rank + port->rank ||
                      memcmp(output->shape, sizes->loop_shape, sizes->loop_rank * sizeof(int64_t))))
    return report_loop_mismatch(fault, port, output, sizes, "be");
  bind_symbols(port, output, sizes);
  return check_core_dims(port, output, sizes, fault);
}

/* Returns the rank. `shape` has 2 * ORTLAB_MAX_RANK elements. */
int64_t ortlab_get_output_shape(const ortlab_port *port, const ortlab_sizes *sizes,
                                int64_t *shape) {
  int64_t rank = 0;
  for (; port->loops && rank < sizes->loop_rank; rank++) shape[rank] = sizes->loop_shape[rank];
  for (int64_t axis = 0; axis < port->rank; axis++)
    shape[rank++] = evaluate_dim(&port->dims[axis], sizes);
  return rank;
}
