/* The input is config.json, a NUL, and model.safetensors. */
#include "fuzz/fuzz.h"

void fuzz(struct str input)
{
    fuzz_write("config.json", fuzz_take_part(&input));
    fuzz_write("model.safetensors", input);
    fuzz_read_weights(".");
}
