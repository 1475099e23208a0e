/* The descriptors of an exported library, the runtime's host without Python. `ortlab.export`
   generates them. */
#pragma once
#include "internal.h"

enum { ORTLAB_MAX_LEVELS = 6 };

/* A bit mask of a port's allowed types. Ports with the same `family` have one type; -1 is none. */
typedef struct ortlab_type_constraint {
  const char *spelling;
  uint64_t allowed;
  int64_t family;
} ortlab_type_constraint;

typedef struct ortlab_attribute {
  const char *name;
  const char *kind; /* As a signature spells it. */
  OrtOpAttrType type;
  bool required;
  ortlab_tensor default_value;
} ortlab_attribute;

/* The text for a Python source line (by `location_id`), or for an exception that numba pickled. */
typedef struct ortlab_diagnostic {
  const char *text;
  int64_t location_id;
  const char *pickle;
  int64_t pickle_size;
} ortlab_diagnostic;

/* One specialization of a kernel, compiled for each CPU level. */
typedef struct ortlab_build {
  const char *key;        /* See build_key.c. */
  bool has_float32_lists; /* Otherwise float64. */
  ortlab_plan plan;
  const int64_t *output_ranks; /* Where not -1, the shape function must give these. Or NULL. */
  ortlab_kernel code[ORTLAB_MAX_LEVELS], setup_code[ORTLAB_MAX_LEVELS], shape_code;
} ortlab_build;

/* A compiled `setup` or shape function. Each build has its own code for it. */
typedef struct ortlab_host_function {
  const char *name; /* With its role, for messages. NULL if there is no such function. */
  int64_t diagnostic_count;
  const ortlab_diagnostic *diagnostics;
} ortlab_host_function;

typedef struct ortlab_exported_kernel {
  const char *name;
  const ortlab_dependence *dependences;
  int64_t build_count, diagnostic_count;
  const ortlab_build *builds;
  const ortlab_diagnostic *diagnostics;
  ortlab_host_function setup, shape_function;
  const bool *setup_inputs; /* For each input port, whether `setup` takes it. */
} ortlab_exported_kernel;

typedef struct ortlab_exported_op {
  ortlab_op op;
  const char *domain;
  const ortlab_type_constraint *type_constraints;
  int64_t attribute_count, kernel_count, overload_count;
  const ortlab_attribute *attributes;
  const ortlab_exported_kernel *kernels; /* Tuned for size ranges, then one for any size. */
  const ortlab_exported_kernel *gpu_kernel;
  ortlab_overload *overloads;
  bool has_host_functions;
} ortlab_exported_op;

/* The tensors that a host function has returned. */
typedef struct ortlab_results {
  int64_t count;
  ortlab_tensor *tensors;
} ortlab_results;

/* The result of a `setup` whose inputs are constant. The first call computes it. */
typedef struct ortlab_shared_state {
  bool is_ready;
  ortlab_results results;
} ortlab_shared_state;

typedef struct ortlab_kernel_plan {
  ortlab_plan plan;
  const ortlab_exported_kernel *kernel;
  const ortlab_build *build;
  ortlab_shared_state *shared_state; /* NULL if `setup` runs on every call, or there is none. */
} ortlab_kernel_plan;

/* The target of a node's `id`. */
typedef struct ortlab_node_state {
  bool has_no_build;
  ortlab_plan *plans; /* Each is an `ortlab_kernel_plan`. */
  pthread_mutex_t setup_lock;
  ortlab_tensor attributes[];
} ortlab_node_state;

static inline ortlab_node_state *ortlab_get_node_state(const ortlab_node *node) {
  return (ortlab_node_state *)node->id;
}

typedef void (*ortlab_constructor)(void);

/* A set of CPU features. C++ constructors may use them, so they run only after detection. */
typedef struct ortlab_cpu_level {
  const char *name;
  bool (*is_supported)(void);
  const ortlab_constructor *constructors, *constructors_end;
} ortlab_cpu_level;

/* A routine that kernels share, such as a matrix product. They call a stub, which jumps to the
   address in `*selected_code`. */
typedef struct ortlab_routine {
  void (**selected_code)(void), (*code[ORTLAB_MAX_LEVELS])(void);
} ortlab_routine;

/* Generated for each library. The last level that the CPU supports is selected. */
extern const ortlab_cpu_level ortlab_levels[];
extern const ortlab_exported_op ortlab_ops[];
extern const ortlab_routine *const ortlab_routines;
extern const int64_t ortlab_level_count, ortlab_op_count, ortlab_routine_count;

/* register.c */
typedef OrtStatus *(*ortlab_register_function)(OrtSessionOptions *, const OrtApiBase *);
extern int64_t ortlab_selected_level;

/* linux/ and windows/ */
/* If the library's file was replaced, loads the new one and returns its entry point. Else NULL. */
ortlab_register_function ortlab_load_replacement(void);

/* hooks.c */
extern const ortlab_host ortlab_library_hooks;

/* host_functions.c */
/* Replaces `ortlab_compute` for an op that has host functions. */
OrtStatus *ortlab_compute_node(void *node, OrtKernelContext *);
/* Sets `call->plan`. Returns false on a fault, or if no build matches the call's ranks. */
bool ortlab_prepare_call(ortlab_call *);
int ortlab_allocate_shaped_outputs(ortlab_call *);
bool ortlab_has_constant_setup_inputs(const ortlab_node *, const OrtKernelInfo *,
                                      const ortlab_exported_kernel *);
const ortlab_host_function *ortlab_get_failed_function(void);
const ortlab_kernel_plan *ortlab_get_kernel_plan(const ortlab_plan *);
void ortlab_free_results(ortlab_results *);

/* attributes.c */
bool ortlab_load_attribute(ortlab_node *, const OrtKernelInfo *, const ortlab_attribute *,
                           ortlab_tensor *value, ortlab_fault *);
