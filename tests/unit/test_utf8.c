#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "base/alloc.h"
#include "base/utf8.h"

#define BAD "\xef\xbf\xbd"

static const char *const cases[][2] = {
    {"a\xf0\x9f\xa6\x80\xc3\xa9", "a\xf0\x9f\xa6\x80\xc3\xa9"},
    {"ok\xf0\x9f", "ok" BAD},
    {"ok\xa9\n", "ok" BAD "\n"},
    {"\xf0\x9f\xf0\x9f\xa6\x80", BAD "\xf0\x9f\xa6\x80"},
    {"\xed\xa0\x80|\xc0\xaf|\xf4\x90\x80|\xe2\x82x", BAD BAD BAD "|" BAD BAD "|" BAD BAD BAD "|" BAD "x"},
};

static void expect_stream(struct str input, unsigned cuts, const char *want)
{
    struct utf8_stream stream = {0};
    struct buffer out = {0};
    for (size_t start = 0, end = 1; end <= input.length; end++) {
        if (end < input.length && !(cuts >> (end - 1) & 1))
            continue;
        utf8_stream_feed(&stream, str_slice(input, start, end), &out);
        assert_int_equal(utf8_valid_length(buffer_str(&out)), out.length);
        start = end;
    }
    utf8_stream_finish(&stream, &out);
    assert_string_equal(out.data, want);
    buffer_free(&out);
}

static void every_cut_gives_the_same_valid_text(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct str input = str_from(cases[i][0]);
        for (unsigned cuts = 0; cuts < 1u << (input.length - 1); cuts++)
            expect_stream(input, cuts, cases[i][1]);
    }
}

static void every_character_round_trips(void **state)
{
    (void)state;
    struct buffer out = {0};
    for (int32_t code = 0, back; code <= 0x10ffff; code = code == 0xd7ff ? 0xe000 : code + 1) {
        buffer_truncate(&out, 0);
        utf8_append(&out, code);
        assert_int_equal(utf8_decode(buffer_str(&out), &back), out.length);
        assert_int_equal(back, code);
    }
    buffer_free(&out);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_cut_gives_the_same_valid_text),
        cmocka_unit_test(every_character_round_trips),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
