/* The library's only exported symbol. The library is never unloaded, since threads keep records in
   it. */
#include "library.h"

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED ORTLAB_PUBLIC
#endif

enum { ENTRY_BYTES = 1024 };

int64_t ortlab_selected_level = -1;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void initialize_library(void) {
  for (int64_t index = 0; index < ortlab_level_count; index++)
    if (ortlab_levels[index].is_supported()) ortlab_selected_level = index;
  if (ortlab_selected_level < 0) return;
  for (int64_t index = 0; index < ortlab_routine_count; index++)
    *ortlab_routines[index].selected_code = ortlab_routines[index].code[ortlab_selected_level];
  const ortlab_cpu_level *level = &ortlab_levels[ortlab_selected_level];
  for (const ortlab_constructor *f = level->constructors; f < level->constructors_end; f++) (*f)();
  ortlab_hooks = ortlab_library_hooks;
  for (const ortlab_exported_op *op = ortlab_ops; op < ortlab_ops + ortlab_op_count; op++)
    for (int64_t index = 0; index < op->overload_count; index++) {
      ortlab_fill_callbacks(&op->overloads[index]);
      if (op->has_host_functions) op->overloads[index].base.KernelComputeV2 = ortlab_compute_node;
    }
}

/* SessionOptions accept each domain name once, so libraries with ops in one domain share its
   OrtCustomOpDomain. Its address is stored in a session config entry. */
static void *get_shared_address(const OrtSessionOptions *options, const char *key) {
  char value[ENTRY_BYTES];
  size_t size = sizeof value;
  void *address, *runtime;
  int process;
  if (!discard_status(api->GetSessionConfigEntry(options, key, value, &size))) return NULL;
  bool is_read = sscanf(value, "%p %p %d", &address, &runtime, &process) == 3;
  return is_read && runtime == api && process == getpid() ? address : NULL;
}

static OrtStatus *set_shared_address(OrtSessionOptions *options, const char *key,
                                     const void *address) {
  char value[ENTRY_BYTES];
  snprintf(value, sizeof value, "%p %p %d", address, (const void *)api, getpid());
  return api->AddSessionConfigEntry(options, key, value);
}

static OrtStatus *find_domain(OrtSessionOptions *options, const char *name,
                              OrtCustomOpDomain **domain) {
  char key[ENTRY_BYTES];
  snprintf(key, sizeof key, "ortlab.library.domain.%s", name);
  if ((*domain = get_shared_address(options, key))) return NULL;
  return api->CreateCustomOpDomain(name, domain)
         ?: api->AddCustomOpDomain(options, *domain) ?: set_shared_address(options, key, *domain);
}

/* ONNX Runtime merges equal nodes of the default domain, even those of a stateful op. */
static OrtStatus *disable_node_merging(OrtSessionOptions *options) {
  const char *key = "optimization.disable_specified_optimizers";
  const char *optimizer = "CommonSubexpressionElimination";
  char previous[4096] = "", value[sizeof previous + 64];
  size_t size = sizeof previous;
  discard_status(api->GetSessionConfigEntry(options, key, previous, &size));
  if (strstr(previous, optimizer)) return NULL;
  snprintf(value, sizeof value, "%s%s%s", previous, *previous ? ";" : "", optimizer);
  return api->AddSessionConfigEntry(options, key, value);
}

static OrtStatus *register_op(OrtSessionOptions *options, const ortlab_exported_op *op) {
  char text[ENTRY_BYTES];
  snprintf(text, sizeof text, "ortlab.library.op.%s::%s", op->domain, op->op.name);
  const void *registered = get_shared_address(options, text);
  if (registered == op) return NULL;
  if (registered) { /* ONNX Runtime would silently keep the first. */
    snprintf(text, sizeof text, "these options already have %s::%s from another library",
             op->domain, op->op.name);
    return api->CreateStatus(ORT_FAIL, text);
  }
  OrtCustomOpDomain *domain;
  OrtStatus *status = find_domain(options, op->domain, &domain);
  if (!status && !*op->domain) status = disable_node_merging(options);
  for (int64_t index = 0; index < op->overload_count && !status; index++)
    status = api->CustomOpDomain_Add(domain, &op->overloads[index].base);
  return status ?: set_shared_address(options, text, op);
}

static OrtStatus *register_ops(OrtSessionOptions *options, const OrtApiBase *base) {
  const OrtApi *ort_api = base->GetApi(ORT_API_VERSION);
  if (!ort_api)
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "this library needs ONNX Runtime 1.24 or later");
  if (api && api != ort_api)
    return ort_api->CreateStatus(ORT_FAIL, "another ONNX Runtime in this process has this library");
  if (!api) api = ort_api, initialize_library();
  if (ortlab_selected_level < 0) {
    char text[ENTRY_BYTES];
    snprintf(text, sizeof text, "this library was built for %s CPUs", ortlab_levels[0].name);
    return api->CreateStatus(ORT_FAIL, text);
  }
  OrtStatus *status = NULL;
  for (int64_t index = 0; index < ortlab_op_count && !status; index++)
    status = register_op(options, &ortlab_ops[index]);
  return status;
}

EXPORTED OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
  static __thread bool is_forwarding;
  ortlab_register_function replacement = is_forwarding ? NULL : ortlab_load_replacement();
  if (replacement) {
    is_forwarding = true;
    OrtStatus *status = replacement(options, base);
    is_forwarding = false;
    return status;
  }
  pthread_mutex_lock(&lock);
  OrtStatus *status = register_ops(options, base);
  pthread_mutex_unlock(&lock);
  return status;
}
