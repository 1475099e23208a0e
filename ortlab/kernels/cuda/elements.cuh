/* Running a function for each element of a loop, with its operands broadcast. */
namespace ortlab_cuda {

enum { THREADS = 256, ITEMS = 4, MAX_AXES = 8 };

__device__ inline uint32_t multiply_high(uint32_t a, uint32_t b) { return __umulhi(a, b); }
__device__ inline uint64_t multiply_high(uint64_t a, uint64_t b) { return __umul64hi(a, b); }

/* The innermost axis is first. Dividing would cost more than most bodies, so each extent comes
   with its reciprocal. */
template <class Index, int OPERANDS>
struct loop {
  Index total;
  int rank;
  struct {
    Index extent, reciprocal, strides[OPERANDS];
  } axes[MAX_AXES];

  __device__ void compute_offsets(Index index, Index *offsets) const {
#pragma unroll
    for (int operand = 0; operand < OPERANDS; operand++) offsets[operand] = 0;
#pragma unroll
    for (int axis = 0; axis < MAX_AXES; axis++) {
      Index position = index;
      if (axis < rank - 1) {
        index = multiply_high(index, axes[axis].reciprocal); /* At most 1 too low. */
        position -= index * axes[axis].extent;
        if (position >= axes[axis].extent) position -= axes[axis].extent, index++;
      }
#pragma unroll
      for (int operand = 0; operand < OPERANDS; operand++)
        offsets[operand] += position * axes[axis].strides[operand];
      if (axis == rank - 1) break;
    }
  }
};

/* A thread issues all its loads before using the first, since most bodies are memory-bound. */
template <class Index, class Body>
__global__ void __launch_bounds__(THREADS)
    elementwise_kernel(Body body, loop<Index, Body::OPERANDS> loop) {
  Index first = (Index)blockIdx.x * THREADS * ITEMS + threadIdx.x, offsets[ITEMS][Body::OPERANDS];
  typename Body::values values[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; item++)
    if (first + item * THREADS < loop.total) {
      loop.compute_offsets(first + item * THREADS, offsets[item]);
      values[item] = body.load(offsets[item]);
    }
#pragma unroll
  for (int item = 0; item < ITEMS; item++)
    if (first + item * THREADS < loop.total) body.finish(offsets[item], values[item]);
}

template <class Index, class Body>
static void launch_indexed(cudaStream_t stream, const Body &body, const ortlab_launch &shape,
                           int64_t total) {
  loop<Index, Body::OPERANDS> nest = {(Index)total, (int)shape.rank};
  for (int axis = 0; axis < nest.rank; axis++) {
    int64_t outer = nest.rank - 1 - axis;
    nest.axes[axis].extent = shape.extents[outer];
    nest.axes[axis].reciprocal = ~(Index)0 / nest.axes[axis].extent;
    for (int operand = 0; operand < Body::OPERANDS; operand++)
      nest.axes[axis].strides[operand] = shape.operand_strides[operand].strides[outer];
  }
  elementwise_kernel<<<(total - 1) / (THREADS * ITEMS) + 1, THREADS, 0, stream>>>(body, nest);
}

template <class Body>
static void launch(cudaStream_t stream, const Body &body, const ortlab_launch &shape) {
  int64_t total = 1;
  for (int64_t axis = 0; axis < shape.rank; axis++) total *= shape.extents[axis];
  if (!total) return;
  if (shape.rank > MAX_AXES)
    ortlab_error("on the GPU, the inputs can broadcast along %d separate runs of axes", MAX_AXES);
  if (total <= INT32_MAX) return launch_indexed<uint32_t>(stream, body, shape, total);
  launch_indexed<uint64_t>(stream, body, shape, total);
}

/* The initial value of an output, by which a guarded run detects unwritten elements. */
template <class T>
__device__ T make_filled(int fill) {
  T value;
  memset(&value, fill, sizeof value);
  return value;
}

template <class T>
struct copy_body {
  enum { OPERANDS = 2 };
  typedef T values;
  const T *from;
  T *to;
  template <class Index>
  __device__ T load(const Index *offsets) const {
    return from[offsets[0]];
  }
  template <class Index>
  __device__ void finish(const Index *offsets, T value) const {
    to[offsets[1]] = value;
  }
};

}  // namespace ortlab_cuda

/* An input with its `...` as in the outputs: itself, or a copy in scratch memory. */
template <class T>
static const T *ortlab_broadcast(ortlab_context *ctx, const T *input) {
  const ortlab_launch &loop = *ctx->launch;
  for (int64_t index = 0; input && index < ctx->input_count; index++) {
    const ortlab_operand_strides &operand = loop.operand_strides[index];
    if (ctx->inputs[index].data != input || !operand.broadcast) continue;
    std::vector<int64_t> extents(loop.extents, loop.extents + loop.rank);
    std::vector<int64_t> from(operand.strides, operand.strides + loop.rank);
    if (operand.slice != 1) extents.push_back(operand.slice), from.push_back(1);
    std::vector<int64_t> to(extents.size(), 1);
    for (size_t axis = to.size() - 1; axis; axis--) to[axis - 1] = to[axis] * extents[axis];
    T *copy = (T *)ortlab_scratch(ctx, ctx->count * operand.slice * sizeof(T));
    ortlab_operand_strides operand_strides[] = {{from.data()}, {to.data()}};
    ortlab_cuda::launch(ctx->stream, ortlab_cuda::copy_body<T>{input, copy},
                        {(int64_t)extents.size(), extents.data(), operand_strides});
    return copy;
  }
  return input;
}

/* A copy of host memory, such as a list attribute, in scratch memory. */
template <class T>
static T *ortlab_to_gpu(ortlab_context *ctx, const T *host, int64_t count) {
  if (!host) return NULL;
  /* From pinned memory, the copy would happen later, when the source may be gone. */
  std::vector<char> bytes((const char *)host, (const char *)(host + count));
  void *copy = ortlab_scratch(ctx, bytes.size());
  cudaMemcpyAsync(copy, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, ctx->stream);
  return (T *)copy;
}
