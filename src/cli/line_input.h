/* Lines typed at a terminal: with editing and history, if libedit was found at build time. */
#pragma once

/* Returns the line without its end, or NULL at the end of input. The caller frees it. History is never saved. */
char *line_input_read(const char *prompt);
