/* The callbacks of OrtCustomOp. They only read the op's descriptor. */
#include <limits.h>

#include "internal.h"

const OrtApi *ortlab_api;
ortlab_host ortlab_hooks;
static ortlab_map maps[ORTLAB_MAX_MAPS];

#define OVERLOAD ((const ortlab_overload *)base)
#define OP (OVERLOAD->op)
#define LAST_INPUT (OP->inputs[OP->input_count - 1])
#define LAST_OUTPUT (OP->outputs[OP->output_count - 1])

static const char *get_name(const OrtCustomOp *base) { return OVERLOAD->name ?: OP->name; }
static size_t get_input_count(const OrtCustomOp *base) { return OP->input_count; }
static size_t get_output_count(const OrtCustomOp *base) { return OP->output_count; }
static int get_input_min_arity(const OrtCustomOp *base) { return LAST_INPUT.min_arity; }
static int get_output_min_arity(const OrtCustomOp *base) { return LAST_OUTPUT.min_arity; }
static int get_input_homogeneity(const OrtCustomOp *base) { return !LAST_INPUT.is_mixed; }
static int get_output_homogeneity(const OrtCustomOp *base) { return !LAST_OUTPUT.is_mixed; }
static int get_start_version(const OrtCustomOp *base) { return OP->version; }
static int get_end_version(const OrtCustomOp *base) { return (void)base, INT_MAX; }

static const char *get_provider(const OrtCustomOp *base) {
  return OVERLOAD->on_gpu ? "CUDAExecutionProvider" : "CPUExecutionProvider";
}

static ONNXTensorElementDataType get_input_type(const OrtCustomOp *base, size_t index) {
  return OVERLOAD->types[index];
}

static ONNXTensorElementDataType get_output_type(const OrtCustomOp *base, size_t index) {
  return OVERLOAD->types[OP->input_count + index];
}

typedef OrtCustomOpInputOutputCharacteristic characteristic;

static characteristic get_characteristic(const ortlab_port *port) {
  if (port->variadic) return INPUT_OUTPUT_VARIADIC;
  return port->optional ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
}

static characteristic get_input_characteristic(const OrtCustomOp *base, size_t index) {
  return get_characteristic(&OP->inputs[index]);
}

static characteristic get_output_characteristic(const OrtCustomOp *base, size_t index) {
  return get_characteristic(&OP->outputs[index]);
}

static OrtMemType get_memory_type(const OrtCustomOp *base, size_t index) {
  return OP->inputs[index].on_host ? OrtMemTypeCPUInput : OrtMemTypeDefault;
}

static void destroy_node(void *kernel) {
  ortlab_node *node = kernel;
  if (ortlab_hooks.destroy_node) ortlab_hooks.destroy_node(node);
  if (node->gpu) api->ReleaseAllocator(node->gpu);
  ortlab_release_fallback(node->fallback);
  ortlab_free_node(node);
}

static OrtStatus *create_node(const OrtCustomOp *base, const OrtApi *ort_api,
                              const OrtKernelInfo *info, void **created) {
  ortlab_node *node = calloc(1, sizeof *node);
  if (!node) return ort_api->CreateStatus(ORT_FAIL, "out of memory");
  node->op = OP;
  OrtStatus *status =
      OVERLOAD->on_gpu ? api->KernelInfoGetAllocator(info, OrtMemTypeDefault, &node->gpu) : NULL;
  if (status) return free(node), status;
  ortlab_fault fault = {0};
  if (!ortlab_hooks.create_node(node, info, &fault)) return *created = node, NULL;
  status = ortlab_create_status(node, NULL, &fault);
  destroy_node(node);
  return status;
}

/* The getters of these maps take no op, so each map needs a function of its own. */
#define GETTER(high, low)                                                       \
  static size_t get_map_##high##low(int **inputs, int **outputs) {              \
    const ortlab_map *map = &maps[high * 8 + low];                              \
    *inputs = (int *)map->input_indices, *outputs = (int *)map->output_indices; \
    return map->count;                                                          \
  }
#define ENTRY(high, low) get_map_##high##low,
#define EIGHT(X, n) X(n, 0) X(n, 1) X(n, 2) X(n, 3) X(n, 4) X(n, 5) X(n, 6) X(n, 7)
#define ALL_MAPS(X) \
  EIGHT(X, 0) EIGHT(X, 1) EIGHT(X, 2) EIGHT(X, 3) EIGHT(X, 4) EIGHT(X, 5) EIGHT(X, 6) EIGHT(X, 7)

ALL_MAPS(GETTER)
static size_t (*const map_getters[ORTLAB_MAX_MAPS])(int **, int **) = {ALL_MAPS(ENTRY)};
static void release_map(int *inputs, int *outputs) { (void)inputs, (void)outputs; }

int64_t ortlab_intern_map(const ortlab_map *map) {
  static bool is_locked;
  size_t bytes = map->count * sizeof(int);
  int64_t index = 0;
  LOCK(is_locked);
  for (; index < ORTLAB_MAX_MAPS; index++) {
    if (!maps[index].count) maps[index] = *map;
    if (maps[index].count == map->count &&
        !memcmp(maps[index].input_indices, map->input_indices, bytes) &&
        !memcmp(maps[index].output_indices, map->output_indices, bytes))
      break;
  }
  UNLOCK(is_locked);
  return index < ORTLAB_MAX_MAPS ? index : -1;
}

void ortlab_fill_callbacks(ortlab_overload *overload) {
  const ortlab_map *inplace = &overload->op->inplace_map, *alias = &overload->op->alias_map;
  /* CreateKernel and KernelCompute stay NULL: unlike their V2 forms, they cannot fail. */
  overload->base = (OrtCustomOp){
      .version = 18, /* The first with all these fields. */
      .GetName = get_name,
      .GetExecutionProviderType = get_provider,
      .GetInputType = get_input_type,
      .GetInputTypeCount = get_input_count,
      .GetOutputType = get_output_type,
      .GetOutputTypeCount = get_output_count,
      .GetInputCharacteristic = get_input_characteristic,
      .GetOutputCharacteristic = get_output_characteristic,
      .GetInputMemoryType = get_memory_type,
      .GetVariadicInputMinArity = get_input_min_arity,
      .GetVariadicInputHomogeneity = get_input_homogeneity,
      .GetVariadicOutputMinArity = get_output_min_arity,
      .GetVariadicOutputHomogeneity = get_output_homogeneity,
      .CreateKernelV2 = create_node,
      .KernelComputeV2 = ortlab_compute,
      .KernelDestroy = destroy_node,
      .InferOutputShapeFn = ortlab_infer_shapes,
      .GetStartVersion = get_start_version,
      .GetEndVersion = get_end_version,
      .GetMayInplace = inplace->count ? map_getters[ortlab_intern_map(inplace)] : NULL,
      .ReleaseMayInplace = release_map,
      .GetAliasMap = alias->count ? map_getters[ortlab_intern_map(alias)] : NULL,
      .ReleaseAliasMap = release_map,
  };
}
