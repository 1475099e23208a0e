/* What interrupts.c shares with signals.c and python_host.c. */
#pragma once

#include "internal.h"
#include "python_host.h"

enum { GRACE_US = 100000 };

typedef struct ortlab_hook_scope {
  int outer_policy; /* -1 on any thread but the main one. */
  int gil;
} ortlab_hook_scope;

ortlab_hook_scope ortlab_enter_hook(int policy);
void ortlab_exit_hook(const ortlab_hook_scope *);
/* Applies `policy` until the enclosing block ends. */
#define HOOK_SCOPE(policy) \
  __attribute__((cleanup(ortlab_exit_hook))) ortlab_hook_scope scope = ortlab_enter_hook(policy)

/* For the SIGINT handler. Each returns whether it consumed the signal. */
bool ortlab_handle_expiry(siginfo_t *, void *context);
bool ortlab_defer_signal(const siginfo_t *);
void ortlab_expire_deferral(void); /* For the watchdog thread. */
void ortlab_reset_deferral(void);  /* For the child of a fork. */

/* signals.c */
void ortlab_forward_signal(int number, siginfo_t *, void *context);
void ortlab_watch_interrupts(void);
void ortlab_wake_watchdog(void);
