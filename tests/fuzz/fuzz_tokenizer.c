/* The input is tokenizer.json, tokenizer_config.json, generation_config.json and a text, with NULs between. */
#include "fuzz/fuzz.h"

void fuzz(struct str input)
{
    fuzz_write("tokenizer.json", fuzz_take_part(&input));
    fuzz_write("tokenizer_config.json", fuzz_take_part(&input));
    fuzz_write("generation_config.json", fuzz_take_part(&input));
    fuzz_read_text(".", input);
}
