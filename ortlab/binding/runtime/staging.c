/* Staged copies of whole tensors: converted to the compute type, or between guard pages. */
#include "internal.h"

enum { GUARD_BYTES = 1 << 20, PADDING_BYTE = 0xa5 };

bool ortlab_is_widened(const ortlab_call *call, const ortlab_tensor *tensor) {
  return call->plan->widened >> tensor->type & 1;
}

int64_t ortlab_get_staged_bytes(const ortlab_call *call, const ortlab_tensor *tensor) {
  if (ortlab_is_widened(call, tensor)) return tensor->size * ortlab_get_compute_width(tensor->type);
  return ortlab_get_stored_bytes(tensor->type, tensor->size);
}

typedef struct page_layout {
  int64_t bytes, span, offset; /* `span` bytes are accessible; the data starts at `offset`. */
} page_layout;

static page_layout get_page_layout(const ortlab_call *call, const ortlab_tensor *tensor) {
  int64_t bytes = ortlab_get_staged_bytes(call, tensor), page = getpagesize();
  int64_t span = (bytes + page - 1) / page * page;
  return (page_layout){bytes, span, call->guard_side == ORTLAB_GUARD_END ? span - bytes : 0};
}

static char *map_guarded(page_layout layout) {
  size_t size = layout.span + 2 * GUARD_BYTES;
  char *map = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (map == MAP_FAILED) return NULL;
  char *begin = map + GUARD_BYTES;
  /* qemu-user rejects a length of 0. */
  if (layout.span && mprotect(begin, layout.span, PROT_READ | PROT_WRITE))
    return munmap(map, size), NULL;
  memset(begin + (layout.offset ? 0 : layout.bytes), PADDING_BYTE, layout.span - layout.bytes);
  return begin + layout.offset;
}

/* IOBinding can bind any two views of one array. */
bool ortlab_buffers_overlap(const ortlab_tensor *first, const ortlab_tensor *second) {
  uintptr_t a = (uintptr_t)first->origin, b = (uintptr_t)second->origin;
  const ortlab_tensor *lower = a <= b ? first : second;
  uintptr_t lower_bytes = ortlab_get_stored_bytes(lower->type, lower->size);
  return MAX(a, b) - MIN(a, b) < lower_bytes && first->size && second->size;
}

static bool overlaps_output(const ortlab_call *call, const ortlab_tensor *input) {
  const ortlab_node *node = call->node;
  for (int64_t operand = node->input_count; operand < node->operand_count; operand++)
    if (ortlab_buffers_overlap(&call->tensors[operand], input) && node->ports[operand]->alias < 0)
      return true;
  return false;
}

static bool needs_staging(const ortlab_call *call, int64_t operand) {
  const ortlab_tensor *tensor = &call->tensors[operand];
  if (ON_GPU(call, operand) || call->node->ports[operand]->alias >= 0) return false;
  if (!tensor->value || tensor->data != tensor->origin) return false;
  if (call->guard_side || (tensor->size && ortlab_is_widened(call, tensor))) return true;
  if (!tensor->size || tensor->type == TYPE(STRING)) return false;
  /* Feeds are not copied, and NumPy lets them be misaligned. */
  if ((uintptr_t)tensor->origin & (ortlab_get_stored_bytes(tensor->type, 1) - 1)) return true;
  return operand < call->node->input_count && call->plan->native && overlaps_output(call, tensor);
}

char *ortlab_allocate_copy(const ortlab_call *call, const ortlab_tensor *tensor) {
  page_layout layout = get_page_layout(call, tensor);
  return call->guard_side ? map_guarded(layout) : aligned_alloc(64, (layout.bytes + 63) & ~63);
}

static bool stage_tensor(ortlab_call *call, int64_t operand) {
  ortlab_tensor *tensor = &call->tensors[operand];
  page_layout layout = get_page_layout(call, tensor);
  char *data = ortlab_allocate_copy(call, tensor);
  if (!data) return REJECT(&call->fault, "out of memory");
  tensor->data = data;
  call->staged = true;
  if (operand >= call->node->input_count) {
    if (call->guard_side) memset(data, call->plan->guard_config->fill, layout.bytes);
    return true;
  }
  if (ortlab_is_widened(call, tensor))
    ortlab_widen(tensor->type, data, tensor->origin, tensor->size);
  else if (layout.bytes)
    memcpy(data, tensor->origin, layout.bytes);
  if (call->guard_side) mprotect(data - layout.offset, layout.span, PROT_READ);
  return true;
}

/* Does nothing when the kernel can use ONNX Runtime's buffer as it is. */
bool ortlab_stage_operand(ortlab_call *call, int64_t operand) {
  return !needs_staging(call, operand) || stage_tensor(call, operand);
}

/* For an output that a running kernel allocates, when it is too late to copy the inputs. */
bool ortlab_stage_if_overlapping(ortlab_call *call, int64_t output_operand) {
  const ortlab_tensor *output = &call->tensors[output_operand];
  if (!call->plan->native || call->node->gpu || output->data != output->origin) return true;
  for (int64_t index = 0; index < call->node->input_count; index++)
    if (ortlab_buffers_overlap(&call->tensors[index], output))
      return stage_tensor(call, output_operand);
  return true;
}

/* Stages each input that `output` overlaps first. A staged `source` is read from its copy, since
   an earlier alias may have overwritten its buffer. */
bool ortlab_copy_to_alias(ortlab_call *call, const ortlab_tensor *source, ortlab_tensor *output) {
  for (int64_t index = 0; index < call->node->input_count; index++) {
    const ortlab_tensor *input = &call->tensors[index];
    if (input->data == input->origin && ortlab_buffers_overlap(input, output) &&
        !stage_tensor(call, index))
      return false;
  }
  if (source->data != source->origin && ortlab_is_widened(call, source))
    ortlab_narrow(source->type, output->origin, source->data, source->size);
  else
    memcpy(output->origin, source->data, ortlab_get_stored_bytes(source->type, source->size));
  return true;
}

bool ortlab_describe_address(const ortlab_call *call, const char *address, char *text) {
  const ortlab_node *node = call->node;
  for (int64_t operand = 0; call->guard_side && operand < node->operand_count; operand++) {
    const ortlab_tensor *tensor = &call->tensors[operand];
    if (ON_GPU(call, operand)) continue;
    page_layout layout = get_page_layout(call, tensor);
    int64_t offset = address - (const char *)tensor->data,
            width = ortlab_get_compute_width(tensor->type);
    if (tensor->data == tensor->origin || offset < -layout.offset - GUARD_BYTES ||
        offset >= layout.span - layout.offset + GUARD_BYTES)
      continue;
    int64_t element = offset / width - (offset % width < 0);
    const char *format =
        offset >= 0 && offset < layout.bytes
            ? "a write to element %" PRId64 " of the input `%s`, which is read-only"
            : "an overrun: element %" PRId64 " of `%s` is out of bounds, as it has %" PRId64;
    snprintf(text, ORTLAB_MAX_TEXT, format, element, node->ports[operand]->name, tensor->size);
    return true;
  }
  return false;
}

/* Only one end is adjacent to a guard page. A write past the other end changes the padding. */
static void check_padding(ortlab_call *call, const char *data, page_layout layout) {
  for (int64_t distance = 0; distance < layout.span - layout.bytes; distance++) {
    const char *address = layout.offset ? data - 1 - distance : data + layout.bytes + distance;
    char text[ORTLAB_MAX_TEXT];
    if (*address != (char)PADDING_BYTE && ortlab_describe_address(call, address, text))
      return (void)ortlab_set_fault(&call->fault, ORTLAB_RAISED, "%s", text);
  }
}

void ortlab_free_copy(const ortlab_call *call, const ortlab_tensor *tensor, char *data) {
  page_layout layout = get_page_layout(call, tensor);
  if (!call->guard_side) return aligned_free(data);
  munmap(data - layout.offset - GUARD_BYTES, layout.span + 2 * GUARD_BYTES);
}

void ortlab_unstage_operands(ortlab_call *call) {
  const ortlab_node *node = call->node;
  for (int64_t operand = 0; operand < node->operand_count; operand++) {
    ortlab_tensor *tensor = &call->tensors[operand];
    if (tensor->data == tensor->origin || ON_GPU(call, operand)) continue;
    page_layout layout = get_page_layout(call, tensor);
    if (operand >= node->input_count && !FAILED(call)) {
      if (call->guard_side) check_padding(call, tensor->data, layout);
      if (ortlab_is_widened(call, tensor))
        ortlab_narrow(tensor->type, tensor->origin, tensor->data, tensor->size);
      else if (layout.bytes)
        memcpy(tensor->origin, tensor->data, layout.bytes);
    }
    ortlab_free_copy(call, tensor, tensor->data);
    tensor->data = tensor->origin;
  }
}
