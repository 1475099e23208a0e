/* The runtime's operating system functions, on Win32. */
#include "windows_posix.h"

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

static DWORD convert_protection(int protection) {
  return protection & PROT_WRITE ? PAGE_READWRITE : protection ? PAGE_READONLY : PAGE_NOACCESS;
}

void *ortlab_map_pages(size_t size, int protection) {
  return VirtualAlloc(NULL, size, MEM_RESERVE | MEM_COMMIT, convert_protection(protection));
}

int ortlab_protect_pages(void *address, size_t size, int protection) {
  DWORD previous;
  return size && !VirtualProtect(address, size, convert_protection(protection), &previous);
}

int ortlab_unmap_pages(void *address) { return !VirtualFree(address, 0, MEM_RELEASE); }

void ortlab_lock_mutex(void **mutex) { AcquireSRWLockExclusive((SRWLOCK *)mutex); }
void ortlab_unlock_mutex(void **mutex) { ReleaseSRWLockExclusive((SRWLOCK *)mutex); }

void ortlab_create_thread_key(uint32_t *key, void (*destructor)(void *)) {
  *key = FlsAlloc(destructor);
}
void *ortlab_get_thread_value(uint32_t key) { return FlsGetValue(key); }
void ortlab_set_thread_value(uint32_t key, void *value) { FlsSetValue(key, value); }

int64_t ortlab_get_processor_count(void) { return GetActiveProcessorCount(ALL_PROCESSOR_GROUPS); }

void ortlab_read_monotonic_clock(struct timespec *time) {
  LARGE_INTEGER counter, frequency;
  QueryPerformanceCounter(&counter);
  QueryPerformanceFrequency(&frequency);
  time->tv_sec = counter.QuadPart / frequency.QuadPart;
  time->tv_nsec = counter.QuadPart % frequency.QuadPart * 1000000000 / frequency.QuadPart;
}

/* The equivalent of -z nodelete. */
__attribute__((constructor)) static void pin_library(void) {
  HMODULE module;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS,
                     (LPCWSTR)pin_library, &module);
}
