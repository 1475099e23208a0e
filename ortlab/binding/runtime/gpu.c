/* A call of a node on the CUDA provider. The runtime does not link with CUDA: all device access is
   in the kernel's wrapper. See kernels/cuda/staging.cuh. */
#include "internal.h"

static void launch_kernel(void *argument) {
  ortlab_context *context = argument;
  context->call->plan->kernel(context);
}

void ortlab_run_on_gpu(ortlab_call *call) {
  int64_t count = call->node->operand_count;
  ortlab_operand operands[count];
  ortlab_operand_strides operand_strides[count];
  int64_t strides[count * (call->sizes.loop_rank + call->plan->over_count + 1)];
  ortlab_loop loop = {.call = call, .operand_count = count, .operands = operands};
  ortlab_measure_loop(&loop, strides);
  for (int64_t index = 0; index < count; index++) {
    const ortlab_operand *operand = &operands[index];
    bool loops = call->plan->loops && call->node->ports[index]->loops && operand->tensor->value;
    operand_strides[index] =
        (ortlab_operand_strides){operand->strides, operand->slice, loops && !operand->linear};
    if (!ortlab_stage_operand(call, index)) return;
  }
  if (ortlab_hooks.before_kernel) ortlab_hooks.before_kernel();

  ortlab_context context = ortlab_create_context(call);
  context.count = loop.total;
  context.stream = ortlab_gpu_stream(&context);
  context.launch = &(ortlab_launch){loop.rank, loop.extents, operand_strides,
                                    call->guard_side ? call->plan->guard_config->fill : -1};
  if (!ortlab_should_stop(call)) ortlab_run_guarded(&context, launch_kernel, &context);
  if (context.scratch) ortlab_free_scratch(&context);
}
