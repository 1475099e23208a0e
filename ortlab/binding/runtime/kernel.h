/* The kernel ABI, for every source language. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define ORTLAB_PUBLIC __attribute__((visibility("default")))
#define ORTLAB_NORETURN __attribute__((noreturn))

/* A whole tensor. Attributes and setup results take this form too. */
typedef struct ortlab_tensor {
  void *data; /* In the compute type; NULL when absent or empty. */
  const int64_t *shape;
  int64_t rank;
  int64_t size;
  int64_t type; /* ONNX's code for the stored type; 0 when absent. */
  void *origin; /* ONNX Runtime's buffer; `data` may be a staged copy of it. */
  void *value;  /* The OrtValue; NULL until an output is allocated. */
} ortlab_tensor;

/* The strides of one operand along the loop axes. */
typedef struct ortlab_operand_strides {
  const int64_t *strides; /* In elements, along each axis. */
  int64_t slice;          /* Elements in one slice. */
  bool broadcast;
} ortlab_operand_strides;

/* The parameters of a CUDA kernel's wrapper, which runs the loop and the overrun checks. */
typedef struct ortlab_launch {
  int64_t rank;
  const int64_t *extents;
  const ortlab_operand_strides *operand_strides;
  int fill; /* In a guarded run, the initial byte value of outputs; else -1. */
} ortlab_launch;

/* The call record. Operands are the inputs and then the outputs. */
typedef struct ortlab_context {
  ortlab_tensor *inputs;
  ortlab_tensor *outputs;
  int64_t input_count;
  int64_t output_count;
  const int64_t *sizes; /* In the order of the signature's symbols. */
  const ortlab_tensor *attributes;
  const ortlab_tensor *state;

  /* The `count` slices of this invocation: each operand's first address, and its step in bytes. A
     slice is contiguous. So are all the slices together, if each is one element. */
  char **data;
  const int64_t *steps;
  int64_t count;

  /* With `tile=`, `count` is 1. The offset and size of the current tile, in the order of `sizes`;
     and each operand's block shape, and strides in elements. */
  const int64_t *tile_starts, *tile_extents;
  const int64_t *const *block_shapes, *const *block_strides;

  /* On the GPU, `count` is all the slices, and there are no `data` and `steps`. */
  struct CUstream_st *stream;
  const ortlab_launch *launch;

  struct ortlab_call *call;
  struct ortlab_block *blocks;
  void *scratch;
  bool locked;
} ortlab_context;

typedef void (*ortlab_kernel)(ortlab_context *);
typedef void (*ortlab_task)(int64_t index, void *argument);

/* These functions do not return on failure. */
ORTLAB_PUBLIC void *ortlab_output(ortlab_context *, int64_t index, int64_t rank,
                                  const int64_t *shape);
ORTLAB_PUBLIC void ortlab_parallel_for(ortlab_context *, ortlab_task, int64_t total,
                                       int64_t num_batch, void *argument);
ORTLAB_PUBLIC void *ortlab_scratch(ortlab_context *, int64_t bytes);
ORTLAB_PUBLIC void ortlab_free_scratch(ortlab_context *);
ORTLAB_PUBLIC struct CUstream_st *ortlab_gpu_stream(ortlab_context *);
ORTLAB_PUBLIC void ortlab_log(ortlab_context *, const char *format, ...);
ORTLAB_PUBLIC ORTLAB_NORETURN void ortlab_error(const char *format, ...);

/* For generated code. `location_id` identifies a Python source line, and `pickle` is numba's
   serialized exception. */
ORTLAB_PUBLIC ORTLAB_NORETURN void ortlab_fail(const char *message, int64_t location_id);
ORTLAB_PUBLIC ORTLAB_NORETURN void ortlab_raise(const void *pickle, int64_t size,
                                                int64_t location_id);
ORTLAB_PUBLIC void ortlab_capture_frames(void);
/* Zeroes the outputs once per call, and from then on each one that `ortlab_output` allocates. */
ORTLAB_PUBLIC void ortlab_zero_outputs(ortlab_context *);
