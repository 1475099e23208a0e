/* Converts a kernel's crash into a fault, and lets an interrupt abort a kernel. Other signals are
   forwarded to the previous handler. */
#include <errno.h>
#include <execinfo.h>
#include <semaphore.h>
#include <sys/syscall.h> /* glibc has `gettid` and `tgkill` only since 2.30. */
#include <ucontext.h>

#include "interrupts.h"

#define STOP_SIGNAL SIGURG
enum { RETRY_US = 200, FAST_RETRY_COUNT = 2000 };

typedef void (*handler)(int, siginfo_t *, void *);
static const int CRASH_SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGABRT};
static struct sigaction previous[NSIG];
static sem_t interrupts;
static bool has_watchdog, is_checking;
static int64_t crashes_checked_at, interrupts_checked_at;

#if defined(__x86_64__)
#define PROGRAM_COUNTER(context) (((ucontext_t *)(context))->uc_mcontext.gregs[REG_RIP])
#define RESULT(context) (((ucontext_t *)(context))->uc_mcontext.gregs[REG_RAX])
#else
#define PROGRAM_COUNTER(context) (((ucontext_t *)(context))->uc_mcontext.pc)
#define RESULT(context) ((int64_t)((ucontext_t *)(context))->uc_mcontext.regs[0])
#endif

void ortlab_forward_signal(int number, siginfo_t *info, void *context) {
  const struct sigaction *action = &previous[number];
  if (action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN) {
    if (action->sa_flags & SA_SIGINFO) return action->sa_sigaction(number, info, context);
    return action->sa_handler(number);
  }
  if (number == STOP_SIGNAL || (action->sa_handler == SIG_IGN && info->si_code <= 0)) return;
  signal(number, SIG_DFL);
  raise(number);
}

static void handle_crash(int number, siginfo_t *info, void *context) {
  ortlab_thread *thread = ortlab_find_thread();
  ortlab_guard *guard = thread ? thread->guard : NULL;
  bool is_external = info->si_code <= 0 && info->si_pid != getpid();
  if (!guard || is_external) return ortlab_forward_signal(number, info, context);
  if (!guard->signal) { /* Otherwise `backtrace` itself crashed. */
    guard->signal = number;
    guard->address = info->si_code > 0 ? info->si_addr : NULL;
    /* Frames are return addresses, so the faulting address is incremented to match. */
    char *crash = (char *)PROGRAM_COUNTER(context);
    guard->frames[0] = crash + 1;
    guard->frame_count = 1;
    int count = 1 + backtrace(guard->frames + 1, ORTLAB_MAX_FRAMES - 1);
    for (int i = 1; i < count; i++)
      if (guard->frames[i] == crash) guard->frames[i] = crash + 1;
    guard->frame_count = count;
  }
  siglongjmp(guard->jump_buffer, 1);
}

/* Aborts the kernel only in its own code or in an interrupted system call: elsewhere it may hold a
   lock. A CUDA kernel's code includes the CUDA runtime, so it is never aborted. */
static void handle_stop(int number, siginfo_t *info, void *context) {
  ortlab_thread *thread = ortlab_find_thread();
  if (!thread || info->si_code != SI_TKILL || !thread->epoch)
    return ortlab_forward_signal(number, info, context);
  ortlab_guard *guard = thread->guard;
  uintptr_t program_counter = PROGRAM_COUNTER(context);
  bool is_safe = (program_counter >= thread->code_begin && program_counter < thread->code_end) ||
                 RESULT(context) == -EINTR;
  if (guard && ortlab_should_stop(guard->context->call) && is_safe && !guard->context->launch)
    siglongjmp(guard->jump_buffer, 1);
}

void ortlab_wake_watchdog(void) { sem_post(&interrupts); }

static void handle_interrupt(int number, siginfo_t *info, void *context) {
  if (ortlab_handle_expiry(info, context)) return;
  int error = errno;
  bool is_deferred = ortlab_defer_signal(info);
  ADD(ortlab_epoch, 1);
  ortlab_wake_watchdog();
  errno = error;
  if (!is_deferred) ortlab_forward_signal(number, info, context);
}

static void find_code_range(ortlab_thread *thread) {
  uintptr_t code = thread->code, begin, end;
  FILE *maps = fopen("/proc/self/maps", "re");
  if (!maps) return;
  while (fscanf(maps, "%" SCNxPTR "-%" SCNxPTR "%*[^\n]", &begin, &end) == 2)
    if (begin <= code && code < end)
      thread->code_end = 0, thread->code_begin = begin, thread->code_end = end;
  fclose(maps);
}

static bool signal_canceled_threads(void) {
  bool has_canceled = false;
  for (ortlab_thread *thread = LOAD(ortlab_threads); thread; thread = thread->next) {
    int64_t epoch = thread->epoch;
    if (!epoch || epoch >= LOAD(ortlab_canceled_before)) continue;
    has_canceled = true;
    if (!thread->guard) continue;
    if (thread->code < thread->code_begin || thread->code >= thread->code_end)
      find_code_range(thread);
    syscall(SYS_tgkill, getpid(), thread->id, STOP_SIGNAL);
  }
  return has_canceled;
}

/* Calls that finish within GRACE_US are not canceled. */
static void *run_watchdog(void *unused) {
  for (;;) {
    if (sem_wait(&interrupts)) continue;
    int64_t epoch = LOAD(ortlab_epoch);
    usleep(GRACE_US);
    __atomic_store_n(&ortlab_canceled_before, epoch, __ATOMIC_SEQ_CST);
    for (ortlab_thread *thread = LOAD(ortlab_threads); thread; thread = thread->next)
      thread->code_end = 0;
    if (signal_canceled_threads() && ortlab_python_hooks.interrupt) ortlab_python_hooks.interrupt();
    ortlab_expire_deferral();
    for (int attempt = 0; signal_canceled_threads() && LOAD(ortlab_epoch) == epoch; attempt++)
      usleep(attempt < FAST_RETRY_COUNT ? RETRY_US : 10 * RETRY_US);
  }
  return unused;
}

static void reset_after_fork(void) {
  has_watchdog = is_checking = false;
  ortlab_recheck_signals();
  ortlab_reset_deferral();
  ortlab_thread *forking_thread = ortlab_find_thread();
  for (ortlab_thread *thread = ortlab_threads; thread; thread = thread->next)
    if (thread != forking_thread) thread->epoch = 0, thread->guard = NULL, thread->in_use = false;
  if (forking_thread) forking_thread->id = syscall(SYS_gettid);
}

static void start_watchdog(void) {
  sigset_t full_mask, old_mask;
  sigfillset(&full_mask);
  pthread_sigmask(SIG_SETMASK, &full_mask, &old_mask); /* The watchdog inherits the mask. */
  pthread_t watchdog;
  sem_init(&interrupts, 0, 0);
  has_watchdog = !pthread_create(&watchdog, NULL, run_watchdog, NULL);
  pthread_sigmask(SIG_SETMASK, &old_mask, NULL);
}

static void install_handler(int number, handler function, int flags) {
  struct sigaction action = {.sa_sigaction = function, .sa_flags = SA_SIGINFO | SA_ONSTACK | flags};
  sigaction(number, NULL, &previous[number]);
  sigaction(number, &action, NULL);
}

__attribute__((cold)) static void check_crash_handlers(void) {
  static bool installed;
  struct sigaction current;
  if (!installed) {
    void *frame;
    backtrace(&frame, 1); /* Its first use loads a library, which a handler must not. */
    install_handler(STOP_SIGNAL, handle_stop, SA_NODEFER);
  }
  /* A handler installed later, such as faulthandler's, chains to this one. Removing an earlier
     handler uninstalls this one too. */
  sigaction(SIGSEGV, NULL, &current);
  if (installed && current.sa_handler != SIG_DFL) return;
  for (size_t i = 0; i < sizeof CRASH_SIGNALS / sizeof(int); i++) {
    int number = CRASH_SIGNALS[i];
    sigaction(number, NULL, &current);
    if (current.sa_sigaction != handle_crash) install_handler(number, handle_crash, SA_NODEFER);
  }
  installed = true;
}

__attribute__((cold)) static void check_interrupt_handler(void) {
  static bool has_fork_handler;
  struct sigaction current;
  if (!has_fork_handler) has_fork_handler = !pthread_atfork(NULL, NULL, reset_after_fork);
  if (!has_watchdog) start_watchdog();
  /* Python overwrites this handler on each `signal.signal`, which ipykernel calls for every cell.
     Only Python's C handler is replaced: any other may already chain to this one. */
  sigaction(SIGINT, NULL, &current);
  sighandler_t python = previous[SIGINT].sa_handler, actual = current.sa_handler;
  if (python ? actual == python : actual != SIG_DFL && actual != SIG_IGN)
    install_handler(SIGINT, handle_interrupt, current.sa_flags & SA_RESTART);
}

static void check_once_per_tick(int64_t *checked_at) {
  int64_t tick = get_time_ns(CLOCK_MONOTONIC_COARSE);
  if (tick == LOAD(*checked_at)) return;
  LOCK(is_checking);
  if (checked_at == &crashes_checked_at) check_crash_handlers();
  check_interrupt_handler();
  *checked_at = interrupts_checked_at = tick;
  UNLOCK(is_checking);
}

void ortlab_watch_signals(void) { check_once_per_tick(&crashes_checked_at); }

/* The crash handlers wait for the first kernel, so that they precede faulthandler's. */
void ortlab_watch_interrupts(void) { check_once_per_tick(&interrupts_checked_at); }

void ortlab_recheck_signals(void) { crashes_checked_at = interrupts_checked_at = 0; }
