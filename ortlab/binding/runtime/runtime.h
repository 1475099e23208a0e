/* The descriptors that a host (Python, or an exported library) fills in, and the callbacks that it
   implements. cffi parses this file, so it has no macros. */
#pragma once
#include "kernel.h"
#include "ort_abi.h"

enum { ORTLAB_MAX_RANK = 32, ORTLAB_MAX_SYMBOLS = 64, ORTLAB_MAX_STEPS = 64 };
enum { ORTLAB_MAX_FRAMES = 24, ORTLAB_MAX_TEXT = 512, ORTLAB_MAX_MAPS = 64 };

/* The signature */

enum {
  ORTLAB_CONSTANT,
  ORTLAB_SYMBOL,
  ORTLAB_ADD,
  ORTLAB_SUBTRACT,
  ORTLAB_MULTIPLY,
  ORTLAB_DIVIDE,
  ORTLAB_MODULO,
  ORTLAB_MIN,
  ORTLAB_MAX
};

typedef struct ortlab_step {
  int64_t opcode;
  int64_t argument;
} ortlab_step;

typedef struct ortlab_dim {
  const char *text;
  int64_t symbol; /* The symbol index if the dimension is a single name; else -1. */
  int64_t step_count;
  const ortlab_step *steps; /* In postfix order. */
} ortlab_dim;

typedef struct ortlab_port {
  const char *name;
  const char *text;
  bool optional, variadic, is_mixed, on_host, loops, has_unknown_rank, has_dynamic_shape;
  int64_t min_arity;
  int64_t type_input;     /* For an output: the input whose type it has, or -1. */
  int64_t type_attribute; /* Or the shape attribute that sets its type, or -1. */
  int64_t alias;          /* The input of which an output is a view, or -1. */
  int64_t rank;
  const ortlab_dim *dims;
} ortlab_port;

/* An int attribute that decides a size or a type. */
typedef struct ortlab_shape_attribute {
  const char *name;
  int64_t symbol;
  bool has_default;
  int64_t default_value;
} ortlab_shape_attribute;

/* Pairs of an input and an output that may, or must, share memory. */
typedef struct ortlab_map {
  size_t count;
  const int *input_indices, *output_indices;
} ortlab_map;

typedef struct ortlab_op {
  int64_t id;
  const char *name;
  int64_t version;
  int64_t input_count, output_count, shape_attribute_count, symbol_count;
  const ortlab_port *inputs;
  const ortlab_port *outputs;
  const ortlab_shape_attribute *shape_attributes;
  ortlab_map inplace_map, alias_map;
  bool has_shape_function; /* The host computes the dynamic output shapes. */
  uint64_t generation;     /* A plan with another generation is stale. */

  /* For a fused op, else NULL: the ONNX model that runs when a call's shapes do not fit the
     signature or the two arrays below. Its inputs and then outputs are operand0, operand1, ... */
  const uint8_t *fallback_model;
  int64_t fallback_model_size;
  const int64_t *assumed_ranks;  /* Of each input, or NULL for any. */
  const uint64_t *shape_sources; /* For each output, a bit mask of the inputs that shape it. */
  const int64_t *broadcast_targets; /* For each size, another that it must equal unless it is 1. */
} ortlab_op;

/* An op for one provider and one combination of types. ONNX Runtime keeps its address, so it is
   never freed. */
typedef struct ortlab_overload {
  OrtCustomOp base;
  const ortlab_op *op;
  const char *name;     /* Overrides `op->name`, or NULL. */
  const int64_t *types; /* For each input and then each output; 0 is any. */
  bool on_gpu;
} ortlab_overload;

/* Nodes and calls */

/* Which end of each tensor is adjacent to a guard page. */
enum { ORTLAB_UNGUARDED, ORTLAB_GUARD_END, ORTLAB_GUARD_START };

enum { ORTLAB_SHAPE_SLOTS = 16384 };

/* The hashes of the input shapes on which a build has passed a guarded run. */
typedef struct ortlab_shape_set {
  int64_t count;
  int64_t guarded_bytes;
  uint64_t slots[ORTLAB_SHAPE_SLOTS]; /* Open addressing; 0 is an empty slot. */
} ortlab_shape_set;

typedef struct ortlab_guard_config {
  int64_t side;
  uint8_t fill;             /* The initial byte value of the outputs. */
  ortlab_shape_set *passed; /* Shapes that need no guard pages, or NULL to guard every call. */
} ortlab_guard_config;

enum {
  ORTLAB_REDUCE_NONE,
  ORTLAB_REDUCE_SUM,
  ORTLAB_REDUCE_PROD,
  ORTLAB_REDUCE_MIN,
  ORTLAB_REDUCE_MAX
};

typedef struct ortlab_output_mode {
  int64_t reduction;
  int64_t source; /* The input whose values the output starts with, or -1. */
} ortlab_output_mode;

/* How one node runs: a kernel built for its types, with its attributes. */
typedef struct ortlab_plan {
  struct ortlab_plan *next;
  uint64_t generation;
  int64_t min_elements, max_elements; /* Valid for inputs of this total size... */
  const int64_t *ranks;               /* ...and, where not -1, of these ranks. */

  ortlab_kernel kernel;
  const ortlab_tensor *attributes;
  const ortlab_tensor *state;
  uint64_t widened; /* A bit for each stored type that is converted to its compute type. */
  bool native;      /* Machine code, to be guarded. */
  bool loops;       /* It takes slices, not whole tensors... */
  bool elementwise; /* ...each of one element. */
  bool accesses_full_tensors; /* It may access tensors outside its slice. */
  bool keeps_heap;            /* Its allocations may outlive the call. */
  int64_t over_count;
  const int64_t *over;        /* The symbols of the `over=` and `tile=` axes... */
  const int64_t *tile_sizes;  /* ...with 0 for the former... */
  int64_t reduced_axis_count; /* ...of which an output may lack this many, at the end. */
  int64_t output_mode_count;  /* One for each output port of a block kernel; else 0. */
  const ortlab_output_mode *output_modes;
  ortlab_guard_config *guard_config;
  uint64_t shape_seed; /* A hash of the integer attributes, which can decide output shapes. */
  int64_t batches;     /* Or 0, to follow the measured cost. */

  double ns_per_element;
  int64_t timed_elements;
  int64_t untimed_calls;
} ortlab_plan;

typedef struct ortlab_batch_record {
  int64_t node, thread, begin, end, total, start_ns, stop_ns;
} ortlab_batch_record;

typedef struct ortlab_recorder {
  int64_t capacity;
  int64_t count; /* Exceeds `capacity` by the number of dropped records. */
  ortlab_batch_record *records;
} ortlab_recorder;

typedef struct ortlab_node {
  const ortlab_op *op;
  int64_t id;
  const char *name, *output_name; /* The second is that of the first present output. */
  int64_t actual_input_count, actual_output_count; /* As ONNX Runtime counts them. */
  int64_t input_count, output_count; /* Including omitted trailing optional operands. */
  int64_t operand_count;
  const ortlab_port **ports; /* These two have an item for each operand. */
  int64_t *types;
  int64_t sizes[ORTLAB_MAX_SYMBOLS]; /* The symbol values that attributes bind. */
  OrtAllocator *gpu;                 /* The CUDA provider's, if that runs the node; else NULL. */
  ortlab_recorder *recorder;
  ortlab_plan *plans;
  int64_t running;
  struct ortlab_fallback *fallback; /* The session of `op->fallback_model`, once it is needed. */
  struct ortlab_allocation *allocations;
} ortlab_node;

enum {
  ORTLAB_OK,
  ORTLAB_SIGNATURE_ERROR,
  ORTLAB_RAISED,
  ORTLAB_CRASHED,
  ORTLAB_INTERRUPTED,
  ORTLAB_HOST_ERROR
};

typedef struct ortlab_fault {
  int64_t kind;
  char text[ORTLAB_MAX_TEXT];
  int64_t location_id;
  const void *pickle;
  int64_t pickle_size;
  int64_t frame_count;
  void *frames[ORTLAB_MAX_FRAMES];
} ortlab_fault;

/* The loop shape and the symbol values that the input shapes bind. */
typedef struct ortlab_sizes {
  int64_t loop_rank;
  int64_t loop_shape[ORTLAB_MAX_RANK];
  int64_t symbols[ORTLAB_MAX_SYMBOLS];
} ortlab_sizes;

typedef struct ortlab_call {
  ortlab_node *node;
  ortlab_plan *plan;
  OrtKernelContext *ort;
  ortlab_tensor *tensors;
  int64_t element_count; /* In all the inputs. */
  int64_t epoch;         /* The value of `ortlab_epoch` at the start of the call. */
  int64_t guard_side;
  bool staged, split;
  bool has_idle_pool; /* The kernel runs as one slice or block, and has started no tasks. */
  bool zeroes_outputs, zeroing_lock; /* See `ortlab_zero_outputs`. */
  ortlab_sizes sizes;
  ortlab_fault fault;
} ortlab_call;

/* Shape inference. A size that is not a number is ORTLAB_UNKNOWN, or below it if it is named. */
typedef struct ortlab_inference {
  OrtShapeInferContext *ort;
  int64_t input_count;
  ortlab_tensor *inputs; /* A rank of -1 is unknown. */
  int64_t name_count;
  const char **names;
} ortlab_inference;

/* How much of an operand or an attribute a compiled kernel is specialized on. */
typedef enum ortlab_dependence {
  ORTLAB_NOTHING,
  ORTLAB_OPERAND,
  ORTLAB_PRESENCE,
  ORTLAB_VALUE,
  ORTLAB_ELEMENT,
  ORTLAB_ELEMENT_AND_RANK
} ortlab_dependence;

typedef struct ortlab_key_field {
  const char *name;
  ortlab_dependence dependence;
  int64_t type, rank; /* `type` is 0 if absent. For a DType attribute, it is the value. */
  const char *text;   /* The value of a str attribute, else NULL. */
} ortlab_key_field;

/* Hooks that return an int return non-zero on failure. */
typedef struct ortlab_host {
  void (*infer_shapes)(const ortlab_op *, OrtShapeInferContext *, ortlab_inference *);
  int (*create_node)(ortlab_node *, const OrtKernelInfo *, ortlab_fault *);
  int (*create_plan)(ortlab_call *);
  int (*allocate_outputs)(ortlab_call *);
  void (*log_message)(const ortlab_call *, const char *);
  OrtStatus *(*create_status)(const ortlab_node *, const ortlab_plan *, const ortlab_fault *);
  void (*destroy_node)(const ortlab_node *);
  void (*before_kernel)(void);
} ortlab_host;

extern const OrtApi *ortlab_api;
extern ortlab_host ortlab_hooks;
extern const int64_t ORTLAB_UNKNOWN;
extern const int64_t ORTLAB_UNBOUND;

/* Sets the node's names, operand counts, ports, types and sizes. */
bool ortlab_parse_node(ortlab_node *, const OrtKernelInfo *, ortlab_fault *);
/* Returns the stored type: UNDEFINED if absent, and STRINGS for any list that reads as empty.
   A string is a NUL-terminated uint8 tensor. For a tensor, the caller releases `value->value`. */
OrtOpAttrType ortlab_read_attribute(ortlab_node *, const OrtKernelInfo *, const char *name,
                                    ortlab_tensor *value);
/* The caller frees the result. */
char *ortlab_format_build_key(const ortlab_key_field *, int64_t count);
/* Returns NULL for an unsupported type. */
const char *ortlab_get_type_name(uint64_t type);
int64_t ortlab_get_compute_type(int64_t type);

/* Returns an index for the map, or -1 if there are already ORTLAB_MAX_MAPS others. */
int64_t ortlab_intern_map(const ortlab_map *);
void ortlab_fill_callbacks(ortlab_overload *);
void ortlab_declare_output(ortlab_inference *, int64_t index, int64_t type, int64_t rank,
                           const int64_t *shape);
bool ortlab_allocate_output(ortlab_call *, int64_t index, int64_t rank, const int64_t *shape);
/* Only the first fault of a call is recorded. Returns whether this is the first. */
bool ortlab_claim_fault(ortlab_fault *, int64_t kind);
