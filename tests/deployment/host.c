/* A host in plain C: host LIBONNXRUNTIME LIBRARY MODEL... It feeds each model `x`, 2 by 50, and
   prints `y` on one line. If a run fails, that line is empty, and the error is on stderr.
   It calls the API by table index, since ONNX Runtime's header is not in the wheel. */
#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
  GetErrorMessage = 2,
  CreateEnv = 3,
  CreateSession = 7,
  Run = 9,
  CreateSessionOptions = 10,
  SetIntraOpNumThreads = 24,
  CreateTensorWithDataAsOrtValue = 49,
  GetTensorMutableData = 51,
  GetTensorShapeElementCount = 64,
  GetTensorTypeAndShape = 65,
  CreateCpuMemoryInfo = 69,
  ReleaseSession = 95,
  RegisterCustomOpsLibrary_V2 = 228,
};

typedef void *(*api_function)(intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t,
                              intptr_t);
static const api_function *api;

static void *call_api(int slot, void *const *arguments) {
  const intptr_t *n = (const intptr_t *)arguments;
  return api[slot](n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7]);
}

#define TRY(slot, ...)                                                           \
  for (void *status = call_api(slot, (void *[8]){__VA_ARGS__}); status; exit(1)) \
  fputs(call_api(GetErrorMessage, (void *[8]){status}), stderr)

#ifdef _WIN32
#define main wmain
#define dlopen(path, flags) LoadLibraryW(path)
#define dlsym GetProcAddress
#define read_signal_state(state)
typedef wchar_t path_char;
#else
typedef char path_char;
static void read_signal_state(void *state[NSIG]) {
  stack_t stack;
  sigaltstack(NULL, &stack);
  state[0] = stack.ss_sp;
  for (int number = 1; number < NSIG; number++) {
    struct sigaction action = {0};
    sigaction(number, NULL, &action);
    state[number] = action.sa_handler;
  }
}
#endif

static void run_model(void *environment, void *options, const path_char *path) {
  void *session, *memory, *input, *output = NULL, *shape;
  float x[100], *y;
  size_t count;
  for (int i = 0; i < 100; i++) x[i] = (i - 50) / 16.0f;
  TRY(CreateSession, environment, (void *)path, options, &session);
  TRY(CreateCpuMemoryInfo, (void *)1, NULL, &memory);
  TRY(CreateTensorWithDataAsOrtValue, memory, x, (void *)sizeof x, (int64_t[]){2, 50}, (void *)2,
      (void *)1, &input);
  void *arguments[8] = {session, NULL, (char *[]){"x"}, &input, (void *)1, (char *[]){"y"},
                        (void *)1, &output};
  void *failure = call_api(Run, arguments);
  if (failure) {
    fprintf(stderr, "%s\n", (char *)call_api(GetErrorMessage, (void *[8]){failure}));
  } else {
    TRY(GetTensorMutableData, output, &y);
    TRY(GetTensorTypeAndShape, output, &shape);
    TRY(GetTensorShapeElementCount, shape, &count);
    for (size_t i = 0; i < count; i++) printf("%.9g ", y[i]);
  }
  puts("");
  call_api(ReleaseSession, (void *[8]){session});
}

int main(int argument_count, path_char **arguments) {
  void *runtime = dlopen(arguments[1], RTLD_NOW);
  if (!runtime) return fputs("ONNX Runtime does not load", stderr), 1;
  const void *(**base)(uint32_t) = ((void *(*)(void))dlsym(runtime, "OrtGetApiBase"))();
  api = base[0](24);
  void *environment, *options, *before[NSIG] = {0}, *after[NSIG] = {0};
  TRY(CreateEnv, (void *)4, "host", &environment);
  TRY(CreateSessionOptions, &options);
  TRY(SetIntraOpNumThreads, options, (void *)2);
  read_signal_state(before);
  TRY(RegisterCustomOpsLibrary_V2, options, arguments[2]);
  for (int index = 3; index < argument_count; index++)
    run_model(environment, options, arguments[index]);
  read_signal_state(after);
  if (memcmp(before, after, sizeof before)) return fputs("signal handlers changed", stderr), 1;
  return 0;
}
