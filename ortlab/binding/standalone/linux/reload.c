/* Loads the new code after the library's file has been replaced. */
#include <dlfcn.h>
#include <limits.h>
#include <sys/stat.h>

#include "library.h"

static char directory[PATH_MAX], *file_name;
static struct stat loaded_file;

__attribute__((constructor)) static void record_library_file(void) {
  Dl_info self;
  if (!dladdr(record_library_file, &self) || !realpath(self.dli_fname, directory) ||
      stat(directory, &loaded_file))
    return;
  file_name = strrchr(directory, '/');
  *file_name++ = 0;
}

/* dlopen returns the loaded library for a path that it knows, even if the file was replaced. Each
   reload therefore appends one more "/." to the directory. */
ortlab_register_function ortlab_load_replacement(void) {
  char path[2 * PATH_MAX];
  struct stat current_file;
  Dl_info self;
  if (!file_name || !dladdr(record_library_file, &self)) return NULL;
  size_t length = strlen(strcpy(path, directory));
  size_t loaded_length = strlen(self.dli_fname), name_length = strlen(file_name);
  do length += sprintf(path + length, "/.");
  while (length + 1 + name_length <= loaded_length && length < PATH_MAX - NAME_MAX);
  sprintf(path + length, "/%s", file_name);
  if (stat(path, &current_file) ||
      (current_file.st_ino == loaded_file.st_ino && current_file.st_dev == loaded_file.st_dev))
    return NULL;
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  return library ? (ortlab_register_function)dlsym(library, "RegisterCustomOps") : NULL;
}
