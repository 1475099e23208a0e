/* Declarations that are private to the runtime. */
#pragma once
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include "windows_posix.h"
#else
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#define aligned_free free
#endif

#include "runtime.h"

#define api ortlab_api
#define TYPE(name) ONNX_TENSOR_ELEMENT_DATA_TYPE_##name
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LOAD(address) __atomic_load_n(&(address), __ATOMIC_SEQ_CST)
#define ADD(address, amount) __atomic_fetch_add(&(address), amount, __ATOMIC_SEQ_CST)
#define COMPARE_EXCHANGE(target, expected, value) \
  __atomic_compare_exchange_n(&(target), &(expected), value, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)
#define LOCK(flag) while (__atomic_test_and_set(&(flag), __ATOMIC_ACQUIRE))
#define UNLOCK(flag) __atomic_clear(&(flag), __ATOMIC_RELEASE)
#define FAILED(call) (LOAD((call)->fault.kind) != ORTLAB_OK)
#define ON_GPU(call, operand) ((call)->node->gpu && !(call)->node->ports[operand]->on_host)

enum { ORTLAB_SIZE_CLASSES = 48 };

/* Releases `status`, and returns whether it reported success. */
static inline bool discard_status(OrtStatus *status) {
  if (status) api->ReleaseStatus(status);
  return !status;
}

static inline int64_t get_time_ns(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

static inline uint64_t mix_hash(uint64_t hash, uint64_t value) {
  __uint128_t product = (__uint128_t)(hash ^ value) * 0x9e3779b97f4a7c15;
  return ((uint64_t)product ^ (uint64_t)(product >> 64)) + 0x632be59bd9b4e019;
}

/* build_key.c */
/* Extends `*text`, which is NULL or from malloc. It stays unchanged if there is no memory. */
__attribute__((format(printf, 2, 3))) void ortlab_append_text(char **text, const char *format, ...);

/* cpu_features.c, on x86-64 only. The fields have LLVM's names. */
typedef struct ortlab_cpu_features {
  bool popcnt, movbe, lzcnt, bmi, bmi2, fma, f16c, avx2, avxvnni;
  bool avx512f, avx512bw, avx512cd, avx512dq, avx512vl, avx512vnni, avx512bf16;
} ortlab_cpu_features;
extern ortlab_cpu_features ortlab_cpu;

/* fault_guard.c */
typedef struct ortlab_guard {
  sigjmp_buf jump_buffer;
  ortlab_context *context;
  volatile int signal;
  void *volatile address;
  volatile int frame_count;
  void *frames[ORTLAB_MAX_FRAMES];
} ortlab_guard;

/* Per-thread state. Never freed: a new thread reuses the record of one that has exited. */
typedef struct ortlab_thread {
  struct ortlab_thread *next;
  bool in_use;
  int64_t id;
  ortlab_guard *volatile guard; /* NULL inside ONNX Runtime or the host, where longjmp is unsafe. */
  volatile int64_t epoch;       /* The epoch of the current call, or 0. */
  volatile uintptr_t code, code_begin, code_end;
  void *signal_stack;
  struct ortlab_block *free_lists[ORTLAB_SIZE_CLASSES];
} ortlab_thread;

extern ortlab_thread *ortlab_threads;
extern int64_t ortlab_epoch, ortlab_canceled_before;

ortlab_thread *ortlab_get_thread(void);
ortlab_thread *ortlab_find_thread(void);
void ortlab_run_guarded(ortlab_context *, void (*body)(void *), void *argument);
ORTLAB_NORETURN void ortlab_report_crash(const char *text);
bool ortlab_should_stop(ortlab_call *);
/* Records a fault, and returns false. */
__attribute__((cold, format(printf, 3, 4))) bool ortlab_set_fault(ortlab_fault *, int64_t kind,
                                                                  const char *format, ...);
/* The same, for a node or a call that violates the signature. */
#define REJECT(fault, ...) ortlab_set_fault(fault, ORTLAB_SIGNATURE_ERROR, __VA_ARGS__)

/* Releases `status`. If it is an error, records it in `fault` and returns false. */
static inline bool check_status(ortlab_fault *fault, OrtStatus *status) {
  if (status) REJECT(fault, "%s", api->GetErrorMessage(status));
  return discard_status(status);
}

/* shapes.c */
static inline bool is_known(int64_t size) { return size > ORTLAB_UNKNOWN; }
bool ortlab_bind_inputs(const ortlab_port *const *, const ortlab_tensor *, int64_t count,
                        ortlab_sizes *, ortlab_fault *);
bool ortlab_check_output(const ortlab_port *, const ortlab_tensor *, ortlab_sizes *,
                         ortlab_fault *);
int64_t ortlab_get_output_shape(const ortlab_port *, const ortlab_sizes *, int64_t *shape);

/* infer.c, call.c */
OrtStatus *ortlab_infer_shapes(const OrtCustomOp *, OrtShapeInferContext *);
OrtStatus *ortlab_compute(void *node, OrtKernelContext *);
OrtStatus *ortlab_create_status(const ortlab_node *, const ortlab_plan *, const ortlab_fault *);
bool ortlab_matches_call(const ortlab_plan *, const ortlab_call *);
bool ortlab_describe_value(ortlab_call *, ortlab_tensor *, OrtValue *);

/* node.c */
/* Returns zeroed memory that is freed with the node. */
void *ortlab_node_calloc(ortlab_node *, size_t count, size_t size);
void ortlab_free_node(ortlab_node *);
/* A shape attribute's name may denote an item of a list, as "strides[0]". Copies the part before
   the index to `name`, which is as long as `text`. Returns whether there is an index. */
bool ortlab_split_item_name(const char *text, char *name, int64_t *index);
/* A negative `index` counts from the end. Returns NULL if it is out of range. */
const int64_t *ortlab_find_item(const int64_t *items, int64_t count, int64_t index);

/* fallback.c */
typedef struct ortlab_fallback ortlab_fallback;
bool ortlab_check_assumptions(const ortlab_op *, const ortlab_tensor *inputs, const ortlab_sizes *);
void ortlab_run_fallback(ortlab_call *);
void ortlab_release_fallback(ortlab_fallback *);

/* convert.c */
int64_t ortlab_get_stored_bytes(int64_t type, int64_t count);
int64_t ortlab_get_compute_width(int64_t type);
void ortlab_widen(int64_t type, void *to, const void *from, int64_t count);
void ortlab_narrow(int64_t type, void *to, const void *from, int64_t count);

/* staging.c */
bool ortlab_is_widened(const ortlab_call *, const ortlab_tensor *);
int64_t ortlab_get_staged_bytes(const ortlab_call *, const ortlab_tensor *);
bool ortlab_buffers_overlap(const ortlab_tensor *, const ortlab_tensor *);
bool ortlab_stage_operand(ortlab_call *, int64_t operand);
bool ortlab_stage_if_overlapping(ortlab_call *, int64_t output_operand);
bool ortlab_copy_to_alias(ortlab_call *, const ortlab_tensor *source, ortlab_tensor *output);
/* Uninitialized memory for a copy of a tensor in its compute type; guarded if the call is. */
char *ortlab_allocate_copy(const ortlab_call *, const ortlab_tensor *);
void ortlab_free_copy(const ortlab_call *, const ortlab_tensor *, char *data);
void ortlab_unstage_operands(ortlab_call *);
bool ortlab_describe_address(const ortlab_call *, const char *address, char *text);

/* shape_set.c */
bool ortlab_is_new_shape(const ortlab_shape_set *, const ortlab_call *);
void ortlab_record_shape(ortlab_shape_set *, const ortlab_call *);

/* loop.c */
typedef struct ortlab_operand {
  enum { ORTLAB_DIRECT, ORTLAB_CONVERTED, ORTLAB_GATHERED } access;
  const ortlab_tensor *tensor;
  int64_t *strides;   /* In elements, along each loop axis. */
  int64_t slice;      /* Elements in one slice. */
  int64_t width;      /* Bytes in one element of `tensor->data`. */
  uint64_t core_axes; /* A bit for each axis of the tensor that a slice spans. */
  bool packed;        /* Each slice is contiguous. */
  bool linear;        /* And each follows the one before. */
  const int64_t *shape; /* The tensor's, with each product divided by its `over=` factors. */
} ortlab_operand;

typedef struct ortlab_loop {
  ortlab_call *call;
  int64_t rank, total;
  int64_t extents[ORTLAB_MAX_RANK + ORTLAB_MAX_SYMBOLS];
  int64_t operand_count;
  ortlab_operand *operands;
  int64_t *split_shapes; /* With `over=` on the CPU, ORTLAB_MAX_RANK elements for each operand. */
  int64_t block;     /* The buffers' capacity, in slices. */
  bool crosses_rows; /* No operand needs a block to stay within the innermost axis. */
  bool is_flat;      /* One axis, and direct access to every operand. */
  int64_t tiled_axis_count;
  int64_t reduced_total; /* The product of the reduced axes' extents. */
  int64_t copy_count;
  char **copies; /* For each copy of the reduced outputs, a pointer for each operand. */
} ortlab_loop;

/* `strides` has `rank + 1` elements for each operand. */
void ortlab_measure_loop(ortlab_loop *, int64_t *strides);
/* Computes the strides, and selects each operand's access mode. */
bool ortlab_plan_loop(ortlab_loop *, int64_t *strides);
void ortlab_run_slices(const ortlab_loop *, ortlab_context *, int64_t begin, int64_t end);

/* Returns 0 unless the dimension is tiled. */
int64_t ortlab_get_tile_size(const ortlab_plan *, const ortlab_dim *);
char *ortlab_get_address(const ortlab_loop *, const ortlab_operand *, const int64_t *position);
void ortlab_advance_position(const ortlab_loop *, int64_t *position, int64_t count);
/* Moves `count` elements, `step` apart in the tensor, to or from the buffer, which it advances. */
void ortlab_transfer_elements(const ortlab_operand *, bool is_input, char **buffer, char *address,
                              int64_t step, int64_t count);

/* blocks.c */
static inline const ortlab_output_mode *ortlab_get_output_mode(const ortlab_call *call,
                                                               int64_t operand) {
  int64_t last_port = call->plan->output_mode_count - 1; /* It may be variadic. */
  return &call->plan->output_modes[MIN(operand - call->node->input_count, last_port)];
}
bool ortlab_is_mutated_input(const ortlab_call *, int64_t operand);
/* As `ortlab_plan_loop`. It also copies each mutated input to its output. */
bool ortlab_plan_blocks(ortlab_loop *, int64_t *strides);
/* Must follow a successful `ortlab_plan_blocks`. */
void ortlab_end_blocks(ortlab_call *);
/* A pointer in `copies` that is not NULL replaces the data of that operand. */
void ortlab_run_blocks(const ortlab_loop *, ortlab_context *, char *const *copies, int64_t begin,
                       int64_t end);

/* reductions.c */
/* Allocates the copies and fills them with the identity. Even a failed reduction must be ended. */
bool ortlab_begin_reduction(ortlab_loop *);
/* There are `copy_count` items for each position on the axes that are not reduced. */
void ortlab_run_partial_reductions(const ortlab_loop *, ortlab_context *, int64_t begin,
                                   int64_t end);
void ortlab_end_reduction(ortlab_loop *);

/* gpu.c */
void ortlab_run_on_gpu(ortlab_call *);

/* batches.c */
ortlab_context ortlab_create_context(ortlab_call *);
void ortlab_run_kernel(ortlab_call *);
void ortlab_run_tasks(ortlab_context *, ortlab_task, int64_t total, int64_t batches, void *);

/* heap.c */
void *ortlab_allocate(size_t);
void *ortlab_reallocate(void *, size_t);
void ortlab_release(void *);
void ortlab_reclaim_blocks(ortlab_context *);
