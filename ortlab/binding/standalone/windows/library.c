/* The parts of an exported library that differ on Windows. */
#include "library.h"

/* Windows does not allow the file of a loaded library to be replaced. */
ortlab_register_function ortlab_load_replacement(void) { return NULL; }

/* What `assert` calls. */
void __wrap__assert(const char *condition) { ortlab_error("assertion failed: %s", condition); }
void __wrap__wassert(const wchar_t *condition) { ortlab_error("assertion failed: %ls", condition); }
