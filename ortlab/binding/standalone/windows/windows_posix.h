/* The subset of POSIX that the runtime uses, for Windows. Each function supports only the arguments
   that the runtime passes. <windows.h> is confined to windows_posix.c, because of its macros. */
#pragma once
/* A jump out of a kernel restores the registers, and does not unwind the stack. */
#define __USE_MINGW_SETJMP_NON_SEH
#include <malloc.h>
#include <process.h>
#include <setjmp.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define sigjmp_buf jmp_buf
#define sigsetjmp(buffer, saves_mask) setjmp(buffer)
#define siglongjmp longjmp

#define aligned_alloc(alignment, size) _aligned_malloc(size, alignment)
#define aligned_free _aligned_free

enum { PROT_NONE = 0, PROT_READ = 1, PROT_WRITE = 2, MAP_PRIVATE = 0, MAP_ANONYMOUS = 0 };
#define MAP_FAILED NULL
#define getpagesize() 4096
#define mmap(address, size, protection, flags, file, offset) ortlab_map_pages(size, protection)
#define mprotect ortlab_protect_pages
#define munmap(address, size) ortlab_unmap_pages(address)
void *ortlab_map_pages(size_t size, int protection);
int ortlab_protect_pages(void *address, size_t size, int protection);
int ortlab_unmap_pages(void *address);

#define pthread_mutex_t void * /* An SRWLOCK. */
#define PTHREAD_MUTEX_INITIALIZER NULL
#define pthread_mutex_init(mutex, attributes) (void)(*(mutex) = NULL)
#define pthread_mutex_destroy(mutex) (void)(mutex)
#define pthread_mutex_lock ortlab_lock_mutex
#define pthread_mutex_unlock ortlab_unlock_mutex
void ortlab_lock_mutex(void **);
void ortlab_unlock_mutex(void **);

#define pthread_key_t uint32_t
#define pthread_key_create ortlab_create_thread_key
#define pthread_getspecific ortlab_get_thread_value
#define pthread_setspecific ortlab_set_thread_value
void ortlab_create_thread_key(uint32_t *key, void (*destructor)(void *));
void *ortlab_get_thread_value(uint32_t key);
void ortlab_set_thread_value(uint32_t key, void *value);

#define cpu_set_t int64_t
#define sched_getaffinity(process, size, set) (*(set) = ortlab_get_processor_count(), 0)
#define CPU_COUNT(set) (*(set))
int64_t ortlab_get_processor_count(void);

#define clock_gettime(clock, time) ortlab_read_monotonic_clock(time)
void ortlab_read_monotonic_clock(struct timespec *);
