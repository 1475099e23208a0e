/* The part of the runtime that only the Python host uses. An exported library omits it. */
#pragma once
#include "runtime.h"

typedef struct ortlab_python {
  ortlab_host host;
  int (*register_ops)(OrtSessionOptions *);
  int (*compute)(uintptr_t plan, uint64_t buffer_hash, uintptr_t context);
  void (*interrupt)(void);
} ortlab_python;

extern ortlab_python ortlab_python_hooks;
/* Fills `ortlab_hooks` with wrappers of `ortlab_python_hooks.host`. */
void ortlab_install_hooks(void);

ORTLAB_PUBLIC OrtStatus *RegisterCustomOps(OrtSessionOptions *, const OrtApiBase *);
void ortlab_run_python_kernel(ortlab_context *);
/* A kernel whose state is the address of cuEventRecord, and an event to record with it. */
void ortlab_record_cuda_event(ortlab_context *);

/* Reinstalls displaced signal handlers. It checks at most once per clock tick, unless
   `ortlab_recheck_signals` was called. */
void ortlab_watch_signals(void);
void ortlab_recheck_signals(void);

/* Policies for a SIGINT. Code that may never return needs the timeout. */
enum { ORTLAB_DELIVER, ORTLAB_DEFER_UNTIL_TIMEOUT, ORTLAB_DEFER };
extern uintptr_t ortlab_main_thread;
/* Returns the previous policy. Has no effect outside the main thread. */
int ortlab_set_interrupt_policy(int policy);
/* `address` is that of a Python exception, raised after the next change of policy or scheduling. */
bool ortlab_defer_exception(uintptr_t address);
void ortlab_schedule_interrupt(void *unused);

void *calloc(size_t, size_t);
void free(void *);
