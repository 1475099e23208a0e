/* Runs an op's compiled shape function and a kernel's compiled `setup`. A node that has either gets
   its plan from `ortlab_prepare_call` on each call. */
#include "library.h"

enum { RESULT_ALIGNMENT = 64 };

/* What one call of such a node owns. */
typedef struct call_resources {
  ortlab_plan plan;
  ortlab_kernel_plan *entry; /* The selected plan. `plan` is its copy, if the state is per call. */
  ortlab_results shapes, state;
  const ortlab_host_function *failed_function;
} call_resources;

typedef struct function_context {
  ortlab_context base;
  ortlab_results *results;
} function_context;

static __thread call_resources *resources;

void ortlab_free_results(ortlab_results *results) {
  for (int64_t index = 0; index < results->count; index++) free(results->tensors[index].origin);
  free(results->tensors);
  *results = (ortlab_results){0};
}

/* The result's `origin` is one allocation, with its shape and then its aligned data. */
static ortlab_tensor *append_tensor(ortlab_results *results, int64_t type, int64_t rank,
                                    const int64_t *shape) {
  int64_t size = 1, shape_bytes = rank * sizeof *shape;
  for (int64_t axis = 0; axis < rank; axis++) size *= shape[axis];
  ortlab_tensor *tensors = realloc(results->tensors, (results->count + 1) * sizeof *tensors);
  if (!tensors) return NULL;
  results->tensors = tensors;
  int64_t data_bytes = type ? size * ortlab_get_compute_width(type) : 0;
  char *memory = malloc(shape_bytes + RESULT_ALIGNMENT + data_bytes), *data = memory + shape_bytes;
  if (!memory) return NULL;
  if (rank) memcpy(memory, shape, shape_bytes);
  data = type ? data + -(uintptr_t)data % RESULT_ALIGNMENT : NULL;
  tensors[results->count] =
      (ortlab_tensor){data, (int64_t *)memory, rank, type ? size : 0, type, .origin = memory};
  return &tensors[results->count++];
}

/* Called by generated code. Does not return on failure. */
void *ortlab_append_result(function_context *context, int64_t type, int64_t rank,
                           const int64_t *shape) {
  ortlab_tensor *tensor = append_tensor(context->results, type, rank, shape);
  if (!tensor) ortlab_error("no memory for its result");
  return tensor->data;
}

static void call_entry(void *argument) {
  ortlab_context *context = argument;
  context->call->plan->kernel(context);
}

/* `inputs` has a tensor for each of the node's inputs. */
static bool run_function(ortlab_call *call, const ortlab_host_function *function,
                         ortlab_kernel code, const ortlab_results *inputs,
                         ortlab_results *results) {
  char *data[inputs->count + 1];
  int64_t steps[inputs->count + 1];
  for (int64_t i = 0; i < inputs->count; i++) data[i] = inputs->tensors[i].data, steps[i] = 0;
  ortlab_plan *kernel_plan = call->plan;
  ortlab_plan plan = {.kernel = code, .native = true};
  plan.attributes = ortlab_get_node_state(call->node)->attributes;
  call->plan = &plan;
  function_context context = {ortlab_create_context(call), results};
  context.base.inputs = inputs->tensors, context.base.data = data, context.base.steps = steps;
  ortlab_run_guarded(&context.base, call_entry, &context.base);
  ortlab_reclaim_blocks(&context.base);
  call->plan = kernel_plan;
  if (!FAILED(call)) return true;
  resources->failed_function = function;
  ortlab_free_results(results);
  return false;
}

static bool run_shape_function(ortlab_call *call, const ortlab_kernel_plan *entry) {
  ortlab_results inputs = {0};
  for (int64_t index = 0; index < call->node->input_count && !FAILED(call); index++) {
    const ortlab_tensor *input = &call->tensors[index];
    ortlab_tensor *sizes = append_tensor(&inputs, TYPE(INT64), 1, &input->rank);
    if (!sizes)
      REJECT(&call->fault, "no memory for the shape function's arguments");
    else if (input->rank)
      memcpy(sizes->data, input->shape, input->rank * sizeof *input->shape);
  }
  if (!FAILED(call))
    run_function(call, &entry->kernel->shape_function, entry->build->shape_code, &inputs,
                 &resources->shapes);
  ortlab_free_results(&inputs);
  if (FAILED(call)) return false;
  return resources->shapes.count == call->node->output_count ||
         REJECT(&call->fault,
                "the shape function returned %" PRId64 " shapes for %" PRId64 " outputs",
                resources->shapes.count, call->node->output_count);
}

static bool is_setup_input(const ortlab_node *node, const ortlab_exported_kernel *kernel,
                           int64_t index) {
  return node->types[index] && kernel->setup_inputs[node->ports[index] - node->op->inputs];
}

/* `setup` gets aligned copies of its inputs, in the compute type. */
static bool run_setup(ortlab_call *call, const ortlab_kernel_plan *entry, ortlab_results *state) {
  ortlab_results inputs = {0};
  for (int64_t index = 0; index < call->node->input_count && !FAILED(call); index++) {
    const ortlab_tensor *input = &call->tensors[index];
    bool is_read = is_setup_input(call->node, entry->kernel, index);
    int64_t type = is_read ? ortlab_get_compute_type(input->type) : 0;
    ortlab_tensor *copy = append_tensor(&inputs, type, is_read ? input->rank : 0, input->shape);
    if (!copy)
      REJECT(&call->fault, "no memory for the arguments of `setup`");
    else if (copy->size && type != input->type)
      ortlab_widen(input->type, copy->data, input->origin, input->size);
    else if (copy->size)
      memcpy(copy->data, input->origin, ortlab_get_stored_bytes(type, input->size));
  }
  ortlab_kernel code = entry->build->setup_code[ortlab_selected_level];
  if (!FAILED(call)) run_function(call, &entry->kernel->setup, code, &inputs, state);
  ortlab_free_results(&inputs);
  return !FAILED(call);
}

bool ortlab_has_constant_setup_inputs(const ortlab_node *node, const OrtKernelInfo *info,
                                      const ortlab_exported_kernel *kernel) {
  for (int64_t index = 0; index < node->input_count; index++) {
    const OrtValue *value;
    int is_constant = 0;
    if (!is_setup_input(node, kernel, index)) continue;
    discard_status(api->KernelInfoGetConstantInput_tensor(info, index, &is_constant, &value));
    if (!is_constant) return false;
  }
  return true;
}

static bool attach_state(ortlab_call *call, const ortlab_kernel_plan *entry) {
  ortlab_shared_state *shared = entry->shared_state;
  if (!shared) {
    /* The copy starts with the node's cost estimate, and `ortlab_compute_node` updates that. */
    resources->plan = entry->plan;
    call->plan = &resources->plan;
    bool has_run = run_setup(call, entry, &resources->state);
    resources->plan.state = resources->state.tensors;
    return has_run;
  }
  if (LOAD(shared->is_ready)) return true;
  ortlab_node_state *node_state = ortlab_get_node_state(call->node);
  pthread_mutex_lock(&node_state->setup_lock);
  if (!shared->is_ready && run_setup(call, entry, &shared->results)) {
    for (ortlab_plan *plan = node_state->plans; plan; plan = plan->next)
      if (((ortlab_kernel_plan *)plan)->shared_state == shared)
        plan->state = shared->results.tensors;
    __atomic_store_n(&shared->is_ready, true, __ATOMIC_SEQ_CST);
  }
  pthread_mutex_unlock(&node_state->setup_lock);
  return !FAILED(call);
}

static bool matches_output_ranks(const ortlab_build *build) {
  const ortlab_results *shapes = &resources->shapes;
  for (int64_t index = 0; build->output_ranks && index < shapes->count; index++)
    if (build->output_ranks[index] >= 0 && build->output_ranks[index] != shapes->tensors[index].size)
      return false;
  return true;
}

bool ortlab_prepare_call(ortlab_call *call) {
  bool has_shapes = !call->node->op->has_shape_function;
  for (call->plan = ortlab_get_node_state(call->node)->plans; call->plan;
       call->plan = call->plan->next) {
    ortlab_kernel_plan *entry = (ortlab_kernel_plan *)call->plan;
    if (!ortlab_matches_call(call->plan, call)) continue;
    if (!has_shapes && !(has_shapes = run_shape_function(call, entry))) return false;
    if (!matches_output_ranks(entry->build)) continue;
    resources->entry = entry;
    return !entry->kernel->setup.name || attach_state(call, entry);
  }
  return false;
}

int ortlab_allocate_shaped_outputs(ortlab_call *call) {
  const ortlab_node *node = call->node;
  for (int64_t index = 0; index < node->output_count && !FAILED(call); index++) {
    const ortlab_tensor *sizes = &resources->shapes.tensors[index];
    if (!node->types[node->input_count + index]) continue;
    if (sizes->type)
      ortlab_allocate_output(call, index, sizes->size, sizes->data);
    else
      REJECT(&call->fault, "the shape function returned None, which is not a shape");
  }
  return FAILED(call);
}

const ortlab_host_function *ortlab_get_failed_function(void) {
  return resources ? resources->failed_function : NULL;
}

const ortlab_kernel_plan *ortlab_get_kernel_plan(const ortlab_plan *plan) {
  return resources && plan == &resources->plan ? resources->entry : (const void *)plan;
}

OrtStatus *ortlab_compute_node(void *node, OrtKernelContext *ort) {
  call_resources current = {0}, *outer = resources;
  resources = &current;
  OrtStatus *status = ortlab_compute(node, ort);
  resources = outer;
  if (current.plan.kernel) { /* Concurrent calls may race here; these are only estimates. */
    current.entry->plan.ns_per_element = current.plan.ns_per_element;
    current.entry->plan.timed_elements = current.plan.timed_elements;
    current.entry->plan.untimed_calls = current.plan.untimed_calls;
  }
  ortlab_free_results(&current.shapes);
  ortlab_free_results(&current.state);
  return status;
}
