/* Staging buffers on the device: tensors converted to their compute type or, in a guarded run,
   placed between two guard regions. An invalid access destroys the process's CUDA context; an
   access to a guard region is harmless, and can be reported. */
namespace ortlab_cuda {

enum { GUARD_BYTES = 1 << 20, GUARD_FILL = 0xa5 };

typedef void (*converter)(cudaStream_t, void *to, const void *from, int64_t count);

struct operand {
  const char *name;
  bool staged;         /* False if absent, on the host, or passed per element. */
  int64_t width;       /* Of an element, as the kernel sees it. */
  converter convert;   /* Between the two types, where they differ. */
  bool must_be_linear; /* The kernel has no way to know that it broadcasts. */
  int64_t alias;       /* The input of which it is a view, or -1. */
};

static unsigned get_block_count(int64_t count) {
  return count < THREADS << 16 ? (count + THREADS - 1) / THREADS : 1 << 16;
}

#define ORTLAB_FOR_EACH(i, count) \
  for (int64_t i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS)

template <class To, class From>
__global__ void cast(To *to, const From *from, int64_t count) {
  ORTLAB_FOR_EACH(i, count) to[i] = (float)from[i];
}

template <class To, class From>
static void convert(cudaStream_t stream, void *to, const void *from, int64_t count) {
  cast<<<get_block_count(count), THREADS, 0, stream>>>((To *)to, (const From *)from, count);
}

/* Finds the first byte that differs from `expected` or, if that is NULL, from `fill`. */
static __global__ void find_change(const unsigned char *actual, const unsigned char *expected,
                                   int fill, int64_t count, unsigned long long *first) {
  ORTLAB_FOR_EACH(i, count)
  if (actual[i] != (expected ? expected[i] : fill)) atomicMin(first, i);
}

struct call {
  ortlab_context *ctx;
  const operand *operands;
  int64_t count;

  ortlab_tensor &tensor(int64_t index) const { return ctx->inputs[index]; }
  bool is_input(int64_t index) const { return &tensor(index) < ctx->outputs; }
  int64_t bytes(int64_t index) const { return tensor(index).size * operands[index].width; }
  bool is_guarded() const { return ctx->launch->fill >= 0; }
  /* A read from an input's guard region then makes the result depend on the fill value. */
  int get_guard_fill(int64_t index) const {
    return is_input(index) ? ctx->launch->fill : GUARD_FILL;
  }

  void copy(void *to, const void *from, int64_t bytes) const {
    if (bytes) cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, ctx->stream);
  }

  void transfer(int64_t index, void *to, const void *from) const {
    converter convert = operands[index].convert;
    convert ? convert(ctx->stream, to, from, tensor(index).size) : copy(to, from, bytes(index));
  }

  void synchronize_stream() const {
    ortlab_check_cuda(cudaGetLastError());
    ortlab_check_cuda(cudaStreamSynchronize(ctx->stream));
  }

  bool is_overwritten(int64_t input) const {
    for (int64_t index = count - 1; !is_input(index); index--)
      if (tensor(index).origin == tensor(input).origin && operands[index].alias < 0) return true;
    return false;
  }

  /* ortlab_broadcast knows an input by its address, which two views of one tensor share. */
  bool is_ambiguous(int64_t input) const {
    const ortlab_operand_strides *strides = ctx->launch->operand_strides;
    for (int64_t index = 0; is_input(index); index++)
      if (index != input && tensor(index).data == tensor(input).data && strides[index].broadcast)
        return true;
    return false;
  }

  void stage_operand(int64_t index) const {
    const operand &spec = operands[index];
    ortlab_tensor &record = tensor(index);
    if (spec.must_be_linear && ctx->launch->operand_strides[index].broadcast)
      ortlab_error(
          "`%s` is broadcast, and the kernel does not read its shape; use `%s_shape`, or "
          "pass ortlab_broadcast(ctx, %s) in its place",
          spec.name, spec.name, spec.name);
    if (!spec.staged || !record.value || record.data != record.origin) return;
    bool is_shared =
        record.size && is_input(index) && (is_overwritten(index) || is_ambiguous(index));
    if (!is_guarded() && !spec.convert && !is_shared) return;
    int64_t guard_bytes = is_guarded() ? GUARD_BYTES : 0;
    char *data = (char *)ortlab_scratch(ctx, bytes(index) + 2 * guard_bytes) + guard_bytes;
    record.data = data;
    if (is_guarded()) {
      cudaMemsetAsync(data - GUARD_BYTES, get_guard_fill(index), bytes(index) + 2 * GUARD_BYTES,
                      ctx->stream);
      cudaMemsetAsync(data, ctx->launch->fill, bytes(index), ctx->stream);
    }
    if (is_input(index)) transfer(index, data, record.origin);
  }

  /* The offset, or -1. */
  int64_t find_first_change(const char *actual, const void *expected, int fill,
                            int64_t bytes) const {
    auto *first = (unsigned long long *)ortlab_scratch(ctx, sizeof(int64_t));
    cudaMemsetAsync(first, 0xff, sizeof *first, ctx->stream);
    find_change<<<get_block_count(bytes), THREADS, 0, ctx->stream>>>(
        (const unsigned char *)actual, (const unsigned char *)expected, fill, bytes, first);
    int64_t offset = -1;
    copy(&offset, first, sizeof offset);
    return synchronize_stream(), offset;
  }

  void check_guards(int64_t index) const {
    const operand &spec = operands[index];
    const ortlab_tensor &record = tensor(index);
    const char *data = (const char *)record.data;
    for (int64_t start : {bytes(index), (int64_t)-GUARD_BYTES}) {
      int64_t offset = find_first_change(data + start, NULL, get_guard_fill(index), GUARD_BYTES);
      if (offset >= 0)
        ortlab_error("an overrun: element %ld of `%s` is out of bounds, as it has %ld",
                     start / spec.width + offset / spec.width, spec.name, record.size);
    }
    if (!is_input(index)) return;
    void *before = spec.convert ? ortlab_scratch(ctx, bytes(index)) : record.origin;
    if (spec.convert) transfer(index, before, record.origin);
    int64_t offset = find_first_change(data, before, 0, bytes(index));
    if (offset >= 0)
      ortlab_error("a write to element %ld of the input `%s`, which is read-only",
                   offset / spec.width, spec.name);
  }

  bool has_staging_buffer(int64_t index) const {
    return operands[index].staged && tensor(index).data != tensor(index).origin;
  }

  /* Whether there is anything for the kernel to do. */
  bool begin() const {
    cudaGetLastError(); /* That of a call that failed before. */
    ortlab_has_launched = false;
    bool has_work = false;
    for (int64_t index = count - 1; !is_input(index); index--)
      has_work |= tensor(index).type && (tensor(index).size || !tensor(index).value);
    for (int64_t index = 0; has_work && index < count; index++) stage_operand(index);
    return ortlab_has_launched = false, has_work;
  }

  void end() const {
    if (is_guarded()) synchronize_stream(); /* Otherwise a later node would report the fault. */
    for (int64_t index = 0; is_guarded() && index < count; index++)
      if (has_staging_buffer(index)) check_guards(index);
    for (int64_t index = count - 1; !is_input(index); index--) {
      const ortlab_tensor &output = tensor(index);
      int64_t alias = operands[index].alias;
      if (has_staging_buffer(index)) transfer(index, output.origin, output.data);
      if (alias >= 0 && output.origin != tensor(alias).origin)
        copy(output.origin, tensor(alias).origin, bytes(index));
    }
    ortlab_check_cuda(cudaGetLastError());
  }

  void *output(int64_t index, int64_t rank, const int64_t *shape) const {
    ortlab_output(ctx, index, rank, shape);
    stage_operand(ctx->outputs - ctx->inputs + index);
    return ctx->outputs[index].data;
  }
};

}  // namespace ortlab_cuda
