/* The input is a GGUF file. */
#include "fuzz/fuzz.h"

void fuzz(struct str input)
{
    fuzz_write("input.gguf", input);
    fuzz_read_weights("input.gguf");
    fuzz_read_text("input.gguf", STR("A  sample, <think>12"));
}
