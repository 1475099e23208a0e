/* The entry points into the Python host. */
#include "python_host.h"

#include "interrupts.h"

ortlab_python ortlab_python_hooks;

/* Defines a function that calls the Python hook `name` under an interrupt policy. */
#define WRAP_HOOK(policy, type, name, parameters, arguments) \
  static type name parameters {                              \
    HOOK_SCOPE(policy);                                      \
    return ortlab_python_hooks.host.name arguments;          \
  }

WRAP_HOOK(ORTLAB_DEFER_UNTIL_TIMEOUT, void, infer_shapes,
          (const ortlab_op *op, OrtShapeInferContext *ort, ortlab_inference *result),
          (op, ort, result))
WRAP_HOOK(ORTLAB_DEFER, int, create_node,
          (ortlab_node * node, const OrtKernelInfo *info, ortlab_fault *fault), (node, info, fault))
WRAP_HOOK(ORTLAB_DEFER_UNTIL_TIMEOUT, int, create_plan, (ortlab_call * call), (call))
WRAP_HOOK(ORTLAB_DEFER_UNTIL_TIMEOUT, int, allocate_outputs, (ortlab_call * call), (call))
WRAP_HOOK(ORTLAB_DEFER, void, log_message, (const ortlab_call *call, const char *text),
          (call, text))
WRAP_HOOK(ORTLAB_DEFER, OrtStatus *, create_status,
          (const ortlab_node *node, const ortlab_plan *plan, const ortlab_fault *fault),
          (node, plan, fault))
WRAP_HOOK(ORTLAB_DEFER, void, destroy_node, (const ortlab_node *node), (node))

void ortlab_install_hooks(void) {
  ortlab_hooks = (ortlab_host){infer_shapes, create_node,   create_plan,  allocate_outputs,
                               log_message,  create_status, destroy_node, ortlab_watch_signals};
}

/* This is the only access to the OrtApi of the runtime inside the onnxruntime wheel. */
OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
  if (!(api = base->GetApi(ORT_API_VERSION)))
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "ortlab needs ONNX Runtime 1.24 or later");
  HOOK_SCOPE(ORTLAB_DEFER);
  if (!ortlab_python_hooks.register_ops(options)) return NULL;
  return api->CreateStatus(ORT_FAIL, "ortlab could not register its ops");
}

/* Passes Python a hash of all addresses and shapes: the key of its cached array views. */
void ortlab_run_python_kernel(ortlab_context *context) {
  ortlab_call *call = context->call;
  uint64_t buffer_hash = 0;
  for (int64_t index = 0; index < call->node->operand_count; index++) {
    const ortlab_tensor *tensor = &call->tensors[index];
    buffer_hash = mix_hash(mix_hash(buffer_hash, (uintptr_t)tensor->data), tensor->rank);
    for (int64_t axis = 0; axis < tensor->rank; axis++)
      buffer_hash = mix_hash(buffer_hash, tensor->shape[axis]);
  }
  HOOK_SCOPE(ORTLAB_DEFER_UNTIL_TIMEOUT);
  if (ortlab_python_hooks.compute((uintptr_t)call->plan, buffer_hash, (uintptr_t)context))
    ortlab_claim_fault(&call->fault, ORTLAB_HOST_ERROR);
}

void ortlab_record_cuda_event(ortlab_context *context) {
  void *const *state = context->state->data;
  int (*record)(void *event, struct CUstream_st *) = state[0];
  if (record(state[1], context->stream)) ortlab_error("a CUDA event could not be recorded");
}
