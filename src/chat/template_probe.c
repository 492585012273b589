/* Finds what a template accepts by rendering small conversations, whose texts are words that no template spells. */
#include "base/alloc.h"
#include "chat/template.h"

#define SYSTEM "Zsystem"
#define USER "Zuser"
#define REPLY "Zreply"
#define FOLLOW_UP "Zfollow"
#define RESULT "Zresult"
#define TOOL "Ztool"
#define DESCRIPTION "Zdescription"

static void add(struct conversation *conversation, enum role role, const char *text)
{
    conversation_add_message(conversation, role, str_from(text));
}

/* Whether it renders, with all of `expected` in that order. The list ends with NULL. */
static bool shows(const struct chat_template *template, const struct conversation *conversation,
                  const char *const *expected)
{
    struct jinja_output output;
    struct error ignored;
    bool ok = chat_template_render(template, conversation, &output, &ignored);
    for (struct str rest = output.text.bytes; ok && *expected; expected++) {
        size_t found = str_find(rest, str_from(*expected));
        ok = found != SIZE_MAX;
        rest = str_slice(rest, ok ? found : 0, rest.length);
    }
    jinja_output_free(&output);
    return ok;
}

#define SHOWS(template, conversation, ...) shows(template, conversation, (const char *const[]){__VA_ARGS__, NULL})

static bool check_plain_chat(const struct chat_template *template, struct error *err)
{
    struct conversation conversation = {0};
    add(&conversation, ROLE_USER, USER);
    struct jinja_output output;
    bool ok = chat_template_render(template, &conversation, &output, err) &&
              (str_contains(output.text.bytes, STR(USER)) || failure(err, "it leaves out the user's message"));
    jinja_output_free(&output);
    conversation_free(&conversation);
    return ok;
}

static void probe_system(struct chat_template *template)
{
    struct conversation conversation = {0};
    add(&conversation, ROLE_SYSTEM, SYSTEM);
    add(&conversation, ROLE_USER, USER);
    template->takes_system = true;
    template->takes_system = SHOWS(template, &conversation, SYSTEM, USER);
    conversation_free(&conversation);
}

/* A system turn is written as the last user turn of `conversation` is, with the role's name changed. */
static bool learn_system_turn(struct chat_template *template, const struct conversation *conversation)
{
    struct jinja_output output;
    struct error ignored;
    struct str turn = STR("");
    if (chat_template_render(template, conversation, &output, &ignored)) {
        struct jinja_span span = output.spans[conversation->message_count - 1];
        turn = str_slice(output.text.bytes, span.start, span.end);
    }
    size_t role = str_find(turn, STR("user")), content = str_find(turn, STR(FOLLOW_UP));
    bool learned = role < content && content != SIZE_MAX;
    if (learned) {
        buffer_printf(&template->system_opener, "%.*ssystem%.*s", STR_ARGS(str_slice(turn, 0, role)),
                      STR_ARGS(str_slice(turn, role + strlen("user"), content)));
        buffer_append_str(&template->system_closer, str_slice(turn, content + strlen(FOLLOW_UP), turn.length));
    }
    jinja_output_free(&output);
    return learned;
}

static void probe_late_system(struct chat_template *template)
{
    struct conversation conversation = {0};
    add(&conversation, ROLE_USER, USER);
    add(&conversation, ROLE_ASSISTANT, REPLY);
    add(&conversation, ROLE_USER, FOLLOW_UP);
    bool can_splice = template->takes_system && learn_system_turn(template, &conversation);
    add(&conversation, ROLE_SYSTEM, SYSTEM);
    template->late_system = LATE_SYSTEM_PASSED;
    if (!SHOWS(template, &conversation, FOLLOW_UP, SYSTEM))
        template->late_system = can_splice ? LATE_SYSTEM_SPLICED : LATE_SYSTEM_AS_USER;
    conversation_free(&conversation);
}

static void probe_tools(struct chat_template *template)
{
    struct conversation conversation = {0};
    struct json_object *schema, *arguments = json_object_new_string("{\"path\": \"a\"}");
    struct error ignored;
    json_parse(STR("{\"type\": \"object\", \"properties\": {\"path\": {\"type\": \"string\"}}}"), &schema, &ignored);
    conversation_add_tool(&conversation, STR(TOOL), STR(DESCRIPTION), schema);
    add(&conversation, ROLE_USER, USER);
    message_add_call(conversation_add_message(&conversation, ROLE_ASSISTANT, STR("")), STR("call00001"), STR(TOOL),
                     arguments);
    add(&conversation, ROLE_TOOL, RESULT);

    template->takes_tools = true;
    if (SHOWS(template, &conversation, DESCRIPTION, "<tool_call>\n<function=" TOOL ">\n<parameter=path>\na\n", RESULT))
        template->traits.call_form = CALL_FORM_QWEN35;
    else
        template->takes_tools = SHOWS(template, &conversation, DESCRIPTION, "<tool_call>\n{\"name\": \"" TOOL, RESULT);
    json_object_put(schema);
    json_object_put(arguments);
    conversation_free(&conversation);
}

static void probe_efforts(struct chat_template *template, struct str source)
{
    static const char *const candidates[EFFORT_MAX + 1][2] = {
        [EFFORT_LOW] = {"low", "medium"},
        [EFFORT_MEDIUM] = {"medium", "high"},
        [EFFORT_HIGH] = {"high", "xhigh"},
        [EFFORT_MAX] = {"xhigh", "high"},
    };
    struct conversation conversation = {.thinking = THINKING_ON};
    add(&conversation, ROLE_USER, USER);
    for (conversation.effort = EFFORT_LOW; conversation.effort <= EFFORT_MAX; conversation.effort++) {
        const char **word = &template->efforts[conversation.effort];
        for (size_t i = 0; !*word && i < COUNT_OF(candidates[0]); i++) {
            *word = candidates[conversation.effort][i];
            bool unheard_of = !strcmp(*word, "xhigh") && !str_contains(source, STR("xhigh"));
            if (unheard_of || !SHOWS(template, &conversation, USER))
                *word = NULL;
        }
    }
    conversation_free(&conversation);
}

bool chat_template_open(struct chat_template *template, const struct model_text *text, struct error *err)
{
    struct str source = buffer_str(&text->chat_template);
    *template = (struct chat_template){.text = text, .jinja = jinja_parse(source, err)};
    if (!template->jinja || !check_plain_chat(template, err))
        return false;
    template->traits.thinks = str_contains(source, STR("<think>")) || str_contains(source, STR("</think>"));
    template->takes_reasoning = str_contains(source, STR("reasoning_content"));
    probe_system(template);
    probe_late_system(template);
    probe_tools(template);
    if (str_contains(source, STR("reasoning_effort")))
        probe_efforts(template, source);
    return true;
}

void chat_template_free(struct chat_template *template)
{
    jinja_free(template->jinja);
    buffer_free(&template->system_opener);
    buffer_free(&template->system_closer);
}
