/* One call of a node: validate the inputs, find the plan, allocate the outputs, run the kernel. */
#include "internal.h"

OrtStatus *ortlab_create_status(const ortlab_node *node, const ortlab_plan *plan,
                                const ortlab_fault *fault) {
  /* An interrupt bypasses the host, since Python would raise it inside the hook. */
  if (fault->kind == ORTLAB_INTERRUPTED) return api->CreateStatus(ORT_FAIL, "interrupted");
  OrtStatus *status = ortlab_hooks.create_status(node, plan, fault);
  return status ? status : api->CreateStatus(ORT_FAIL, "the kernel failed");
}

bool ortlab_describe_value(ortlab_call *call, ortlab_tensor *tensor, OrtValue *value) {
  ONNXTensorElementDataType type;
  size_t rank;
  OrtStatus *status =
      api->GetTensorElementTypeAndShapeDataReference(value, &type, &tensor->shape, &rank);
  if (!check_status(&call->fault, status ?: api->GetTensorMutableData(value, &tensor->origin)))
    return false;
  tensor->value = value;
  tensor->data = tensor->origin;
  tensor->rank = rank;
  tensor->size = 1;
  for (size_t axis = 0; axis < rank; axis++) tensor->size *= tensor->shape[axis];
  return true;
}

static bool read_inputs(ortlab_call *call) {
  const ortlab_node *node = call->node;
  for (int64_t index = 0; index < node->input_count; index++) {
    ortlab_tensor *input = &call->tensors[index];
    const OrtValue *value;
    if (!input->type) continue;
    if (!check_status(&call->fault, api->KernelContext_GetInput(call->ort, index, &value)))
      return false;
    if (!value) return REJECT(&call->fault, "`%s` has no value", node->ports[index]->name);
    if (!ortlab_describe_value(call, input, (OrtValue *)value)) return false;
    call->element_count += input->size;
  }
  for (int64_t symbol = 0; symbol < node->op->symbol_count; symbol++)
    call->sizes.symbols[symbol] = node->sizes[symbol];
  return true;
}

/* Returns whether the kernel is to run. If not, the call has failed or its fallback has run. */
static bool bind_or_fall_back(ortlab_call *call) {
  const ortlab_node *node = call->node;
  bool is_bound =
      ortlab_bind_inputs(node->ports, call->tensors, node->input_count, &call->sizes, &call->fault);
  if (!node->op->fallback_model) return is_bound;
  if (is_bound && ortlab_check_assumptions(node->op, call->tensors, &call->sizes)) return true;
  call->fault.kind = ORTLAB_OK;
  ortlab_run_fallback(call);
  return false;
}

bool ortlab_matches_call(const ortlab_plan *plan, const ortlab_call *call) {
  if (plan->generation != LOAD(call->node->op->generation)) return false;
  for (int64_t index = 0; plan->ranks && index < call->node->input_count; index++)
    if (plan->ranks[index] >= 0 && plan->ranks[index] != call->tensors[index].rank) return false;
  return plan->min_elements <= call->element_count && call->element_count <= plan->max_elements;
}

static bool find_plan(ortlab_call *call) {
  for (call->plan = LOAD(call->node->plans); call->plan; call->plan = call->plan->next)
    if (ortlab_matches_call(call->plan, call)) return true;
  if (!ortlab_hooks.create_plan(call)) return true;
  call->plan = NULL;
  return ortlab_set_fault(&call->fault, ORTLAB_HOST_ERROR, "no kernel could be created");
}

/* ONNX Runtime usually gives an alias its input's buffer, but not when it is a graph output.
   On the GPU the copy is left to the code around the kernel. */
static bool fill_alias(ortlab_call *call, const ortlab_port *port, ortlab_tensor *output) {
  const ortlab_tensor *input = &call->tensors[port->alias];
  if (output->size != input->size)
    return REJECT(&call->fault,
                  "`%s` has %" PRId64 " elements, but is an alias of an input with %" PRId64,
                  port->name, output->size, input->size);
  return output->origin == input->origin || !output->size || call->node->gpu ||
         ortlab_copy_to_alias(call, input, output);
}

static bool allocate_tensor(ortlab_call *call, int64_t index, int64_t rank, const int64_t *shape) {
  const ortlab_port *port = call->node->ports[call->node->input_count + index];
  ortlab_tensor *output = &call->tensors[call->node->input_count + index];
  for (int64_t axis = 0; axis < rank; axis++)
    if (shape[axis] < 0 || rank > ORTLAB_MAX_RANK)
      return REJECT(&call->fault, "`%s`, of type %s, would have %s", port->name, port->text,
                    shape[axis] < 0 ? "a negative or undefined size" : "too many dimensions");
  OrtValue *value;
  OrtStatus *status = api->KernelContext_GetOutput(call->ort, index, shape, rank, &value);
  if (!check_status(&call->fault, status)) return false;
  if (!value) return REJECT(&call->fault, "no memory for `%s`", port->name);
  return ortlab_describe_value(call, output, value) &&
         (port->alias < 0 || fill_alias(call, port, output));
}

bool ortlab_allocate_output(ortlab_call *call, int64_t index, int64_t rank, const int64_t *shape) {
  const ortlab_node *node = call->node;
  int64_t operand = node->input_count + index;
  if (index < 0 || index >= node->output_count || !node->types[operand])
    return REJECT(&call->fault, "the node has no output %" PRId64, index);
  const ortlab_port *port = node->ports[operand];
  ortlab_tensor *output = &call->tensors[operand],
                requested = {.shape = shape, .rank = rank, .value = call};
  if (rank < 0 || !ortlab_check_output(port, &requested, &call->sizes, &call->fault))
    return REJECT(&call->fault, "`%s` cannot have a negative rank", port->name);
  if (!output->value)
    return allocate_tensor(call, index, rank, shape) && ortlab_stage_operand(call, operand);
  if (rank == output->rank && !memcmp(shape, output->shape, rank * sizeof *shape)) return true;
  return REJECT(&call->fault, "`%s` already has another shape", port->name);
}

static bool allocate_outputs(ortlab_call *call) {
  const ortlab_node *node = call->node;
  for (int64_t index = 0; index < node->output_count; index++) {
    const ortlab_port *port = node->ports[node->input_count + index];
    int64_t shape[2 * ORTLAB_MAX_RANK];
    if (node->types[node->input_count + index] && !port->has_dynamic_shape &&
        !allocate_tensor(call, index, ortlab_get_output_shape(port, &call->sizes, shape), shape))
      return false;
  }
  return !node->op->has_shape_function || !ortlab_hooks.allocate_outputs(call) ||
         ortlab_set_fault(&call->fault, ORTLAB_HOST_ERROR, "the shape function failed");
}

static void run_call(ortlab_call *call) {
  if (!read_inputs(call) || !bind_or_fall_back(call) || !find_plan(call)) return;
  ortlab_guard_config *config = call->plan->guard_config;
  if (config && (!config->passed || ortlab_is_new_shape(config->passed, call)))
    call->guard_side = config->side;
  const ortlab_node *node = call->node;
  if (allocate_outputs(call)) (node->gpu ? ortlab_run_on_gpu : ortlab_run_kernel)(call);
  for (int64_t operand = node->input_count; operand < node->operand_count; operand++)
    if (node->types[operand] && !call->tensors[operand].value)
      REJECT(&call->fault, "the kernel did not allocate the output `%s`",
             node->ports[operand]->name);
  if (call->staged) ortlab_unstage_operands(call);
  if (call->guard_side && config->passed && !FAILED(call))
    ortlab_record_shape(config->passed, call);
}

OrtStatus *ortlab_compute(void *kernel, OrtKernelContext *ort) {
  ortlab_node *node = kernel;
  ortlab_tensor tensors[node->operand_count];
  for (int64_t operand = 0; operand < node->operand_count; operand++)
    tensors[operand] = (ortlab_tensor){.type = node->types[operand]};
  ortlab_call call; /* Not zeroed: most of its size is the fault record. */
  call.node = node;
  call.plan = NULL;
  call.ort = ort;
  call.tensors = tensors;
  call.element_count = call.guard_side = call.staged = call.split = 0;
  call.zeroes_outputs = call.zeroing_lock = call.has_idle_pool = false;
  call.epoch = LOAD(ortlab_epoch);
  call.fault.kind = ORTLAB_OK;

  ADD(node->running, 1); /* While `running` includes this call, the host frees none of its plans. */
  run_call(&call);
  OrtStatus *status = FAILED(&call) ? ortlab_create_status(node, call.plan, &call.fault) : NULL;
  ADD(node->running, -1);
  return status;
}
