/* The build key: the text by which an exported library matches a node with a compiled kernel. */
#include "internal.h"

void ortlab_append_text(char **text, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  size_t length = *text ? strlen(*text) : 0, added_size = vsnprintf(NULL, 0, format, arguments) + 1;
  va_end(arguments);
  char *extended = realloc(*text, length + added_size);
  if (!extended) return;
  va_start(arguments, format);
  vsnprintf((*text = extended) + length, added_size, format, arguments);
  va_end(arguments);
}

char *ortlab_format_build_key(const ortlab_key_field *fields, int64_t count) {
  char *key = calloc(1, 1);
  for (const ortlab_key_field *field = fields; field < fields + count; field++) {
    if (field->dependence == ORTLAB_NOTHING) continue;
    ortlab_append_text(&key, "%s%s%s", *key ? ", " : "", field->name,
                       field->dependence == ORTLAB_OPERAND ? ": " : "=");
    if (!field->type)
      ortlab_append_text(&key, "None");
    else if (field->dependence == ORTLAB_PRESENCE)
      ortlab_append_text(&key, "...");
    else if (field->text)
      ortlab_append_text(&key, "'%s'", field->text);
    else
      ortlab_append_text(&key, "%s", ortlab_get_type_name(field->type));
    if (field->type && field->dependence == ORTLAB_ELEMENT_AND_RANK)
      ortlab_append_text(&key, " of rank %" PRId64, field->rank);
  }
  return key;
}
