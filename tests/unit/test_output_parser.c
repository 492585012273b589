/* Every case is fed whole, byte by byte and cut in two at each position, and must give the same parts. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/alloc.h"
#include "base/utf8.h"
#include "chat/json_repair.h"
#include "chat/output_parser.h"

#define PARAMETER(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"
#define CALL(name, parameters) "<tool_call>\n<function=" name ">\n" parameters "</function>\n</tool_call>"
#define READ_A CALL("read", PARAMETER("path", "a.c"))
#define READ_A_PART "read[{\"path\":\"a.c\"}]"
#define REPLACEMENT "\xef\xbf\xbd"

struct setting {
    enum reasoning_start reasoning;
    bool no_tools, cut_short;
    const char *stops[3];
};

static struct conversation tools;

static void declare(const char *name, const char *schema)
{
    struct json_object *parameters = json_tokener_parse(schema);
    assert_non_null(parameters);
    conversation_add_tool(&tools, str_from(name), STR(""), parameters);
    json_object_put(parameters);
}

static int declare_tools(void **state)
{
    (void)state;
    declare("read", "{'properties':{'path':{'type':'string'}}}");
    declare("write", "{'properties':{'path':{'type':'string'},'text':{'type':'string'}}}");
    declare("tune", "{'properties':{'id':{'type':'string'},'n':{'type':['integer','null']},'on':{'type':'boolean'},"
                    "'note':{'type':'string'},'span':{'anyOf':[{'type':'object'},{'type':'null'}]},"
                    "'code':{'$ref':'#/$defs/code'},'level':{'enum':['1','2']},'loop':{'$ref':'#/properties/loop'},"
                    "'label':{'type':['string','null']},'list':{'type':'array'}},"
                    "'$defs':{'code':{'allOf':[{'type':'string'}]}}}");
    return 0;
}

static int free_tools(void **state)
{
    (void)state;
    conversation_free(&tools);
    return 0;
}

/* Writes parts as think[...], text[...] and NAME[...]. One that was cut ends in '~'. */
static void transcribe(void *context, enum output_event event, enum part_kind kind, struct str text)
{
    static const char *const labels[] = {[PART_REASONING] = "think", [PART_CONTENT] = "text", [PART_CALL] = ""};
    assert_int_equal(utf8_valid_length(text), text.length);
    if (event == OUTPUT_BEGIN)
        buffer_printf(context, "%s%.*s[", labels[kind], STR_ARGS(text));
    else if (event == OUTPUT_TEXT)
        buffer_append_str(context, text);
    else
        buffer_append_char(context, event == OUTPUT_END ? ']' : '~');
}

/* The first piece has `first` bytes, and the others `step`. */
static void parse(struct setting setting, struct str output, size_t first, size_t step, struct buffer *parts)
{
    struct buffer stops[COUNT_OF(setting.stops)] = {0};
    struct output_rules rules = {setting.reasoning, setting.no_tools ? NULL : &tools, stops, 0, transcribe, parts};
    for (; setting.stops[rules.stop_count]; rules.stop_count++)
        buffer_append_str(&stops[rules.stop_count], str_from(setting.stops[rules.stop_count]));
    struct output_parser *parser = output_parser_new(&rules);
    for (size_t at = 0, length = first; at < output.length; at += length, length = step)
        if (!output_parser_feed(parser, str_slice(output, at, MIN(at + length, output.length))))
            break;
    output_parser_finish(parser, !setting.cut_short);
    if (output_parser_stop(parser))
        buffer_printf(parts, "stop[%s]", output_parser_stop(parser)->data);
    output_parser_free(parser);
    for (int i = 0; i < rules.stop_count; i++)
        buffer_free(&stops[i]);
}

static void check(struct setting setting, const char *output, const char *expected)
{
    struct str text = str_from(output);
    for (size_t first = 0; first <= text.length; first++) {
        struct buffer parts = {0};
        parse(setting, text, first, first ? text.length : 1, &parts);
        assert_string_equal(buffer_str(&parts).data, expected);
        buffer_free(&parts);
    }
}

static const struct setting plain = {.reasoning = REASONING_CLOSED}, thinking = {.reasoning = REASONING_OPEN};

static void reasoning_is_split_from_content(void **state)
{
    (void)state;
    struct setting optional = {.reasoning = REASONING_OPTIONAL};
    check(thinking, "\nA b.\n\nC.\n</think>\n\n    indented\n", "think[A b.\n\nC.]text[    indented\n]");
    check(thinking, "\n</think>\n\nHi", "text[Hi]");
    check(thinking, "Never closed </thi", "think[Never closed </thi]");
    check(optional, "<think>\nA\n</think>\n\nB", "think[A]text[B]");
    check(optional, " <thin air> <think>", "text[ <thin air> <think>]");
    check(plain, "a </think> b", "text[a </think> b]");
    check(plain, "", "");
}

static void calls_that_end_the_reasoning_count(void **state)
{
    (void)state;
    check(thinking, "I need the file.\n" READ_A, "think[I need the file.]" READ_A_PART);
    check(thinking, "I need the file.\n" READ_A "\n</think>", "think[I need the file.]" READ_A_PART);
    check(thinking, READ_A "\n" READ_A "\n</think>\n\n", READ_A_PART READ_A_PART);
    check(thinking, "Use <tool_call>:\n" READ_A, "think[Use <tool_call>:]" READ_A_PART);
}

static void calls_drafted_in_the_reasoning_do_not(void **state)
{
    (void)state;
    check(thinking, "Calls begin with <tool_call> and <function=...>.\n</think>\n\nNo tool is needed.",
          "think[Calls begin with <tool_call> and <function=...>.]text[No tool is needed.]");
    check(thinking, READ_A "\nOr not.\n</think>", "think[" READ_A "\nOr not.]");
    check(thinking, READ_A "\n</think>\n\n" READ_A, "think[" READ_A "]" READ_A_PART);
    check(thinking, CALL("unknown", ""), "think[" CALL("unknown", "") "]");
    check((struct setting){.reasoning = REASONING_OPEN, .cut_short = true}, READ_A, "think[" READ_A "]");
}

static void the_schema_types_arguments(void **state)
{
    (void)state;
    check(plain,
          CALL("tune", PARAMETER("span", "{\"to\": 9}") PARAMETER("n", "3") PARAMETER("on", "true")
                           PARAMETER("note", "null") PARAMETER("id", "42")),
          "tune[{\"span\":{\"to\":9},\"n\":3,\"on\":true,\"note\":\"null\",\"id\":\"42\"}]");
    check(plain, CALL("tune", PARAMETER("code", "7") PARAMETER("level", "1") PARAMETER("loop", "1")),
          "tune[{\"code\":\"7\",\"level\":\"1\",\"loop\":1}]");
    check(plain, CALL("tune", PARAMETER("on", "False") PARAMETER("n", "None") PARAMETER("list", "['a\"', True,]")),
          "tune[{\"on\":false,\"n\":null,\"list\":[\"a\\\"\",true]}]");
    check(plain, CALL("tune", PARAMETER("label", "null") PARAMETER("label", "null and void") PARAMETER("label", "5")),
          "tune[{\"label\":null,\"label\":\"null and void\",\"label\":\"5\"}]");
    check(plain, CALL("tune", PARAMETER("n", "123456789012345678901234567890") PARAMETER("list", "[1, oops")),
          "tune[{\"n\":123456789012345678901234567890,\"list\":\"[1, oops\"}]");
    check(plain, CALL("tune", PARAMETER("x", "007") PARAMETER("y", "1.5e3") PARAMETER("z", "\"quoted\"")),
          "tune[{\"x\":\"007\",\"y\":1.5e3,\"z\":\"\\\"quoted\\\"\"}]");
}

static void values_keep_their_white_space_and_tags(void **state)
{
    (void)state;
    check(plain, CALL("write", PARAMETER("path", "Makefile") PARAMETER("text", "\tcc main.c \n")),
          "write[{\"path\":\"Makefile\",\"text\":\"\\tcc main.c \\n\"}]");
    check(plain, CALL("write", PARAMETER("text", "if (a < b && c) puts(\"</parameter></tool_call>&lt;\");")),
          "write[{\"text\":\"if (a < b && c) puts(\\\"</parameter></tool_call>&lt;\\\");\"}]");
    check(plain, CALL("write", PARAMETER("text", "a\n</parameter>\nb")), "write[{\"text\":\"a\\n</parameter>\\nb\"}]");
    check(plain, CALL("write", PARAMETER("path", "") "<parameter=text>\n</parameter>\n"),
          "write[{\"path\":\"\",\"text\":\"\"}]");
}

static void content_holds_no_markup(void **state)
{
    (void)state;
    check(plain, "Two.\n\n" READ_A "\n" CALL("tune", "") "\n", "text[Two.]" READ_A_PART "tune[{}]");
    check(plain, "\n" READ_A "\nAfter.", READ_A_PART "text[After.]");
    check(plain, "A <tool_call> tag, <tool_call>{x} and <tool_call>",
          "text[A <tool_call> tag, <tool_call>{x} and <tool_call>]");
    check((struct setting){.no_tools = true}, READ_A, "text[" READ_A "]");
}

static void a_cut_call_is_not_closed(void **state)
{
    (void)state;
    struct setting cut = {.cut_short = true};
    check(cut, READ_A "\n<tool_call>\n<function=write>\n<parameter=text>\nint x",
          READ_A_PART "write[{\"text\":\"int x~");
    check(cut, "Wait.\n<tool_call>\n<function=wr", "text[Wait.]");
    check(cut, "<tool_call>\n{\"name\": \"read\", \"arguments\": {\"path\": \"a", "read[{\"path\":\"a~");
}

static void hermes_calls_are_read(void **state)
{
    (void)state;
    check(plain, "<tool_call>\n{\"name\": \"read\", \"arguments\": {\"path\": \"a.c\"}}\n</tool_call>", READ_A_PART);
    check(plain, "<tool_call>{\"arguments\": {\"path\": \"a.c\"}, \"name\": \"read\"}</tool_call>", READ_A_PART);
    check(plain, "<tool_call>{\"name\":\"read\",\"arguments\":\"{\\\"path\\\":\\\"a.c\\\"}\"}</tool_call>",
          READ_A_PART);
    check(plain, "<tool_call>{\"name\": \"read\", \"arguments\": {\"path\": \"a.c\"}\n</tool_call>", READ_A_PART);
    check(plain, "<tool_call>{\"name\": \"tune\"}</tool_call>", "tune[{}]");
    check(plain,
          "<tool_call>{\"name\": \"write\", \"arguments\": {\"text\": \"} </tool_call>\\\"\n\\\\\"}}</tool_call>",
          "write[{\"text\":\"} </tool_call>\\\"\\n\\\\\"}]");
}

static void characters_are_never_split(void **state)
{
    (void)state;
    check(plain, "\xf0\x9f\xa6\x80", "text[\xf0\x9f\xa6\x80]");
    check((struct setting){.cut_short = true}, "ok\xf0\x9f", "text[ok" REPLACEMENT "]");
    check(plain, "ok\xa9\n" READ_A, "text[ok" REPLACEMENT "]" READ_A_PART);
}

static void stop_strings_count_in_content_alone(void **state)
{
    (void)state;
    check((struct setting){.reasoning = REASONING_OPEN, .stops = {"END"}},
          "I will finish with END.\n</think>\n\nBlue. END more", "think[I will finish with END.]text[Blue. ]stop[END]");
    check((struct setting){.stops = {"a.c"}}, READ_A, READ_A_PART);
    check((struct setting){.stops = {"abc", "b"}}, "xabd", "text[xa]stop[b]");
    check((struct setting){.stops = {"ab", "a"}}, "xab", "text[x]stop[a]");
    check((struct setting){.stops = {"END"}}, "the EN", "text[the EN]");
}

static void note_arguments(void *context, enum output_event event, enum part_kind kind, struct str text)
{
    if (event == OUTPUT_TEXT && kind == PART_CALL)
        buffer_append_str(context, text);
}

static void strings_are_passed_on_as_they_are_written(void **state)
{
    (void)state;
    struct buffer sent = {0};
    struct output_parser *parser =
        output_parser_new(&(struct output_rules){.tools = &tools, .emit = note_arguments, .context = &sent});
    output_parser_feed(parser, STR("<tool_call>\n<function=write>\n<parameter=text>\nint x"));
    assert_string_equal(sent.data, "{\"text\":\"int x");
    output_parser_free(parser);
    buffer_free(&sent);
}

static void any_output_gives_the_same_parts_however_it_is_cut(void **state)
{
    (void)state;
    static const char pieces[][64] = {"<think>",
                                      "</think>",
                                      "<tool_call>",
                                      "</tool_call>",
                                      "<tool_call>\n<function=tune>\n",
                                      "</function>",
                                      "\n",
                                      " ",
                                      "<parameter=note>\n",
                                      "<parameter=label>\n",
                                      "<parameter=n>",
                                      "\n</parameter>\n",
                                      "null",
                                      "1",
                                      "a",
                                      "\"",
                                      "\\",
                                      "{",
                                      "}",
                                      "<",
                                      "<tool_call>{\"name\":\"read\"",
                                      ",\"arguments\":{",
                                      "E",
                                      "ND",
                                      "\xe2\x82",
                                      "\xac"};
    for (uint64_t seed = 0; seed < 20000; seed++) {
        struct buffer output = {0}, whole = {0}, cut = {0};
        uint64_t bits = sample_mix(seed + 1);
        struct setting setting = {bits % 3, false, bits >> 8 & 1, {bits >> 9 & 1 ? "END" : NULL, "a\n"}};
        for (uint64_t i = 0; i < 16; i++)
            buffer_append_str(&output, str_from(pieces[sample_mix(bits + i) % COUNT_OF(pieces)]));
        parse(setting, buffer_str(&output), output.length, 1, &whole);
        parse(setting, buffer_str(&output), 1, 1 + seed % 5, &cut);
        if (!str_equal(buffer_str(&whole), buffer_str(&cut)))
            fail_msg("seed %d: %s\n%s\n%s", (int)seed, output.data, whole.data, cut.data);
        buffer_free(&output);
        buffer_free(&whole);
        buffer_free(&cut);
    }
}

static void what_is_no_json_is_not_repaired(void **state)
{
    (void)state;
    static const char *const texts[] = {"",      "01",      "1.",  "-",      "[1 2]", "[,]",
                                        "{a:1}", "\"\\x\"", "\"a", "truest", "1 2"};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        struct buffer out = {0};
        assert_false(json_repair(str_from(texts[i]), &out));
        assert_int_equal(out.length, 0);
        buffer_free(&out);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reasoning_is_split_from_content),
        cmocka_unit_test(calls_that_end_the_reasoning_count),
        cmocka_unit_test(calls_drafted_in_the_reasoning_do_not),
        cmocka_unit_test(the_schema_types_arguments),
        cmocka_unit_test(values_keep_their_white_space_and_tags),
        cmocka_unit_test(content_holds_no_markup),
        cmocka_unit_test(a_cut_call_is_not_closed),
        cmocka_unit_test(hermes_calls_are_read),
        cmocka_unit_test(characters_are_never_split),
        cmocka_unit_test(stop_strings_count_in_content_alone),
        cmocka_unit_test(strings_are_passed_on_as_they_are_written),
        cmocka_unit_test(any_output_gives_the_same_parts_however_it_is_cut),
        cmocka_unit_test(what_is_no_json_is_not_repaired),
    };
    return cmocka_run_group_tests(tests, declare_tools, free_tools);
}
