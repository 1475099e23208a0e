/* A fused op's kernel assumes shapes that the model only declares. A call that contradicts them
   runs the op's original nodes in a nested ONNX Runtime session. */
#include "internal.h"

/* Whether the inputs in the bit mask `sources` alone broadcast to the whole loop shape. */
static bool spans_loop(const ortlab_op *op, const ortlab_tensor *inputs, uint64_t sources,
                       const ortlab_sizes *sizes) {
  uint64_t spanned_axes = 0;
  for (int64_t index = 0; index < op->input_count; index++) {
    if (!(sources >> index & 1) || !op->inputs[index].loops) continue;
    int64_t loop_rank = inputs[index].rank - op->inputs[index].rank;
    for (int64_t axis = 0; axis < loop_rank; axis++) {
      int64_t loop_axis = sizes->loop_rank - loop_rank + axis;
      int64_t size = inputs[index].shape[axis], loop_size = sizes->loop_shape[loop_axis];
      if (size == loop_size || !(is_known(size) || is_known(loop_size)))
        spanned_axes |= 1ull << loop_axis;
    }
  }
  return spanned_axes == (1ull << sizes->loop_rank) - 1;
}

bool ortlab_check_assumptions(const ortlab_op *op, const ortlab_tensor *inputs,
                              const ortlab_sizes *sizes) {
  for (int64_t index = 0; op->assumed_ranks && index < op->input_count; index++)
    if (inputs[index].rank >= 0 && inputs[index].rank != op->assumed_ranks[index]) return false;
  for (int64_t index = 0; op->shape_sources && index < op->output_count; index++)
    if (!spans_loop(op, inputs, op->shape_sources[index], sizes)) return false;
  for (int64_t symbol = 0; op->broadcast_targets && symbol < op->symbol_count; symbol++) {
    int64_t size = sizes->symbols[symbol], target = sizes->symbols[op->broadcast_targets[symbol]];
    if (size != 1 && size != target && is_known(size) && is_known(target)) return false;
  }
  return true;
}

struct ortlab_fallback {
  OrtEnv *environment; /* A reference to the process's singleton. */
  OrtSession *session;
};

void ortlab_release_fallback(ortlab_fallback *fallback) {
  if (!fallback) return;
  if (fallback->session) api->ReleaseSession(fallback->session);
  if (fallback->environment) api->ReleaseEnv(fallback->environment);
  free(fallback);
}

static bool create_session(ortlab_fallback *fallback, const ortlab_op *op, ortlab_fault *fault) {
  OrtSessionOptions *options;
  if (!check_status(fault, api->CreateSessionOptions(&options))) return false;
  /* One thread, so that no node owns a pool. The outer session reports errors. */
  OrtStatus *status = api->SetIntraOpNumThreads(options, 1)
                   ?: api->DisableCpuMemArena(options)
                   ?: api->SetSessionGraphOptimizationLevel(options, ORT_DISABLE_ALL)
                   ?: api->SetSessionLogSeverityLevel(options, ORT_LOGGING_LEVEL_FATAL)
                   ?: api->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "ortlab", &fallback->environment)
                   ?: api->CreateSessionFromArray(fallback->environment, op->fallback_model,
                                                  op->fallback_model_size, options,
                                                  &fallback->session);
  api->ReleaseSessionOptions(options);
  return check_status(fault, status);
}

/* Created on first use. Of concurrent calls, the first to finish publishes its session. */
static OrtSession *get_session(ortlab_call *call) {
  ortlab_fallback *published = LOAD(call->node->fallback);
  if (published) return published->session;
  ortlab_fallback *created = calloc(1, sizeof *created);
  if (!created) return REJECT(&call->fault, "out of memory"), NULL;
  if (create_session(created, call->node->op, &call->fault) &&
      COMPARE_EXCHANGE(call->node->fallback, published, created))
    return created->session;
  ortlab_release_fallback(created);
  return published ? published->session : NULL;
}

static bool copy_output(ortlab_call *call, int64_t index, OrtValue *result) {
  ortlab_tensor source, *output = &call->tensors[call->node->input_count + index];
  OrtValue *value;
  if (!ortlab_describe_value(call, &source, result) ||
      !check_status(&call->fault, api->KernelContext_GetOutput(call->ort, index, source.shape,
                                                               source.rank, &value)))
    return false;
  if (!value) return true; /* The node omits this output. */
  if (!ortlab_describe_value(call, output, value)) return false;
  if (source.size)
    memcpy(output->origin, source.origin, ortlab_get_stored_bytes(output->type, source.size));
  return true;
}

void ortlab_run_fallback(ortlab_call *call) {
  OrtSession *session = get_session(call);
  if (!session) return;
  int64_t input_count = call->node->input_count, count = call->node->operand_count;
  char buffers[count][24];
  const char *names[count];
  OrtValue *values[count];
  for (int64_t operand = 0; operand < count; operand++) {
    sprintf(buffers[operand], "operand%d", (int)operand);
    names[operand] = buffers[operand];
    values[operand] = call->tensors[operand].value;
  }
  /* All results are computed before any is copied: an output may share an input's buffer. */
  bool is_ok = check_status(
      &call->fault, api->Run(session, NULL, names, (const OrtValue *const *)values, input_count,
                             names + input_count, count - input_count, values + input_count));
  for (int64_t operand = input_count; operand < count; operand++) {
    is_ok = is_ok && copy_output(call, operand - input_count, values[operand]);
    if (values[operand]) api->ReleaseValue(values[operand]);
  }
}
