/* Calls the matrix routines without a C library. Standard input has one request after another,
   each followed by the memory that it refers to; that memory is written to standard output. */
typedef long word;
typedef _Bool routine(word, word, word, word, word, word, word, word, word, word, word, word, word,
                      word);
extern routine ROUTINES;
static routine *const routines[] = {ROUTINES};
static _Alignas(64) char memory[1 << 24], scratch[2][1 << 22];
static int allocation_count;

void *NRT_Allocate(word size) { return size > sizeof *scratch ? 0 : scratch[allocation_count++]; }
void NRT_Free(void *data) { allocation_count--; }
void ortlab_poll_interrupt(void) {}
word ortlab_count_routine_tasks(word ns) { return 1 + ns % 4; }
void ortlab_run_routine_tasks(void (*task)(word, void *), word total, void *argument) {
  while (total--) task(total, argument);
}

#ifdef __x86_64__
enum { READ = 0, WRITE = 1, EXIT = 60 };
static word call_system(word number, word first, void *second, word third) {
  __asm__ volatile("syscall" : "+a"(number) : "D"(first), "S"(second), "d"(third)
                   : "rcx", "r11", "memory");
  return number;
}
#define ENTRY __attribute__((force_align_arg_pointer))
#else
enum { READ = 63, WRITE = 64, EXIT = 93 };
static word call_system(word number, word first, void *second, word third) {
  register word x8 __asm__("x8") = number, x0 __asm__("x0") = first, x2 __asm__("x2") = third;
  register void *x1 __asm__("x1") = second;
  __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
  return x0;
}
#define ENTRY
#endif

static void transfer_bytes(word number, char *data, word size) {
  for (word count; size; data += count, size -= count)
    if ((count = call_system(number, number == WRITE, data, size)) <= 0) call_system(EXIT, 0, 0, 0);
}

ENTRY void _start(void) {
  /* 14 arguments; the routine; the memory size; a bit for each argument that is an offset. */
  for (word r[17];;) {
    transfer_bytes(READ, (char *)r, sizeof r);
    transfer_bytes(READ, memory, r[15]);
    for (int index = 0; index < 14; index++) r[index] += (r[16] >> index & 1) * (word)memory;
    routines[r[14]](r[0], r[1], r[2], r[3], r[4], r[5], r[6], r[7], r[8], r[9], r[10], r[11], r[12],
                    r[13]);
    transfer_bytes(WRITE, memory, r[15]);
  }
}
