/* The input is a chat template. */
#include "fuzz/fuzz.h"

void fuzz(struct str input)
{
    struct model_text text = *fuzz_text();
    text.chat_template = (struct buffer){(char *)input.data, input.length, 0};
    fuzz_render(&text);
}
