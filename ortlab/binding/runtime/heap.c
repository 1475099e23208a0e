/* The kernels' allocator. A kernel can be aborted at any point, write out of bounds or free twice;
   with malloc each of these would deadlock or corrupt the process. Block sizes are powers of two,
   and each thread has its own free lists. A live block is on its context's list, from which it is
   reclaimed when the batch ends. */
#include "internal.h"

enum { HEADER = 64, SMALLEST_CLASS = 7, SLAB_CLASS = 18, LARGEST_KEPT_CLASS = 26 };
static const uint64_t LIVE = 0x6f72746c61622b31, FREED = 0x6f72746c61622d30,
                      CANARY = 0xc0de5afec0de5afe;

typedef struct ortlab_block {
  uint64_t state; /* First, so that an overrun corrupts it before the links. */
  struct ortlab_block *next, **link;
  ortlab_context *owner;
  size_t size;
  int size_class;
} block;

static bool has_state(const block *header, uint64_t state) {
  return header->state == (state ^ (uintptr_t)header);
}
static void set_state(block *header, uint64_t state) { header->state = state ^ (uintptr_t)header; }
static block *get_header(void *data) { return (block *)((char *)data - HEADER); }

static void push_free_block(ortlab_thread *thread, block *header, int size_class) {
  if (size_class > LARGEST_KEPT_CLASS) return (void)munmap(header, 1ull << size_class);
  set_state(header, FREED);
  header->next = thread->free_lists[size_class];
  thread->free_lists[size_class] = header;
}

static block *pop_free_block(ortlab_thread *thread, int size_class) {
  block *header = thread->free_lists[size_class];
  if (header && has_state(header, FREED))
    return thread->free_lists[size_class] = header->next, header;
  thread->free_lists[size_class] = NULL;
  size_t size = 1ull << size_class, slab = MAX(size, 1ull << SLAB_CLASS);
  char *map = mmap(NULL, slab, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (map == MAP_FAILED) return NULL;
  for (size_t offset = slab - size; offset; offset -= size)
    push_free_block(thread, (block *)(map + offset), size_class);
  return (block *)map;
}

void *ortlab_allocate(size_t size) {
  if (size >> (ORTLAB_SIZE_CLASSES - 2)) return NULL;
  ortlab_thread *thread = ortlab_get_thread();
  int size_class = MAX(SMALLEST_CLASS, 64 - __builtin_clzll(HEADER + size + sizeof CANARY - 1));
  block *header = pop_free_block(thread, size_class);
  if (!header) return NULL;
  ortlab_context *owner = thread->guard ? thread->guard->context : NULL;
  if (owner && owner->call->plan->keeps_heap) owner = NULL;
  *header = (block){.owner = owner, .size = size, .size_class = size_class};
  set_state(header, LIVE);
  memcpy((char *)header + HEADER + size, &CANARY, sizeof CANARY);
  if (owner) {
    LOCK(owner->locked); /* The tasks of a parallel_for share their kernel's list. */
    header->link = &owner->blocks;
    if ((header->next = owner->blocks)) header->next->link = &header->next;
    owner->blocks = header;
    UNLOCK(owner->locked);
  }
  return (char *)header + HEADER;
}

static bool is_tensor_memory(const ortlab_call *call, const char *data) {
  for (int64_t index = 0; index < call->node->operand_count; index++) {
    const ortlab_tensor *tensor = &call->tensors[index];
    const char *begin = tensor->data;
    /* The stored size is a lower bound: a staged copy may be longer. */
    if (data >= begin && data < begin + ortlab_get_stored_bytes(tensor->type, tensor->size))
      return true;
  }
  return false;
}

/* NULL for memory that came from malloc, such as strdup's. */
static block *validate_header(void *data) {
  const ortlab_guard *guard = ortlab_get_thread()->guard;
  if (guard && is_tensor_memory(guard->context->call, data))
    ortlab_error("free of a tensor's memory");
  block *header = get_header(data);
  if (has_state(header, FREED)) ortlab_error("double free");
  if (!has_state(header, LIVE)) return NULL;
  if (memcmp((char *)data + header->size, &CANARY, sizeof CANARY))
    ortlab_report_crash("an overrun: the kernel wrote past the end of a buffer");
  return header;
}

void ortlab_release(void *data) {
  if (!data) return;
  block *header = validate_header(data);
  if (!header) return free(data);
  if (header->owner) {
    LOCK(header->owner->locked);
    if ((*header->link = header->next)) header->next->link = header->link;
    UNLOCK(header->owner->locked);
  }
  push_free_block(ortlab_get_thread(), header, header->size_class);
}

void *ortlab_reallocate(void *data, size_t size) {
  block *header = data ? validate_header(data) : NULL;
  if (data && !header) return realloc(data, size);
  void *new_data = ortlab_allocate(size);
  if (!new_data || !header) return new_data;
  memcpy(new_data, data, MIN(size, header->size));
  ortlab_release(data);
  return new_data;
}

void ortlab_reclaim_blocks(ortlab_context *context) {
  for (block *header; (header = context->blocks) && has_state(header, LIVE);) {
    context->blocks = header->next;
    push_free_block(ortlab_get_thread(), header, header->size_class);
  }
}
