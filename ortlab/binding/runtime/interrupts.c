/* Python raises KeyboardInterrupt at any function entry, and cffi discards an exception that leaves
   a callback. So SIGINT is deferred while the main thread is in a hook, and a pending call of the
   interpreter delivers it afterwards. */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include "interrupts.h"

/* How far the deferred interrupt had come: to our handler, to Python's C handler, or raised. */
enum { NO_INTERRUPT, RECEIVED, TRIPPED, RAISED };

uintptr_t ortlab_main_thread;
static volatile int policy, stage;
static volatile int64_t deadline_us;
static bool is_scheduled;
static PyObject *exception;
static siginfo_t signal_info;

static bool is_main_thread(void) { return (uintptr_t)pthread_self() == ortlab_main_thread; }

static int64_t get_time_us(void) { return get_time_ns(CLOCK_MONOTONIC) / 1000; }

static bool is_deliverable(void) {
  return stage && (policy == ORTLAB_DELIVER ||
                   (policy == ORTLAB_DEFER_UNTIL_TIMEOUT && get_time_us() >= deadline_us));
}

static int take_stage(void) { return __atomic_exchange_n(&stage, NO_INTERRUPT, __ATOMIC_SEQ_CST); }

static int call_python_handler(void) {
  PyObject *module = PyImport_ImportModule("_signal");
  PyObject *handler = module ? PyObject_CallMethod(module, "getsignal", "i", SIGINT) : NULL;
  PyObject *frame = (PyObject *)PyEval_GetFrame() ?: Py_None;
  if (handler && PyCallable_Check(handler))
    Py_DecRef(PyObject_CallFunction(handler, "iO", SIGINT, frame));
  Py_DecRef(handler), Py_DecRef(module);
  return PyErr_Occurred() ? -1 : 0;
}

static int deliver_interrupt(void *unused) {
  (void)unused;
  is_scheduled = false;
  switch (is_deliverable() ? take_stage() : NO_INTERRUPT) {
    case RECEIVED: return ortlab_forward_signal(SIGINT, &signal_info, NULL), PyErr_CheckSignals();
    case TRIPPED: return call_python_handler();
    case RAISED:
      PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
      Py_CLEAR(exception);
      return -1;
  }
  return 0;
}

void ortlab_schedule_interrupt(void *unused) {
  if (!is_scheduled && is_deliverable())
    is_scheduled = !Py_AddPendingCall(deliver_interrupt, unused);
}

bool ortlab_defer_exception(uintptr_t address) {
  if (!is_main_thread()) return false;
  PyGILState_STATE gil = PyGILState_Ensure();
  PyObject *replaced = exception;
  Py_IncRef(exception = (PyObject *)address);
  deadline_us = 0, stage = RAISED;
  Py_DecRef(replaced);
  PyGILState_Release(gil);
  return true;
}

bool ortlab_defer_signal(const siginfo_t *info) {
  /* A second Ctrl-C after the timeout ends even a deferral that has none. */
  if (stage && get_time_us() >= deadline_us) return take_stage(), false;
  if (policy == ORTLAB_DELIVER) return false;
  signal_info = *info;
  if (!stage) deadline_us = get_time_us() + GRACE_US, stage = RECEIVED;
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
  /* On another thread, this handler races with the main thread's return from the hook. */
  return policy != ORTLAB_DELIVER || !take_stage();
}

/* A signal, unlike a pending call, also ends a blocking system call. */
void ortlab_expire_deferral(void) {
  if (!stage || get_time_us() < deadline_us) return;
  if (policy == ORTLAB_DEFER_UNTIL_TIMEOUT)
    pthread_sigqueue(ortlab_main_thread, SIGINT, (union sigval){.sival_ptr = &signal_info});
  if (policy == ORTLAB_DELIVER) { /* The run has gone on to later kernels, so stop those too. */
    ADD(ortlab_epoch, 1);
    ortlab_wake_watchdog();
  }
}

bool ortlab_handle_expiry(siginfo_t *info, void *context) {
  if (info->si_code != SI_QUEUE || info->si_value.sival_ptr != &signal_info) return false;
  if (policy == ORTLAB_DEFER_UNTIL_TIMEOUT && is_deliverable() && take_stage())
    ortlab_forward_signal(SIGINT, info, context);
  return true;
}

void ortlab_reset_deferral(void) {
  if (!is_main_thread()) policy = ORTLAB_DELIVER;
  ortlab_main_thread = (uintptr_t)pthread_self();
  stage = NO_INTERRUPT;
}

/* The caller is the main thread, and holds the GIL. */
static int replace_policy(int new_policy) {
  int old_policy = policy;
  __atomic_store_n(&policy, new_policy, __ATOMIC_SEQ_CST);
  if (new_policy != ORTLAB_DELIVER && PyOS_InterruptOccurred() && !stage) {
    deadline_us = get_time_us() + GRACE_US, stage = TRIPPED;
    ortlab_wake_watchdog();
  }
  ortlab_schedule_interrupt(NULL);
  return old_policy;
}

ortlab_hook_scope ortlab_enter_hook(int new_policy) {
  if (!is_main_thread()) return (ortlab_hook_scope){.outer_policy = -1};
  ortlab_watch_interrupts();
  int gil = PyGILState_Ensure();
  return (ortlab_hook_scope){replace_policy(new_policy), gil};
}

void ortlab_exit_hook(const ortlab_hook_scope *scope) {
  if (scope->outer_policy < 0) return;
  replace_policy(scope->outer_policy);
  PyGILState_Release(scope->gil);
}

int ortlab_set_interrupt_policy(int new_policy) {
  ortlab_hook_scope scope = ortlab_enter_hook(new_policy);
  if (scope.outer_policy >= 0) PyGILState_Release(scope.gil);
  return scope.outer_policy;
}
