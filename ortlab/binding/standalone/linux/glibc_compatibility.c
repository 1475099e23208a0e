/* Symbols that glibc 2.28 lacks, but that newer headers and a newer static libstdc++ refer to. This
   file includes no header of glibc, since those redirect the names. */
#include <asm/unistd.h>
#include <linux/fcntl.h>
#include <stdarg.h>

long syscall(long, ...);
int getentropy(void *, unsigned long);
int __isoc99_vsscanf(const char *, const char *, va_list);
int __isoc99_vfscanf(void *, const char *, va_list);

/* Zero is always safe: libstdc++ then uses atomic reference counts. */
char __libc_single_threaded;

/* For std::random_device. Like glibc's, it cannot report a failure. */
unsigned arc4random(void) {
  unsigned value;
  if (getentropy(&value, sizeof value)) __builtin_trap();
  return value;
}

/* On x86-64 and AArch64, the kernel's `struct stat` is glibc's. */
int stat(const char *path, void *result) {
  return syscall(__NR_newfstatat, AT_FDCWD, path, result, 0);
}
int fstat(int descriptor, void *result) { return syscall(__NR_fstat, descriptor, result); }
int stat64(const char *path, void *result) { return stat(path, result); }
int fstat64(int descriptor, void *result) { return fstat(descriptor, result); }

/* The C23 versions differ only in accepting the prefix "0b". */
#define DEFINE_STRTOL(type, name)                                  \
  type name(const char *, char **, int);                           \
  type __isoc23_##name(const char *text, char **end, int base) {   \
    return name(text, end, base);                                  \
  }
DEFINE_STRTOL(long, strtol)
DEFINE_STRTOL(long long, strtoll)
DEFINE_STRTOL(unsigned long, strtoul)
DEFINE_STRTOL(unsigned long long, strtoull)

#define DEFINE_SCANF(type, name)                              \
  int __isoc23_##name(type source, const char *format, ...) { \
    va_list arguments;                                        \
    va_start(arguments, format);                              \
    int count = __isoc99_v##name(source, format, arguments);  \
    va_end(arguments);                                        \
    return count;                                             \
  }
DEFINE_SCANF(const char *, sscanf)
DEFINE_SCANF(void *, fscanf)
