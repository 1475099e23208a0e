/* The functions of a kernel's context. Each suspends the fault guard while it is inside ONNX
   Runtime or the host, since a longjmp across their frames would leave their locks held. */
#include "internal.h"

typedef struct scratch {
  struct scratch *next;
  OrtAllocator *allocator; /* NULL on the GPU, where the node holds it. */
  void *data;
} scratch;

static ortlab_guard *suspend_guard(void) {
  ortlab_thread *thread = ortlab_get_thread();
  ortlab_guard *guard = thread->guard;
  thread->guard = NULL;
  return guard;
}

/* A NumPy kernel has no guard, and checks for the fault itself. */
static void resume_guard(ortlab_context *context, ortlab_guard *guard) {
  ortlab_get_thread()->guard = guard;
  if (guard && ortlab_should_stop(context->call)) siglongjmp(guard->jump_buffer, 1);
}

/* An alias has the content of its input. */
static void zero_output(ortlab_call *call, int64_t operand) {
  const ortlab_tensor *output = &call->tensors[operand];
  if (output->size && call->node->ports[operand]->alias < 0)
    memset(output->data, 0, ortlab_get_staged_bytes(call, output));
}

/* A kernel that calls `ctx.output` can write outside its slice, so no batch may start before the
   whole outputs are zero. Other kernels zero each slice themselves. */
void ortlab_zero_outputs(ortlab_context *context) {
  ortlab_guard *guard = suspend_guard();
  ortlab_call *call = context->call;
  int64_t first = call->node->input_count, end = call->node->operand_count;
  LOCK(call->zeroing_lock);
  for (int64_t operand = first; operand < end && !call->zeroes_outputs; operand++)
    zero_output(call, operand);
  call->zeroes_outputs = true;
  UNLOCK(call->zeroing_lock);
  for (int64_t operand = first; operand < end; operand++) {
    const ortlab_tensor *output = &call->tensors[operand];
    uintptr_t offset = (uintptr_t)context->data[operand] - (uintptr_t)output->data;
    /* Strided slices are in a buffer of the batch. */
    if (output->size && offset >= (uintptr_t)ortlab_get_staged_bytes(call, output))
      memset(context->data[operand], 0, context->steps[operand] * context->count);
  }
  resume_guard(context, guard);
}

static bool allocate_kernel_output(ortlab_call *call, int64_t index, int64_t rank,
                                   const int64_t *shape) {
  int64_t operand = call->node->input_count + index;
  bool is_new = index >= 0 && index < call->node->output_count && !call->tensors[operand].value;
  if (!ortlab_allocate_output(call, index, rank, shape)) return false;
  if (!is_new || call->node->ports[operand]->alias >= 0) return true;
  if (!ortlab_stage_if_overlapping(call, operand)) return false;
  if (call->zeroes_outputs) zero_output(call, operand);
  return true;
}

void *ortlab_output(ortlab_context *context, int64_t index, int64_t rank, const int64_t *shape) {
  int64_t copied[ORTLAB_MAX_RANK + 1]; /* Under the guard, in case `shape` is a bad pointer. */
  rank = MIN(rank, ORTLAB_MAX_RANK + 1);
  for (int64_t axis = 0; axis < rank; axis++) copied[axis] = shape[axis];
  ortlab_guard *guard = suspend_guard();
  bool is_allocated = allocate_kernel_output(context->call, index, rank, copied);
  resume_guard(context, guard);
  return is_allocated ? context->outputs[index].data : NULL;
}

void ortlab_parallel_for(ortlab_context *context, ortlab_task task, int64_t total,
                         int64_t num_batch, void *argument) {
  ortlab_guard *guard = suspend_guard();
  if (total < 0 || num_batch < 0)
    REJECT(&context->call->fault, "parallel_for was given a negative count");
  else if (total)
    ortlab_run_tasks(context, task, total, num_batch ? MIN(num_batch, total) : total, argument);
  resume_guard(context, guard);
}

static bool allocate_cpu_scratch(ortlab_call *call, scratch *block, int64_t bytes) {
  static OrtMemoryInfo *cpu;
  return (cpu || check_status(&call->fault, api->CreateCpuMemoryInfo(OrtArenaAllocator,
                                                                     OrtMemTypeDefault, &cpu))) &&
         check_status(&call->fault,
                      api->KernelContext_GetAllocator(call->ort, cpu, &block->allocator)) &&
         check_status(&call->fault, api->AllocatorAlloc(block->allocator, bytes, &block->data));
}

/* A scratch buffer belongs to the stream, so it can be freed while work on it is still queued.
   But out of memory there aborts the process, so a plain allocation is tried first. */
static bool allocate_gpu_scratch(ortlab_call *call, scratch *block, int64_t bytes) {
  OrtAllocator *gpu = call->node->gpu;
  void *probe;
  if (!check_status(&call->fault, api->AllocatorAlloc(gpu, bytes, &probe)) || !probe) return false;
  gpu->Free(gpu, probe);
  return check_status(&call->fault, api->KernelContext_GetScratchBuffer(call->ort, gpu->Info(gpu),
                                                                        bytes, &block->data));
}

static void *allocate_scratch(ortlab_context *context, int64_t bytes) {
  ortlab_call *call = context->call;
  if (bytes < 0 || bytes > INT64_MAX / 2)
    return REJECT(&call->fault, "scratch cannot have %" PRId64 " bytes", bytes), NULL;
  scratch *block = calloc(1, sizeof *block);
  if (!block) return REJECT(&call->fault, "no memory for scratch"), NULL;
  block->next = __atomic_exchange_n(&context->scratch, block, __ATOMIC_SEQ_CST);
  __auto_type allocate = call->node->gpu ? allocate_gpu_scratch : allocate_cpu_scratch;
  if (!allocate(call, block, MAX(bytes, 1)) || !block->data)
    return REJECT(&call->fault, "no memory for scratch"), NULL;
  return call->node->gpu ? block->data : memset(block->data, 0, bytes);
}

void *ortlab_scratch(ortlab_context *context, int64_t bytes) {
  ortlab_guard *guard = suspend_guard();
  void *data = allocate_scratch(context, bytes);
  resume_guard(context, guard);
  return data;
}

void ortlab_free_scratch(ortlab_context *context) {
  ortlab_guard *guard = suspend_guard();
  for (scratch *block; (block = context->scratch); free(block)) {
    OrtAllocator *allocator = block->allocator ?: context->call->node->gpu;
    context->scratch = block->next;
    if (block->data) allocator->Free(allocator, block->data);
    if (block->allocator) api->ReleaseAllocator(block->allocator);
  }
  resume_guard(context, guard);
}

struct CUstream_st *ortlab_gpu_stream(ortlab_context *context) {
  ortlab_guard *guard = suspend_guard();
  void *stream = NULL;
  check_status(&context->call->fault,
               api->KernelContext_GetGPUComputeStream(context->call->ort, &stream));
  resume_guard(context, guard);
  return stream;
}

void ortlab_log(ortlab_context *context, const char *format, ...) {
  char text[8 * ORTLAB_MAX_TEXT];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);

  ortlab_guard *guard = suspend_guard();
  ortlab_call *call = context->call;
  const OrtLogger *logger;
  if (check_status(&call->fault, api->KernelContext_GetLogger(call->ort, &logger)))
    check_status(&call->fault, api->Logger_LogMessage(logger, ORT_LOGGING_LEVEL_INFO, text,
                                                      "ortlab", 0, call->node->op->name));
  if (ortlab_hooks.log_message) ortlab_hooks.log_message(call, text);
  resume_guard(context, guard);
}
