/* The hooks of an exported library: validate a node, select its builds, and format errors. */

#include "library.h"

static const ortlab_exported_op *get_op(const ortlab_node *node) { return (const void *)node->op; }

static const ortlab_type_constraint *get_type_constraint(const ortlab_node *node, int64_t operand) {
  const ortlab_op *op = node->op;
  const ortlab_port *port = node->ports[operand];
  int64_t index =
      operand < node->input_count ? port - op->inputs : op->input_count + (port - op->outputs);
  return &get_op(node)->type_constraints[index];
}

static int64_t get_type_attribute(const ortlab_node *node, const char *attribute) {
  int64_t index = 0;
  while (strcmp(get_op(node)->attributes[index].name, attribute)) index++;
  return *(int64_t *)ortlab_get_node_state(node)->attributes[index].data;
}

static bool check_type(const ortlab_node *node, int64_t operand, ortlab_fault *fault) {
  const ortlab_port *port = node->ports[operand];
  const ortlab_type_constraint *constraint = get_type_constraint(node, operand);
  int64_t type = node->types[operand];
  const char *type_name = ortlab_get_type_name(type);
  if (!(constraint->allowed >> type & 1))
    return REJECT(fault, "`%s` must be %s, not %s", port->name, constraint->spelling, type_name);
  if (port->type_attribute >= 0) {
    const char *attribute = node->op->shape_attributes[port->type_attribute].name;
    int64_t expected = get_type_attribute(node, attribute);
    if (expected != type)
      return REJECT(fault,
                    "ONNX Runtime infers `%s` as %s, but attribute `%s` is %s; declare the "
                    "shapes of the node's inputs",
                    port->name, type_name, attribute, ortlab_get_type_name(expected));
  }
  for (int64_t other = 0; other < operand && constraint->family >= 0; other++)
    if (get_type_constraint(node, other)->family == constraint->family && node->types[other] &&
        node->types[other] != type)
      return REJECT(fault,
                    "`%s` is %s but `%s` is %s; all uses of %s in a signature are the same type",
                    port->name, type_name, node->ports[other]->name,
                    ortlab_get_type_name(node->types[other]), constraint->spelling);
  return true;
}

/* The caller frees the result. */
static char *format_node_key(const ortlab_node *node, const ortlab_exported_kernel *kernel) {
  const ortlab_exported_op *op = get_op(node);
  ortlab_key_field fields[node->operand_count + op->attribute_count], *field = fields;
  for (int64_t operand = 0; operand < node->operand_count; operand++) {
    int64_t type = node->types[operand];
    *field++ = (ortlab_key_field){node->ports[operand]->name, ORTLAB_OPERAND,
                                  .type = node->gpu ? type : ortlab_get_compute_type(type)};
  }
  for (int64_t index = 0; index < op->attribute_count; index++, field++) {
    const ortlab_tensor *value = &ortlab_get_node_state(node)->attributes[index];
    *field = (ortlab_key_field){op->attributes[index].name, kernel->dependences[index], value->type,
                                value->rank, NULL};
    if (field->dependence != ORTLAB_VALUE) continue;
    if (value->type == TYPE(STRING))
      field->text = *(char **)value->data;
    else if (value->type)
      field->type = *(int64_t *)value->data;
  }
  return ortlab_format_build_key(fields, field - fields);
}

static const ortlab_tensor *convert_attributes(ortlab_node *node, const ortlab_build *build) {
  int64_t count = get_op(node)->attribute_count;
  ortlab_tensor *values = ortlab_node_calloc(node, count, sizeof *values);
  for (int64_t index = 0; index < count; index++) {
    const ortlab_tensor *source = &ortlab_get_node_state(node)->attributes[index];
    bool is_float_list = source->type && get_op(node)->attributes[index].type == ORT_OP_ATTR_FLOATS;
    values[index] = *source;
    if (!build->has_float32_lists || !is_float_list) continue;
    float *items = values[index].data = ortlab_node_calloc(node, source->size, sizeof *items);
    for (int64_t i = 0; i < source->size; i++) items[i] = ((double *)source->data)[i];
    values[index].type = TYPE(FLOAT);
  }
  return values;
}

/* Prepends the kernel's matching builds to the node's plans. */
static void add_plans(ortlab_node *node, const OrtKernelInfo *info,
                      const ortlab_exported_kernel *kernel) {
  ortlab_node_state *state = ortlab_get_node_state(node);
  bool is_shared = kernel->setup.name && ortlab_has_constant_setup_inputs(node, info, kernel);
  ortlab_shared_state *shared = is_shared ? ortlab_node_calloc(node, 1, sizeof *shared) : NULL;
  char *key = format_node_key(node, kernel);
  for (int64_t index = 0; index < kernel->build_count; index++) {
    const ortlab_build *build = &kernel->builds[index];
    if (strcmp(build->key, key)) continue;
    ortlab_kernel_plan *entry = ortlab_node_calloc(node, 1, sizeof *entry);
    *entry = (ortlab_kernel_plan){build->plan, kernel, build, shared};
    entry->plan.kernel = build->code[ortlab_selected_level];
    entry->plan.attributes = convert_attributes(node, build);
    entry->plan.next = state->plans;
    state->plans = &entry->plan;
  }
  free(key);
}

/* The kernel for inputs of any size. */
static const ortlab_exported_kernel *get_default_kernel(const ortlab_node *node) {
  const ortlab_exported_op *op = get_op(node);
  return node->gpu ? op->gpu_kernel : &op->kernels[op->kernel_count - 1];
}

static int create_node(ortlab_node *node, const OrtKernelInfo *info, ortlab_fault *fault) {
  const ortlab_exported_op *op = get_op(node);
  ortlab_node_state *state =
      ortlab_node_calloc(node, 1, sizeof *state + op->attribute_count * sizeof(ortlab_tensor));
  node->id = (intptr_t)state;
  pthread_mutex_init(&state->setup_lock, NULL);
  if (!ortlab_parse_node(node, info, fault)) return 1;
  for (int64_t i = 0; i < op->attribute_count; i++)
    if (!ortlab_load_attribute(node, info, &op->attributes[i], &state->attributes[i], fault))
      return 1;
  for (int64_t operand = 0; operand < node->operand_count; operand++)
    if (node->types[operand] && !check_type(node, operand, fault)) return 1;
  if (!node->gpu && !op->kernel_count)
    return !REJECT(fault, "this library has it for CUDAExecutionProvider only");
  add_plans(node, info, get_default_kernel(node));
  if ((state->has_no_build = !state->plans)) return !REJECT(fault, "this library has no build for");
  for (int64_t index = op->kernel_count - 2; index >= 0 && !node->gpu; index--)
    add_plans(node, info, &op->kernels[index]);
  if (!op->has_host_functions) node->plans = state->plans;
  return 0;
}

static void destroy_node(const ortlab_node *node) {
  ortlab_node_state *state = ortlab_get_node_state(node);
  for (const ortlab_plan *plan = state->plans; plan; plan = plan->next) {
    ortlab_shared_state *shared = ((const ortlab_kernel_plan *)plan)->shared_state;
    if (shared) ortlab_free_results(&shared->results);
  }
  pthread_mutex_destroy(&state->setup_lock);
}

/* Without host functions, this is called only for ranks that none of the node's plans matches. */
static int create_plan(ortlab_call *call) {
  if (get_op(call->node)->has_host_functions && ortlab_prepare_call(call)) return 0;
  char ranks[ORTLAB_MAX_TEXT / 2] = "";
  size_t length = 0;
  for (int64_t index = 0; index < call->node->input_count && length < sizeof ranks; index++)
    if (call->tensors[index].type)
      length +=
          snprintf(ranks + length, sizeof ranks - length, "%s`%s` of rank %" PRId64,
                   length ? ", " : "", call->node->ports[index]->name, call->tensors[index].rank);
  return !REJECT(&call->fault,
                 "this library has no build for %s. Export a model that declares these "
                 "ranks, or run the op on such inputs before it is exported",
                 ranks);
}

static void write_builds(char **text, const ortlab_node *node) {
  const ortlab_exported_kernel *kernel = get_default_kernel(node);
  char *key = format_node_key(node, kernel);
  ortlab_append_text(text, " (%s). Export the model itself, or run the op with these values", key);
  ortlab_append_text(text, " before the export. It has:");
  free(key);
  for (int64_t i = 0; i < kernel->build_count; i++)
    if (!i || strcmp(kernel->builds[i].key, kernel->builds[i - 1].key))
      ortlab_append_text(text, "\n  (%s)", kernel->builds[i].key);
}

static void write_fault(char **text, const ortlab_diagnostic *diagnostics, int64_t count,
                        const ortlab_fault *fault) {
  const char *description = fault->text, *line = NULL;
  for (int64_t index = 0; index < count; index++) {
    const ortlab_diagnostic *diagnostic = &diagnostics[index];
    if (!diagnostic->pickle && diagnostic->location_id == fault->location_id)
      line = diagnostic->text;
    if (diagnostic->pickle && diagnostic->pickle_size == fault->pickle_size &&
        !memcmp(diagnostic->pickle, fault->pickle, diagnostic->pickle_size))
      description = diagnostic->text;
  }
  ortlab_append_text(text, ": %s%s%s", description, line ? "\n" : "", line ?: "");
}

static OrtStatus *create_status(const ortlab_node *node, const ortlab_plan *plan,
                                const ortlab_fault *fault) {
  const ortlab_exported_kernel *kernel = plan ? ortlab_get_kernel_plan(plan)->kernel : NULL;
  const ortlab_host_function *function = ortlab_get_failed_function();
  char *message = NULL, **text = &message;
  if (kernel) ortlab_append_text(text, "kernel `%s` of ", kernel->name);
  if (function) ortlab_append_text(text, "%s of ", function->name);
  ortlab_append_text(text, "%s", node->op->name);
  if (*node->name && strcmp(node->name, node->op->name))
    ortlab_append_text(text, " in node '%s'", node->name);
  if (function)
    write_fault(text, function->diagnostics, function->diagnostic_count, fault);
  else
    write_fault(text, kernel ? kernel->diagnostics : NULL, kernel ? kernel->diagnostic_count : 0,
                fault);
  if (ortlab_get_node_state(node)->has_no_build) write_builds(text, node);
  OrtStatus *status = api->CreateStatus(ORT_FAIL, message ?: fault->text);
  free(message);
  return status;
}

const ortlab_host ortlab_library_hooks = {
    .create_node = create_node,
    .create_plan = create_plan,
    .allocate_outputs = ortlab_allocate_shaped_outputs,
    .create_status = create_status,
    .destroy_node = destroy_node,
};
