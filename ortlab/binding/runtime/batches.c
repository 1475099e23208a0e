/* Splits a call into batches for ONNX Runtime's thread pool, and times them. */
#include "internal.h"

enum {
  PARALLEL_NS = 5000,    /* The minimum duration for which a second thread is used. */
  BATCH_NS = 25000,      /* The minimum batch duration, beyond one batch per core. */
  BATCHES_PER_CORE = 16, /* Threads claim batches dynamically, which balances the load. */
  TIMING_INTERVAL = 64,  /* In calls. Reading the clock is a large part of a small call. */
  ROUTINE_TASK_NS = 500000, /* As BATCH_NS, for a routine. Each task repeats some of its copies. */
  ROUTINE_TASKS_PER_CORE = 4,
  ALIGNMENT = 64,
};

typedef struct job {
  ortlab_call *call;
  int64_t total, batches, grain;
  bool timed;
  int64_t busy_ns;
  const ortlab_loop *loop; /* Either the kernel's own loop... */
  ortlab_context *parent;  /* ...or a parallel_for that it called. */
  ortlab_task task;
  void *argument;
} job;

typedef struct batch {
  const job *job;
  ortlab_context *context;
  int64_t begin, end;
} batch;

static void run_range(void *argument) {
  const batch *range = argument;
  const ortlab_loop *loop = range->job->loop;
  if (loop && !loop->call->plan->output_modes)
    return ortlab_run_slices(loop, range->context, range->begin, range->end);
  if (loop && loop->call->plan->reduced_axis_count)
    return ortlab_run_partial_reductions(loop, range->context, range->begin, range->end);
  if (loop) return ortlab_run_blocks(loop, range->context, NULL, range->begin, range->end);
  for (int64_t index = range->begin; index < range->end && !FAILED(range->job->call); index++)
    range->job->task(index, range->job->argument);
}

static int64_t get_batch_boundary(const job *job, int64_t index) {
  if (index == 0 || index == job->batches) return index ? job->total : 0;
  return (int64_t)((__int128)(job->total / job->grain) * index / job->batches) * job->grain;
}

static void record_batch(const job *job, const batch *range, int64_t start, int64_t stop) {
  const ortlab_node *node = job->call->node;
  ortlab_recorder *recorder = node->recorder;
  /* For a kernel with no loop, the batches of its parallel_for are recorded instead. */
  if (!recorder || (job->loop ? job->call->split : job->call->plan->loops)) return;
  int64_t slot = ADD(recorder->count, 1);
  if (slot < recorder->capacity)
    recorder->records[slot] = (ortlab_batch_record){
        node->id, ortlab_get_thread()->id, range->begin, range->end, job->total, start, stop};
}

ortlab_context ortlab_create_context(ortlab_call *call) {
  const ortlab_node *node = call->node;
  return (ortlab_context){
      .inputs = call->tensors,
      .outputs = call->tensors + node->input_count,
      .input_count = node->actual_input_count,
      .output_count = node->actual_output_count,
      .sizes = call->sizes.symbols,
      .attributes = call->plan->attributes,
      .state = call->plan->state,
      .call = call,
  };
}

static void run_batch(void *argument, size_t index) {
  job *job = argument;
  ortlab_call *call = job->call;
  if (ortlab_should_stop(call)) return;
  ortlab_context context = ortlab_create_context(call);
  batch range = {job, job->loop ? &context : job->parent, get_batch_boundary(job, index),
                 get_batch_boundary(job, index + 1)};
  int64_t start = job->timed ? get_time_ns(CLOCK_MONOTONIC) : 0;
  ortlab_run_guarded(range.context, run_range, &range);
  if (context.blocks) ortlab_reclaim_blocks(&context);
  if (context.scratch) ortlab_free_scratch(&context);
  if (!job->timed) return;
  int64_t stop = get_time_ns(CLOCK_MONOTONIC);
  ADD(job->busy_ns, stop - start);
  record_batch(job, &range, start, stop);
}

static void run_job(job *job) {
  ortlab_call *call = job->call;
  bool takes_pool = call->has_idle_pool && job->total > 1;
  if (takes_pool) call->has_idle_pool = false;
  if (job->batches == 1)
    run_batch(job, 0);
  else
    check_status(&call->fault,
                 api->KernelContext_ParallelFor(call->ort, run_batch, job->batches, 0, job));
  if (takes_pool) call->has_idle_pool = true;
}

void ortlab_run_tasks(ortlab_context *context, ortlab_task task, int64_t total, int64_t batches,
                      void *argument) {
  ortlab_call *call = context->call;
  call->split = !call->plan->loops;
  run_job(&(job){call, total, batches, .grain = 1, .timed = call->node->recorder, .parent = context,
                 .task = task, .argument = argument});
}

/* The C API does not expose the pool size, so this uses the CPU affinity. */
static int64_t get_core_count(void) {
  static int64_t count;
  cpu_set_t allowed;
  if (!count) count = sched_getaffinity(0, sizeof allowed, &allowed) ? 8 : CPU_COUNT(&allowed);
  return count;
}

/* The number of tasks into which a shared routine should split work that takes about `ns`. */
ORTLAB_PUBLIC int64_t ortlab_count_routine_tasks(int64_t ns) {
  const ortlab_guard *guard = ortlab_get_thread()->guard;
  int64_t threads = MIN(get_core_count(), ns / PARALLEL_NS);
  if (threads < 2 || !guard || !guard->context->call->has_idle_pool) return 1;
  return threads * MAX(1, MIN(ROUTINE_TASKS_PER_CORE, ns / threads / ROUTINE_TASK_NS));
}

/* Only after `ortlab_count_routine_tasks` has returned more than 1. */
ORTLAB_PUBLIC void ortlab_run_routine_tasks(ortlab_task task, int64_t total, void *argument) {
  ortlab_parallel_for(ortlab_get_thread()->guard->context, task, total, 0, argument);
}

static int64_t select_batch_count(const ortlab_plan *plan, int64_t elements) {
  if (plan->batches) return plan->batches;
  if (!plan->timed_elements) return get_core_count() * 4;
  double ns = plan->ns_per_element * elements;
  if (ns < PARALLEL_NS) return 1;
  int64_t threads = MIN(get_core_count(), ns / (PARALLEL_NS / 2));
  return threads * (int64_t)MAX(1, MIN(BATCHES_PER_CORE, ns / threads / BATCH_NS));
}

static void run_loop(const ortlab_loop *loop, int64_t item_count) {
  ortlab_call *call = loop->call;
  ortlab_plan *plan = call->plan;
  int64_t elements = 1;
  for (int64_t index = 0; index < loop->operand_count; index++)
    elements += loop->operands[index].slice * loop->total;
  if (ortlab_hooks.before_kernel) ortlab_hooks.before_kernel();

  job job = {call, item_count, MIN(item_count, select_batch_count(plan, elements)), .grain = 1,
             .loop = loop};
  /* Whole cache lines and whole vectors for each batch. */
  if (plan->elementwise && job.total >= job.batches * ALIGNMENT * 4) job.grain = ALIGNMENT;
  /* Concurrent calls race on these estimates, which is harmless. */
  bool updates_estimate = item_count > 1 && (job.batches > 1 || elements != plan->timed_elements ||
                                             ++plan->untimed_calls % TIMING_INTERVAL == 0);
  job.timed = updates_estimate || call->node->recorder;
  call->has_idle_pool = item_count == 1 && plan->batches != 1;
  run_job(&job);
  if (!updates_estimate || FAILED(call)) return;
  plan->ns_per_element = (double)job.busy_ns / elements;
  plan->timed_elements = elements;
}

static void run_block_kernel(ortlab_loop *loop, int64_t *strides) {
  if (!ortlab_plan_blocks(loop, strides)) return;
  if (loop->call->plan->reduced_axis_count) {
    if (ortlab_begin_reduction(loop) && loop->total)
      run_loop(loop, loop->total / loop->reduced_total * loop->copy_count);
    ortlab_end_reduction(loop);
  } else if (loop->total) {
    run_loop(loop, loop->total);
  }
  ortlab_end_blocks(loop->call);
}

void ortlab_run_kernel(ortlab_call *call) {
  const ortlab_plan *plan = call->plan;
  int64_t count = call->node->operand_count;
  ortlab_operand operands[count];
  int64_t strides[count * (call->sizes.loop_rank + plan->over_count + 1)];
  int64_t split_shapes[plan->over_count ? count * ORTLAB_MAX_RANK : 1];
  ortlab_loop loop;
  loop.call = call;
  loop.operand_count = count;
  loop.operands = operands;
  loop.split_shapes = split_shapes;
  if (plan->output_modes)
    run_block_kernel(&loop, strides);
  else if (ortlab_plan_loop(&loop, strides) && loop.total)
    run_loop(&loop, loop.total);
}
