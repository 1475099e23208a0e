/* Shape inference. ONNX Runtime constant-folds the result without validation and ignores errors, so
   an uncertain shape is not declared. */
#include "internal.h"

static int64_t intern_dim_name(ortlab_inference *inference, const char *name) {
  if (!name || !*name) return ORTLAB_UNKNOWN;
  int64_t index = 0;
  while (index < inference->name_count && strcmp(inference->names[index], name)) index++;
  if (index == inference->name_count) inference->names[inference->name_count++] = name;
  return ORTLAB_UNKNOWN - 1 - index;
}

static void read_input(ortlab_inference *inference, int64_t index, const ortlab_port *port,
                       int64_t *shape) {
  ortlab_tensor *input = &inference->inputs[index];
  *input = (ortlab_tensor){.shape = shape, .rank = -1};
  OrtTensorTypeAndShapeInfo *info;
  ONNXTensorElementDataType type;
  size_t rank;
  const char *names[ORTLAB_MAX_RANK] = {0};
  if (!discard_status(api->ShapeInferContext_GetInputTypeShape(inference->ort, index, &info)) ||
      !info || !discard_status(api->GetTensorElementType(info, &type)))
    return;
  input->type = type;
  if (!discard_status(api->GetDimensionsCount(info, &rank)) || rank > ORTLAB_MAX_RANK) return;
  OrtStatus *status = api->GetDimensions(info, shape, rank);
  if (!discard_status(status ?: api->GetSymbolicDimensions(info, names, rank))) return;
  /* An unknown rank looks exactly like a scalar. */
  if (rank || !(port->loops || port->has_unknown_rank || port->rank)) input->rank = rank;
  for (size_t axis = 0; axis < rank; axis++)
    if (shape[axis] < 0) shape[axis] = intern_dim_name(inference, names[axis]);
}

static int64_t read_list_item(const OrtOpAttr *handle, int64_t index) {
  size_t size = 0;
  discard_status(api->ReadOpAttr(handle, ORT_OP_ATTR_INTS, NULL, 0, &size)); /* It sets `size`. */
  int64_t *items = malloc(size + 1), value = ORTLAB_UNKNOWN;
  if (items && discard_status(api->ReadOpAttr(handle, ORT_OP_ATTR_INTS, items, size, &size)))
    value = *(ortlab_find_item(items, size / sizeof *items, index) ?: &ORTLAB_UNKNOWN);
  free(items);
  return MAX(value, ORTLAB_UNKNOWN);
}

static int64_t read_shape_attribute(OrtShapeInferContext *ort,
                                    const ortlab_shape_attribute *attribute) {
  const OrtOpAttr *handle;
  char name[strlen(attribute->name) + 1];
  int64_t item_index;
  bool is_item = ortlab_split_item_name(attribute->name, name, &item_index);
  if (!discard_status(api->ShapeInferContext_GetAttribute(ort, name, &handle)))
    return attribute->has_default ? attribute->default_value : ORTLAB_UNKNOWN;
  if (is_item) return read_list_item(handle, item_index);
  int64_t value;
  size_t size;
  OrtStatus *status = api->ReadOpAttr(handle, ORT_OP_ATTR_INT, &value, sizeof value, &size);
  return discard_status(status) ? MAX(value, ORTLAB_UNKNOWN) : ORTLAB_UNKNOWN;
}

void ortlab_declare_output(ortlab_inference *inference, int64_t index, int64_t type, int64_t rank,
                           const int64_t *shape) {
  static int64_t name_counter;
  if (type <= 0 || rank > ORTLAB_MAX_RANK) return;
  int64_t dims[ORTLAB_MAX_RANK];
  const char *names[ORTLAB_MAX_RANK];
  char generated_names[ORTLAB_MAX_RANK][32];
  for (int64_t axis = 0; axis < rank; axis++) {
    int64_t name = shape[axis] < ORTLAB_UNKNOWN ? ORTLAB_UNKNOWN - 1 - shape[axis] : INT64_MAX;
    dims[axis] = MAX(shape[axis], -1);
    names[axis] = name < inference->name_count ? inference->names[name] : "";
    if (dims[axis] >= 0 || *names[axis]) continue;
    /* An unnamed dimension would become a literal -1, and equal names imply equal sizes. */
    sprintf(generated_names[axis], "ortlab_size_%" PRId64, ADD(name_counter, 1));
    names[axis] = generated_names[axis];
  }
  OrtTensorTypeAndShapeInfo *info;
  if (!discard_status(api->CreateTensorTypeAndShapeInfo(&info))) return;
  if (discard_status(api->SetTensorElementType(info, type)) &&
      discard_status(api->SetDimensions(info, dims, rank)) &&
      discard_status(api->SetSymbolicDimensions(info, names, rank)))
    discard_status(api->ShapeInferContext_SetOutputTypeShape(inference->ort, index, info));
  api->ReleaseTensorTypeAndShapeInfo(info);
}

static void declare_outputs(const ortlab_overload *overload, ortlab_inference *inference,
                            const ortlab_port **ports) {
  const ortlab_op *op = overload->op;
  ortlab_sizes sizes;
  ortlab_fault ignored = {0};
  for (int64_t symbol = 0; symbol < op->symbol_count; symbol++)
    sizes.symbols[symbol] = ORTLAB_UNKNOWN;
  const ortlab_shape_attribute *attribute = op->shape_attributes;
  for (int64_t index = 0; index < op->shape_attribute_count; index++, attribute++)
    if (attribute->symbol >= 0)
      sizes.symbols[attribute->symbol] = read_shape_attribute(inference->ort, attribute);
  const ortlab_tensor *inputs = inference->inputs;
  if (!ortlab_bind_inputs(ports, inputs, inference->input_count, &sizes, &ignored)) return;
  if (!ortlab_check_assumptions(op, inputs, &sizes)) return;
  bool is_loop_rank_known = true;
  for (int64_t i = 0; i < inference->input_count; i++)
    if (inputs[i].type && inputs[i].rank < 0 && ports[i]->loops) is_loop_rank_known = false;
  for (int64_t index = 0; index < op->output_count; index++) {
    const ortlab_port *port = &op->outputs[index];
    /* The node's outputs cannot be counted, and naming one that it lacks corrupts memory. */
    if (port->optional || port->is_mixed || (port->variadic && !port->min_arity)) continue;
    if (port->has_unknown_rank || (port->loops && !is_loop_rank_known)) continue;
    int64_t shape[2 * ORTLAB_MAX_RANK], type = overload->types[op->input_count + index];
    if (port->type_attribute >= 0)
      type = read_shape_attribute(inference->ort, &op->shape_attributes[port->type_attribute]);
    else if (port->type_input >= 0)
      type = port->type_input < inference->input_count ? inputs[port->type_input].type : 0;
    ortlab_declare_output(inference, index, type, ortlab_get_output_shape(port, &sizes, shape),
                          shape);
  }
}

OrtStatus *ortlab_infer_shapes(const OrtCustomOp *base, OrtShapeInferContext *ort) {
  const ortlab_overload *overload = (const ortlab_overload *)base;
  const ortlab_op *op = overload->op;
  size_t count;
  if (!discard_status(api->ShapeInferContext_GetInputCount(ort, &count))) return NULL;
  ortlab_inference inference = {.ort = ort, .input_count = count};
  inference.inputs = calloc(count + 1, sizeof(ortlab_tensor));
  inference.names = calloc(count + 1, ORTLAB_MAX_RANK * sizeof(char *));
  int64_t *shapes = calloc(count + 1, ORTLAB_MAX_RANK * sizeof(int64_t));
  const ortlab_port **ports = calloc(count + 1, sizeof *ports);
  if (inference.inputs && inference.names && shapes && ports && (op->input_count || !count)) {
    for (int64_t index = 0; index < inference.input_count; index++) {
      ports[index] = &op->inputs[MIN(index, op->input_count - 1)];
      read_input(&inference, index, ports[index], shapes + index * ORTLAB_MAX_RANK);
    }
    declare_outputs(overload, &inference, ports);
    if (ortlab_hooks.infer_shapes) ortlab_hooks.infer_shapes(op, ort, &inference);
  }
  free(inference.inputs), free(inference.names), free(shapes), free(ports);
  return NULL;
}
