/* Keeping work on ONNX Runtime's stream, and turning CUDA's errors into faults.

   That stream does not wait for the default one, so work there would race with the node's
   neighbors. These declarations send every launch and copy of this file, a library's templates
   included, through a check. */
extern "C" {
#define ORTLAB_CHECKED(result, name, ...)                 \
  result name(__VA_ARGS__) asm("ortlab_checked_" #name);  \
  result ortlab_unchecked_##name(__VA_ARGS__) asm(#name); \
  __attribute__((used)) result ortlab_checked_##name(__VA_ARGS__)

/* nvcc drops that label from a function that device code has too. The assembler renames these,
   and the real one is reached by its other name, which differs only for the default stream. */
#define ORTLAB_CHECKED_ASYNC(name, ...)                                \
  ORTLAB_ON_HOST(asm(".set " #name ", ortlab_checked_" #name);)        \
  cudaError_t ortlab_unchecked_##name(__VA_ARGS__) asm(#name "_ptsz"); \
  __attribute__((used)) cudaError_t ortlab_checked_##name(__VA_ARGS__)
#ifdef __CUDA_ARCH__
#define ORTLAB_ON_HOST(code)
#else
#define ORTLAB_ON_HOST(code) code
#endif

static thread_local char ortlab_has_launched;
static thread_local uint3 ortlab_last_grid, ortlab_last_block;

static void ortlab_check_cuda(cudaError_t error) {
  if (!error) return;
  char location[128] = "";
  uint3 grid = ortlab_last_grid, block = ortlab_last_block;
  if (ortlab_has_launched)
    snprintf(location, sizeof location, ", in or after the launch <<<(%u, %u, %u), (%u, %u, %u)>>>",
             grid.x, grid.y, grid.z, block.x, block.y, block.z);
  ortlab_error("CUDA failed%s: %s", location, cudaGetErrorString(error));
}

static cudaStream_t ortlab_require_nondefault_stream(cudaStream_t stream, const char *hint) {
  if (stream && stream != cudaStreamLegacy && stream != cudaStreamPerThread) return stream;
  ortlab_error("work on the default stream would race with the rest of the model; write %s", hint);
}

/* What `<<<...>>>` calls. Unless it gives 0, the launch is skipped. */
ORTLAB_CHECKED(unsigned, __cudaPushCallConfiguration, dim3 grid, dim3 block, size_t shared,
               struct CUstream_st *stream) {
  ortlab_check_cuda(cudaGetLastError());
  ortlab_require_nondefault_stream(
      stream, "<<<grid, block, 0, stream>>>, or thrust::cuda::par.on(stream)");
  if (!grid.x || !grid.y || !grid.z) return 1; /* CUDA calls an empty grid an error. */
  ortlab_has_launched = true, ortlab_last_grid = grid, ortlab_last_block = block;
  return ortlab_unchecked___cudaPushCallConfiguration(grid, block, shared, stream);
}

ORTLAB_CHECKED_ASYNC(cudaMemcpyAsync, void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                     cudaStream_t stream) {
  ortlab_require_nondefault_stream(stream, "cudaMemcpyAsync(to, from, bytes, kind, stream)");
  return ortlab_unchecked_cudaMemcpyAsync(to, from, bytes, kind, stream);
}

ORTLAB_CHECKED_ASYNC(cudaMemsetAsync, void *to, int value, size_t bytes, cudaStream_t stream) {
  ortlab_require_nondefault_stream(stream, "cudaMemsetAsync(to, value, bytes, stream)");
  return ortlab_unchecked_cudaMemsetAsync(to, value, bytes, stream);
}

ORTLAB_CHECKED(cudaError_t, cudaMemcpy, void *to, const void *from, size_t bytes,
               cudaMemcpyKind kind) {
  return ortlab_checked_cudaMemcpyAsync(to, from, bytes, kind, NULL);
}

ORTLAB_CHECKED(cudaError_t, cudaMemset, void *to, int value, size_t bytes) {
  return ortlab_checked_cudaMemsetAsync(to, value, bytes, NULL);
}
}
