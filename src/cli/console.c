#include "cli/console.h"

#include <stdatomic.h>
#include <unistd.h>

static atomic_bool errors_only;

void console_log(enum log_level level, const char *line)
{
    static const char *const prefixes[] = {[LOG_INFO] = "", [LOG_WARNING] = "warning: ", [LOG_ERROR] = "error: "};
    if (level == LOG_ERROR || !errors_only)
        fprintf(stderr, "%s%s\n", prefixes[level], line);
}

void console_show_errors_only(void)
{
    errors_only = true;
}

void console_print(FILE *stream, struct str text)
{
    bool terminal = isatty(fileno(stream));
    for (size_t i = 0; i < text.length; i++) {
        unsigned char byte = (unsigned char)text.data[i];
        bool c1 = byte == 0xc2 && i + 1 < text.length && (unsigned char)text.data[i + 1] < 0xa0;
        if (terminal && c1)
            fprintf(stream, "\\x%02x", (unsigned char)text.data[++i]);
        else if (terminal && ((byte < ' ' && byte != '\n' && byte != '\t') || byte == 0x7f))
            fprintf(stream, "\\x%02x", byte);
        else
            putc(byte, stream);
    }
    fflush(stream);
}
