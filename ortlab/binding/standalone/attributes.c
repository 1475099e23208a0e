/* Validates a node's attributes, and converts them to the records that kernels receive. */
#include <math.h>

#include "library.h"

/* Float attributes are stored as float32, and 0.1 must read as 0.1. Returns the shortest decimal
   that rounds to `value`. At a power of two the rounding interval is asymmetric, so its midpoint is
   tried too. */
static double round_to_shortest_decimal(float value) {
  double midpoint = ((double)nextafterf(value, -INFINITY) + nextafterf(value, INFINITY)) / 2;
  const double candidates[] = {value, (midpoint + value) / 2};
  char text[32];
  for (int attempt = 0; attempt < 18 && isfinite(value); attempt++) {
    snprintf(text, sizeof text, "%.*e", attempt / 2, candidates[attempt % 2]);
    if (strtof(text, NULL) == value) return strtod(text, NULL);
  }
  return value;
}

static void convert_to_doubles(ortlab_node *node, ortlab_tensor *value) {
  double *items = ortlab_node_calloc(node, value->size, sizeof *items);
  for (int64_t i = 0; i < value->size; i++)
    items[i] = round_to_shortest_decimal(((float *)value->data)[i]);
  value->data = items, value->type = TYPE(DOUBLE);
}

static bool convert_to_bools(ortlab_tensor *value) {
  for (int64_t i = 0; i < value->size; i++) {
    int64_t number;
    memcpy(&number, (int64_t *)value->data + i, sizeof number);
    if (number != 0 && number != 1) return false;
    ((char *)value->data)[i] = number;
  }
  value->type = TYPE(BOOL);
  return true;
}

static bool copy_tensor(ortlab_node *node, OrtValue *tensor, ortlab_tensor *value) {
  ONNXTensorElementDataType type;
  const int64_t *dims;
  size_t rank, size = 1;
  void *stored;
  OrtStatus *status = api->GetTensorElementTypeAndShapeDataReference(tensor, &type, &dims, &rank);
  if (!discard_status(status) || !ortlab_get_type_name(type) || type == TYPE(STRING)) return false;
  if (!discard_status(api->GetTensorMutableData(tensor, &stored))) return false;
  int64_t *shape = ortlab_node_calloc(node, rank, sizeof *shape);
  for (size_t axis = 0; axis < rank; axis++) size *= shape[axis] = dims[axis];
  void *data = ortlab_node_calloc(node, size, ortlab_get_compute_width(type));
  *value = (ortlab_tensor){data, shape, rank, size, .type = ortlab_get_compute_type(type)};
  if (value->type != type)
    ortlab_widen(type, data, stored, size);
  else if (size)
    memcpy(data, stored, ortlab_get_stored_bytes(type, size));
  return true;
}

/* Returns whether `value`, which the node stores as `type`, is valid for `attribute`. */
static bool convert_attribute(ortlab_node *node, const ortlab_attribute *attribute,
                              OrtOpAttrType type, ortlab_tensor *value) {
  static int64_t empty_shape[1];
  if (type == ORT_OP_ATTR_STRINGS && strstr(attribute->kind, "list"))
    *value = (ortlab_tensor){empty_shape, empty_shape, 1, .type = TYPE(INT64)},
    type = attribute->type;
  if (type != attribute->type) return false;
  if (type == ORT_OP_ATTR_TENSOR) return copy_tensor(node, value->value, value);
  if (strstr(attribute->kind, "float")) convert_to_doubles(node, value);
  if (strstr(attribute->kind, "bool")) return convert_to_bools(value);
  return strcmp(attribute->kind, "DType") || ortlab_get_type_name(*(int64_t *)value->data);
}

bool ortlab_load_attribute(ortlab_node *node, const OrtKernelInfo *info,
                           const ortlab_attribute *attribute, ortlab_tensor *value,
                           ortlab_fault *fault) {
  const char *name = attribute->name, *kind = attribute->kind;
  if (attribute->type == ORT_OP_ATTR_STRINGS) return true; /* No exported kernel reads one. */
  OrtOpAttrType type = ortlab_read_attribute(node, info, name, value);
  if (type == ORT_OP_ATTR_UNDEFINED) {
    *value = attribute->default_value;
    return !attribute->required ||
           REJECT(fault, "attribute `%s` has no default, and is not given", name);
  }
  OrtValue *tensor = value->value;
  bool is_valid = convert_attribute(node, attribute, type, value);
  if (tensor) api->ReleaseValue(tensor);
  if (!is_valid) return REJECT(fault, "attribute `%s` must be %s", name, kind);
  if (strcmp(kind, "str")) return true;
  if (memchr(value->data, 0, value->size))
    return REJECT(fault, "attribute `%s` contains a NUL; declare it as bytes", name);
  char **text = ortlab_node_calloc(node, 1, sizeof *text);
  *text = value->data;
  *value = (ortlab_tensor){text, value->shape, .size = 1, .type = TYPE(STRING)};
  return true;
}
