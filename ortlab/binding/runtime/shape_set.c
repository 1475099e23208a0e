/* Which calls of an unchecked kernel run with guard pages: the first on each set of input shapes.

   A guarded run copies every tensor, and a growing sequence length makes every shape new. So after
   EXACT_BUDGET_BYTES, shapes are compared by class: two sizes are in one class if they have the
   same bit length and the same remainder modulo 64, on which the tail of a blocked loop depends. */
#include "internal.h"

enum {
  EXACT_BUDGET_BYTES = 256 << 20,
  RUN_OVERHEAD_BYTES = 128 << 10, /* Leaves at least half of MAX_ENTRIES for classes. */
  MAX_ENTRIES = ORTLAB_SHAPE_SLOTS / 2,
};

static uint64_t hash_shapes(const ortlab_call *call, bool by_class) {
  uint64_t hash = mix_hash(call->plan->shape_seed, by_class);
  for (int64_t index = 0; index < call->node->input_count; index++) {
    const ortlab_tensor *input = &call->tensors[index];
    hash = mix_hash(hash, input->rank);
    for (int64_t axis = 0; axis < input->rank; axis++) {
      uint64_t size = input->shape[axis];
      hash = mix_hash(hash, by_class ? __builtin_clzll(size | 1) * 64u + size % 64 : size);
    }
  }
  return hash ?: 1;
}

/* The slot that holds `hash`, or else the empty one that would. */
static int64_t find_slot(const ortlab_shape_set *set, uint64_t hash) {
  for (int64_t slot = hash % ORTLAB_SHAPE_SLOTS;; slot = (slot + 1) % ORTLAB_SHAPE_SLOTS) {
    uint64_t entry = LOAD(set->slots[slot]);
    if (!entry || entry == hash) return slot;
  }
}

bool ortlab_is_new_shape(const ortlab_shape_set *set, const ortlab_call *call) {
  uint64_t hash = hash_shapes(call, LOAD(set->guarded_bytes) >= EXACT_BUDGET_BYTES);
  return LOAD(set->slots[find_slot(set, hash)]) != hash && LOAD(set->count) < MAX_ENTRIES;
}

/* If a concurrent call takes the slot, this shape is only guarded once more. */
static void insert_hash(ortlab_shape_set *set, uint64_t hash) {
  if (__sync_bool_compare_and_swap(&set->slots[find_slot(set, hash)], 0, hash)) ADD(set->count, 1);
}

void ortlab_record_shape(ortlab_shape_set *set, const ortlab_call *call) {
  int64_t bytes = RUN_OVERHEAD_BYTES;
  bool has_empty_input = false, has_output = false;
  for (int64_t operand = 0; operand < call->node->operand_count; operand++) {
    const ortlab_tensor *tensor = &call->tensors[operand];
    if (!tensor->value) continue;
    bytes += ortlab_get_staged_bytes(call, tensor);
    if (operand < call->node->input_count)
      has_empty_input |= !tensor->size;
    else
      has_output |= tensor->size > 0;
  }
  /* Outputs that the data left empty did not test the kernel's writes. */
  if (!has_output && !has_empty_input) return;
  insert_hash(set, hash_shapes(call, true));
  if (ADD(set->guarded_bytes, bytes) < EXACT_BUDGET_BYTES)
    insert_hash(set, hash_shapes(call, false));
}
