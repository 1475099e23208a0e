/* Parses a node's operands and attributes from its OrtKernelInfo, for both hosts. */
#include "internal.h"

struct ortlab_allocation {
  struct ortlab_allocation *next;
  max_align_t data[];
};

void *ortlab_node_calloc(ortlab_node *node, size_t count, size_t size) {
  struct ortlab_allocation *allocation = calloc(1, sizeof *allocation + count * size);
  if (!allocation) abort(); /* These are small, or copies of what ONNX Runtime has allocated. */
  allocation->next = node->allocations;
  return (node->allocations = allocation)->data;
}

void ortlab_free_node(ortlab_node *node) {
  for (struct ortlab_allocation *allocation; (allocation = node->allocations); free(allocation))
    node->allocations = allocation->next;
  free(node);
}

static bool read_names(ortlab_node *node, const OrtKernelInfo *info, ortlab_fault *fault) {
  size_t size;
  if (!check_status(fault, api->KernelInfo_GetNodeName(info, NULL, &size))) return false;
  char *name = ortlab_node_calloc(node, size + 1, 1);
  node->name = name;
  if (!check_status(fault, api->KernelInfo_GetNodeName(info, name, &size))) return false;
  for (int64_t index = 0; index < node->actual_output_count && !*node->output_name; index++) {
    if (!check_status(fault, api->KernelInfo_GetOutputName(info, index, NULL, &size))) return false;
    node->output_name = name = ortlab_node_calloc(node, size + 1, 1);
    if (!check_status(fault, api->KernelInfo_GetOutputName(info, index, name, &size))) return false;
  }
  return true;
}

static bool read_type(const OrtKernelInfo *info, bool is_input, size_t index,
                      const ortlab_port *port, int64_t *code, ortlab_fault *fault) {
  size_t name_size;
  OrtTypeInfo *type_info;
  const OrtTensorTypeAndShapeInfo *tensor;
  ONNXTensorElementDataType type = 0;
  __auto_type get_name = is_input ? api->KernelInfo_GetInputName : api->KernelInfo_GetOutputName;
  __auto_type get_type =
      is_input ? api->KernelInfo_GetInputTypeInfo : api->KernelInfo_GetOutputTypeInfo;
  if (!check_status(fault, get_name(info, index, NULL, &name_size))) return false;
  if (name_size <= 1) return true; /* An omitted operand has an empty name. */
  if (!check_status(fault, get_type(info, index, &type_info))) return false;
  if (check_status(fault, api->CastTypeInfoToTensorInfo(type_info, &tensor)) && tensor)
    check_status(fault, api->GetTensorElementType(tensor, &type));
  api->ReleaseTypeInfo(type_info);
  return ortlab_get_type_name(*code = type) ||
         REJECT(fault, "`%s` is not a tensor of a type that ortlab knows", port->name);
}

/* Includes omitted trailing optional operands. */
static int64_t count_operands(const ortlab_port *ports, int64_t count, int64_t actual_count) {
  return count && ports[count - 1].variadic ? MAX(count - 1, actual_count) : count;
}

static bool read_operands(ortlab_node *node, const OrtKernelInfo *info, ortlab_fault *fault) {
  const ortlab_op *op = node->op;
  node->input_count = count_operands(op->inputs, op->input_count, node->actual_input_count);
  node->output_count = count_operands(op->outputs, op->output_count, node->actual_output_count);
  int64_t count = node->operand_count = node->input_count + node->output_count;
  node->types = ortlab_node_calloc(node, count, sizeof *node->types);
  node->ports = ortlab_node_calloc(node, count, sizeof *node->ports);
  for (int64_t operand = 0; operand < count; operand++) {
    bool is_input = operand < node->input_count;
    int64_t index = is_input ? operand : operand - node->input_count;
    node->ports[operand] = is_input ? &op->inputs[MIN(index, op->input_count - 1)]
                                    : &op->outputs[MIN(index, op->output_count - 1)];
    if (index < (is_input ? node->actual_input_count : node->actual_output_count) &&
        !read_type(info, is_input, index, node->ports[operand], &node->types[operand], fault))
      return false;
  }
  return true;
}

bool ortlab_split_item_name(const char *text, char *name, int64_t *index) {
  char *bracket = strchr(strcpy(name, text), '[');
  if (bracket) *bracket = 0, *index = strtoll(bracket + 1, NULL, 10);
  return bracket;
}

const int64_t *ortlab_find_item(const int64_t *items, int64_t count, int64_t index) {
  if (index < 0) index += count;
  return index >= 0 && index < count ? items + index : NULL;
}

/* Leaves `value` unchanged if the node lacks the attribute. */
static bool read_list_item(ortlab_node *node, const OrtKernelInfo *info, const char *name,
                           int64_t index, int64_t *value) {
  ortlab_tensor list;
  OrtOpAttrType type = ortlab_read_attribute(node, info, name, &list);
  if (type == ORT_OP_ATTR_UNDEFINED) return true;
  if (list.value) api->ReleaseValue(list.value);
  const int64_t *item =
      type == ORT_OP_ATTR_INTS ? ortlab_find_item(list.data, list.size, index) : NULL;
  if (item) *value = *item;
  return item;
}

/* The host rejects a node whose shape attribute is missing or has another type. */
static bool bind_shape_attributes(ortlab_node *node, const OrtKernelInfo *info,
                                  ortlab_fault *fault) {
  const ortlab_op *op = node->op;
  for (int64_t symbol = 0; symbol < op->symbol_count; symbol++)
    node->sizes[symbol] = ORTLAB_UNBOUND;
  for (int64_t index = 0; index < op->shape_attribute_count; index++) {
    const ortlab_shape_attribute *attribute = &op->shape_attributes[index];
    int64_t value = attribute->default_value, item_index;
    char name[strlen(attribute->name) + 1];
    if (!ortlab_split_item_name(attribute->name, name, &item_index))
      discard_status(api->KernelInfoGetAttribute_int64(info, name, &value));
    else if (!read_list_item(node, info, name, item_index, &value))
      return REJECT(fault, "attribute `%s` must be a list[int] with an item at index %" PRId64,
                    name, item_index);
    if (attribute->symbol >= 0) node->sizes[attribute->symbol] = MAX(value, ORTLAB_UNKNOWN);
  }
  return true;
}

bool ortlab_parse_node(ortlab_node *node, const OrtKernelInfo *info, ortlab_fault *fault) {
  size_t input_count, output_count;
  node->name = node->output_name = "";
  OrtStatus *status = api->KernelInfo_GetInputCount(info, &input_count)
                   ?: api->KernelInfo_GetOutputCount(info, &output_count);
  if (!check_status(fault, status)) return false;
  node->actual_input_count = input_count, node->actual_output_count = output_count;
  return read_names(node, info, fault) && bind_shape_attributes(node, info, fault) &&
         read_operands(node, info, fault);
}

/* With a NULL `data`, it only sets the `count` of a list or a string. */
static OrtStatus *copy_attribute(const OrtKernelInfo *info, const char *name, OrtOpAttrType type,
                                 void *data, size_t *count) {
  switch (type) {
    case ORT_OP_ATTR_INT: return data ? api->KernelInfoGetAttribute_int64(info, name, data) : NULL;
    case ORT_OP_ATTR_FLOAT:
      return data ? api->KernelInfoGetAttribute_float(info, name, data) : NULL;
    case ORT_OP_ATTR_INTS: return api->KernelInfoGetAttributeArray_int64(info, name, data, count);
    case ORT_OP_ATTR_FLOATS: return api->KernelInfoGetAttributeArray_float(info, name, data, count);
    default: return api->KernelInfoGetAttribute_string(info, name, data, count);
  }
}

static bool read_attribute_as(ortlab_node *node, const OrtKernelInfo *info, const char *name,
                              OrtOpAttrType type, ortlab_tensor *value) {
  OrtAllocator *allocator;
  size_t count = 1;
  *value = (ortlab_tensor){0};
  if (type == ORT_OP_ATTR_TENSOR)
    return discard_status(api->GetAllocatorWithDefaultOptions(&allocator)
                              ?: api->KernelInfoGetAttribute_tensor(info, name, allocator,
                                                                    (OrtValue **)&value->value));
  if (type > ORT_OP_ATTR_STRING || !discard_status(copy_attribute(info, name, type, NULL, &count)))
    return false;
  value->type = type == ORT_OP_ATTR_STRING ? TYPE(UINT8)
                : type < ORT_OP_ATTR_FLOAT ? TYPE(INT64)
                                           : TYPE(FLOAT);
  value->data = ortlab_node_calloc(node, count, ortlab_get_stored_bytes(value->type, 1));
  int64_t *shape = ortlab_node_calloc(node, 1, sizeof *shape);
  value->size = *shape = count - (type == ORT_OP_ATTR_STRING); /* Without the terminating NUL. */
  value->rank = type != ORT_OP_ATTR_INT && type != ORT_OP_ATTR_FLOAT;
  value->shape = shape;
  return discard_status(copy_attribute(info, name, type, value->data, &count));
}

/* The C API does not expose an attribute's type, so each type is tried. The list getters return an
   empty list for an attribute of any other type. */
OrtOpAttrType ortlab_read_attribute(ortlab_node *node, const OrtKernelInfo *info, const char *name,
                                    ortlab_tensor *value) {
  bool exists = false;
  for (OrtOpAttrType type = ORT_OP_ATTR_INT; type <= ORT_OP_ATTR_TENSOR; type++) {
    if (!read_attribute_as(node, info, name, type, value)) continue;
    if (value->size || (type != ORT_OP_ATTR_INTS && type != ORT_OP_ATTR_FLOATS)) return type;
    exists = true;
  }
  return exists ? ORT_OP_ATTR_STRINGS : ORT_OP_ATTR_UNDEFINED;
}
