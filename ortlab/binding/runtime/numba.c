/* The allocation functions that numba's code calls, on the kernels' heap. */
#include "internal.h"

/* The layout is numba's: compiled code reads the count, the data and the size in place. */
typedef struct meminfo {
  size_t references;
  void (*destructor)(void *data, size_t size, void *destructor_info);
  void *destructor_info;
  void *data;
  size_t size;
  void *external_allocator;
} meminfo;

static void destroy_items(void *data, size_t size, void *destructor) {
  if (destructor) ((void (*)(void *, size_t, void *))destructor)(data, size, NULL);
}

static void destroy_separate(void *data, size_t size, void *destructor) {
  destroy_items(data, size, destructor);
  ortlab_release(data);
}

ORTLAB_PUBLIC void *NRT_Allocate(size_t size) { return ortlab_allocate(size); }
ORTLAB_PUBLIC void NRT_Free(void *data) { ortlab_release(data); }

ORTLAB_PUBLIC meminfo *NRT_MemInfo_alloc_dtor(size_t size, void *destructor) {
  meminfo *info = size > SIZE_MAX / 2 ? NULL : ortlab_allocate(64 + size);
  if (info) *info = (meminfo){1, destroy_items, destructor, (char *)info + 64, size, NULL};
  return info;
}

ORTLAB_PUBLIC meminfo *NRT_MemInfo_alloc(size_t size) { return NRT_MemInfo_alloc_dtor(size, NULL); }
ORTLAB_PUBLIC meminfo *NRT_MemInfo_alloc_aligned(size_t size) { return NRT_MemInfo_alloc(size); }

ORTLAB_PUBLIC void *NRT_MemInfo_varsize_alloc(meminfo *info, size_t size) {
  info->size = size;
  return info->data = ortlab_allocate(size);
}

ORTLAB_PUBLIC void *NRT_MemInfo_varsize_realloc(meminfo *info, size_t size) {
  info->size = size;
  return info->data = ortlab_reallocate(info->data, size);
}

ORTLAB_PUBLIC void NRT_MemInfo_varsize_free(meminfo *info, void *data) {
  ortlab_release(data);
  if (data == info->data) info->data = NULL;
}

ORTLAB_PUBLIC meminfo *NRT_MemInfo_new_varsize_dtor(size_t size, void *destructor) {
  meminfo *info = NRT_MemInfo_alloc_dtor(0, destructor);
  if (!info || !NRT_MemInfo_varsize_alloc(info, size)) return NULL;
  info->destructor = destroy_separate;
  return info;
}

ORTLAB_PUBLIC meminfo *NRT_MemInfo_new_varsize(size_t size) {
  return NRT_MemInfo_new_varsize_dtor(size, NULL);
}

ORTLAB_PUBLIC void NRT_MemInfo_call_dtor(meminfo *info) {
  if (info->destructor) info->destructor(info->data, info->size, info->destructor_info);
  ortlab_release(info);
}
