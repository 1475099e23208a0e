/* Fault records, and the guard that aborts a kernel with longjmp. */
#include "internal.h"

/* A stand-alone library catches no signal, and its host may have signal stacks of its own. */
#ifdef ORTLAB_STANDALONE
#define CATCHES_SIGNALS 0
#else
#define CATCHES_SIGNALS 1
#include <execinfo.h>
#include <fenv.h>
#include <sys/syscall.h>
enum { SIGNAL_STACK_BYTES = 256 << 10 };
#endif

ortlab_thread *ortlab_threads;
int64_t ortlab_epoch = 1, ortlab_canceled_before;

/* Not a thread-local variable: in a loaded library, the first use of one allocates, which a
   signal handler must not. */
static pthread_key_t thread_key;

static void release_thread_record(void *record) {
#if CATCHES_SIGNALS
  sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL);
#endif
  UNLOCK(((ortlab_thread *)record)->in_use);
}

/* Early: in a stand-alone library, the constructors of libstdc++ allocate. */
__attribute__((constructor(101))) static void create_key(void) {
  pthread_key_create(&thread_key, release_thread_record);
}

__attribute__((cold)) static ortlab_thread *acquire_thread_record(void) {
  ortlab_thread *thread = LOAD(ortlab_threads);
  while (thread && __atomic_test_and_set(&thread->in_use, __ATOMIC_ACQUIRE)) thread = thread->next;
  if (!thread) {
    thread = calloc(1, sizeof *thread);
    thread->in_use = true;
    while (!COMPARE_EXCHANGE(ortlab_threads, thread->next, thread));
  }
#if CATCHES_SIGNALS
  thread->id = syscall(SYS_gettid);
  /* A handler needs an alternate stack after a stack overflow. */
  if (!thread->signal_stack)
    thread->signal_stack =
        mmap(NULL, SIGNAL_STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  sigaltstack(&(stack_t){.ss_sp = thread->signal_stack, .ss_size = SIGNAL_STACK_BYTES}, NULL);
#endif
  pthread_setspecific(thread_key, thread);
  return thread;
}

ortlab_thread *ortlab_find_thread(void) { return pthread_getspecific(thread_key); }

ortlab_thread *ortlab_get_thread(void) { return ortlab_find_thread() ?: acquire_thread_record(); }

bool ortlab_claim_fault(ortlab_fault *fault, int64_t kind) {
  int64_t expected = ORTLAB_OK;
  if (!COMPARE_EXCHANGE(fault->kind, expected, kind)) return false;
  fault->text[0] = 0;
  fault->location_id = -1;
  fault->pickle_size = fault->frame_count = 0;
  return true;
}

bool ortlab_set_fault(ortlab_fault *fault, int64_t kind, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  if (ortlab_claim_fault(fault, kind)) vsnprintf(fault->text, ORTLAB_MAX_TEXT, format, arguments);
  va_end(arguments);
  return false;
}

bool ortlab_should_stop(ortlab_call *call) {
  if (call->epoch < LOAD(ortlab_canceled_before))
    ortlab_claim_fault(&call->fault, ORTLAB_INTERRUPTED);
  return FAILED(call);
}

/* For shared routines, where the stop signal has no effect: it aborts only a kernel's own code. */
ORTLAB_PUBLIC void ortlab_poll_interrupt(void) {
  ortlab_guard *guard = ortlab_get_thread()->guard;
  if (guard && ortlab_should_stop(guard->context->call)) siglongjmp(guard->jump_buffer, 1);
}

static ortlab_fault *claim_with_frames(ortlab_guard *guard, int64_t kind, const char *text) {
  ortlab_fault *fault = &guard->context->call->fault;
  if (!ortlab_claim_fault(fault, kind)) return NULL;
  snprintf(fault->text, ORTLAB_MAX_TEXT, "%s", text);
  fault->frame_count = guard->frame_count;
  memcpy(fault->frames, guard->frames, guard->frame_count * sizeof(void *));
  return fault;
}

#if CATCHES_SIGNALS
static void report_signal(ortlab_guard *guard) {
  char text[ORTLAB_MAX_TEXT];
  const char *address = guard->address;
  if (guard->signal == SIGSEGV && ortlab_describe_address(guard->context->call, address, text))
    return (void)claim_with_frames(guard, ORTLAB_RAISED, text);
  pthread_attr_t attributes;
  char *stack = NULL;
  size_t size = 0;
  if (!pthread_getattr_np(pthread_self(), &attributes)) {
    pthread_attr_getstack(&attributes, (void **)&stack, &size);
    pthread_attr_destroy(&attributes);
  }
  bool is_stack_overflow = address > stack - (1 << 20) && address < stack + size;
  claim_with_frames(guard, ORTLAB_CRASHED,
                    guard->signal == SIGFPE ? "integer division by zero, or its overflow (SIGFPE)"
                    : guard->signal == SIGABRT ? "abort was called (SIGABRT)"
                    : guard->signal == SIGBUS  ? "a bad pointer (SIGBUS)"
                    : guard->signal != SIGSEGV ? "a trap or an illegal instruction"
                    : is_stack_overflow        ? "stack overflow"
                                               : "a bad pointer (segmentation fault)");
}
#endif

void ortlab_run_guarded(ortlab_context *context, void (*body)(void *), void *argument) {
  const ortlab_plan *plan = context->call->plan;
  ortlab_thread *thread = ortlab_get_thread();
  int64_t outer_epoch = thread->epoch;
  uintptr_t outer_code = thread->code;
  ortlab_guard guard;
  guard.context = context;
  guard.signal = guard.frame_count = 0;
  thread->code = (uintptr_t)plan->kernel;
  thread->epoch = context->call->epoch;
#if CATCHES_SIGNALS
  /* A signal handler starts in the default floating-point mode, and a jump out of it keeps that. */
  femode_t float_mode;
  fegetmode(&float_mode);
#endif
  if (sigsetjmp(guard.jump_buffer, 0)) {
#if CATCHES_SIGNALS
    fesetmode(&float_mode);
#endif
  } else {
    thread->guard = plan->native ? &guard : NULL;
    body(argument);
  }
  thread->guard = NULL;
  thread->epoch = outer_epoch;
  thread->code = outer_code;
#if CATCHES_SIGNALS
  if (guard.signal) report_signal(&guard);
#endif
}

static ortlab_guard *get_guard(void) {
  ortlab_guard *guard = ortlab_get_thread()->guard;
  if (!guard) abort(); /* A thread that the kernel started has no jump buffer. */
  return guard;
}

/* C++ kernels call this at a throw, since the stack is unwound before the catch. */
void ortlab_capture_frames(void) {
#if CATCHES_SIGNALS
  ortlab_guard *guard = ortlab_get_thread()->guard;
  if (guard) guard->frame_count = backtrace(guard->frames, ORTLAB_MAX_FRAMES);
#endif
}

static ORTLAB_NORETURN void abort_kernel(int64_t kind, const char *text) {
  ortlab_guard *guard = get_guard();
  if (!guard->frame_count) ortlab_capture_frames();
  claim_with_frames(guard, kind, text);
  siglongjmp(guard->jump_buffer, 1);
}

void ortlab_report_crash(const char *text) { abort_kernel(ORTLAB_CRASHED, text); }

void ortlab_error(const char *format, ...) {
  char text[ORTLAB_MAX_TEXT];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  abort_kernel(ORTLAB_RAISED, text);
}

static ORTLAB_NORETURN void abort_python_kernel(const char *text, const void *pickle, int64_t size,
                                                int64_t location_id) {
  ortlab_guard *guard = get_guard();
  ortlab_fault *fault = claim_with_frames(guard, ORTLAB_RAISED, text);
  if (fault) fault->pickle = pickle, fault->pickle_size = size, fault->location_id = location_id;
  siglongjmp(guard->jump_buffer, 1);
}

void ortlab_fail(const char *message, int64_t location_id) {
  abort_python_kernel(message, NULL, 0, location_id);
}

void ortlab_raise(const void *pickle, int64_t size, int64_t location_id) {
  abort_python_kernel("an exception was raised", pickle, size, location_id);
}
