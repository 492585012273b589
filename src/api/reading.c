#include "api/reading.h"

#include <strings.h>

#include "base/alloc.h"

enum { MAX_TOOLS = 1024, MAX_TOOL_NAME = 256 };

struct field read_message_list(const struct field *body)
{
    struct field messages = field_member(body, "messages");
    if (!field_count(&messages))
        field_fail(&messages, NULL, "is required, and must hold at least one message");
    return messages;
}

enum role read_role(const struct field *message)
{
    static const struct {
        const char *name;
        enum role role;
    } roles[] = {{"user", ROLE_USER},     {"assistant", ROLE_ASSISTANT}, {"tool", ROLE_TOOL},
                 {"system", ROLE_SYSTEM}, {"developer", ROLE_SYSTEM},    {"function", ROLE_TOOL},
                 {"human", ROLE_USER},    {"model", ROLE_ASSISTANT}};
    struct str name = field_required_text(message, "role");
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        if (!strcasecmp(name.data, roles[i].name))
            return roles[i].role;
    field_fail(message, "role", "must be system, developer, user, assistant or tool");
    return ROLE_USER;
}

void append_block(struct buffer *text, struct str block)
{
    if (text->length && block.length)
        buffer_append_char(text, '\n');
    buffer_append_str(text, block);
}

void append_image_note(struct buffer *text)
{
    append_block(text, STR("[An image was attached here, but this model cannot see it.]"));
}

void read_content_block(const struct field *block, struct buffer *text)
{
    if (field_has_type(block, json_type_string)) {
        append_block(text, field_text(block, NULL));
        return;
    }
    struct str type = field_text(block, "type");
    if (json_get(block->value, "text") || strstr(type.data, "text"))
        append_block(text, field_text(block, "text"));
    else if (str_equal(type, STR("refusal")))
        append_block(text, field_text(block, "refusal"));
    else if (strstr(type.data, "image"))
        append_image_note(text);
    else if (field_required_text(block, "type").length)
        append_block(text, STR("[A file was attached here, but this model cannot read it.]"));
}

void read_content(const struct field *parent, const char *key, struct buffer *text)
{
    struct field content = field_member(parent, key);
    if (field_has_type(&content, json_type_array)) {
        for (size_t i = 0; i < field_count(&content); i++) {
            struct field block = field_item(&content, i);
            read_content_block(&block, text);
        }
    } else if (field_has_type(&content, json_type_string)) {
        append_block(text, field_text(&content, NULL));
    } else if (content.value) {
        field_fail(&content, NULL, "must be a string or an array of blocks");
    }
}

static void read_assistant_extras(const struct field *item, struct message *message)
{
    static const char *const reasoning_keys[] = {"reasoning_content", "reasoning", "thinking"};
    for (size_t i = 0; i < COUNT_OF(reasoning_keys) && !message->reasoning.length; i++)
        buffer_append_str(&message->reasoning, json_str(json_get(item->value, reasoning_keys[i])));

    struct field calls = field_member(item, "tool_calls");
    for (size_t i = 0; i < field_count(&calls); i++) {
        struct field call = field_item(&calls, i), function = field_member(&call, "function");
        message_add_call(message, field_text(&call, "id"), field_text(&function, "name"),
                         json_get(function.value, "arguments"));
    }
}

struct message *read_chat_message(struct job *job, const struct field *item)
{
    struct message *message = conversation_add_message(&job->request.conversation, read_role(item), STR(""));
    read_content(item, "content", &message->text);
    if (message->role == ROLE_ASSISTANT)
        read_assistant_extras(item, message);
    if (message->role == ROLE_TOOL)
        buffer_append_str(&message->call_id, field_text(item, "tool_call_id"));
    return message;
}

void read_sampling(struct job *job, const struct field *options)
{
    struct sampling *sampling = &job->request.sampling;
    field_float(options, "temperature", 0, 100, &sampling->temperature);
    field_float(options, "top_p", 0, 1, &sampling->top_p);
    field_float(options, "min_p", 0, 1, &sampling->min_p);
    if (field_int(options, "top_k", -1, INT_MAX, &sampling->top_k))
        sampling->top_k = MAX(sampling->top_k, 0);

    struct field seed = field_member(options, "seed");
    if (field_has_type(&seed, json_type_int)) {
        int64_t value = json_object_get_int64(seed.value);
        sampling->seed = value < 0 ? (uint64_t)value : json_object_get_uint64(seed.value);
    } else if (seed.value) {
        field_fail(&seed, NULL, "must be a whole number");
    }

    struct penalties *penalties = &job->request.penalties;
    field_float(options, "presence_penalty", -2, 2, &penalties->presence);
    field_float(options, "frequency_penalty", -2, 2, &penalties->frequency);
    field_float(options, "repeat_penalty", 0.01, 100, &penalties->repetition);
    field_float(options, "repetition_penalty", 0.01, 100, &penalties->repetition);
}

static void read_stop(struct job *job, const struct field *stop)
{
    struct error err;
    if (!request_add_stop(&job->request, field_text(stop, NULL), &err))
        field_blame(stop, NULL, &err);
}

void read_stops(struct job *job, const struct field *parent, const char *key)
{
    struct field stops = field_member(parent, key);
    if (field_has_type(&stops, json_type_string)) {
        read_stop(job, &stops);
        return;
    }
    for (size_t i = 0; i < field_count(&stops); i++) {
        struct field stop = field_item(&stops, i);
        read_stop(job, &stop);
    }
}

void read_logprobs(struct job *job, const struct field *body)
{
    field_int(body, "top_logprobs", 0, MAX_TOP_LOGPROBS, &job->request.top_logprobs);
    job->request.logprobs = field_bool(body, "logprobs", false) || job->request.top_logprobs;
}

void read_effort(struct job *job, const struct field *parent, const char *key)
{
    static const struct {
        const char *name;
        enum effort effort;
    } levels[] = {{"none", EFFORT_DEFAULT}, {"minimal", EFFORT_LOW}, {"low", EFFORT_LOW}, {"medium", EFFORT_MEDIUM},
                  {"high", EFFORT_HIGH},    {"xhigh", EFFORT_MAX},   {"max", EFFORT_MAX}};
    struct conversation *conversation = &job->request.conversation;
    struct str name = field_text(parent, key);
    for (size_t i = 0; i < COUNT_OF(levels); i++) {
        if (strcasecmp(name.data, levels[i].name) != 0)
            continue;
        conversation->effort = levels[i].effort;
        if (conversation->thinking == THINKING_DEFAULT)
            conversation->thinking = levels[i].effort == EFFORT_DEFAULT ? THINKING_OFF : THINKING_ON;
        return;
    }
    if (name.length)
        field_fail(parent, key, "must be none, minimal, low, medium, high, xhigh or max");
}

void read_thinking_extensions(struct job *job)
{
    struct conversation *conversation = &job->request.conversation;
    if (json_get(job->body.value, "enable_thinking"))
        conversation->thinking = field_bool(&job->body, "enable_thinking", true) ? THINKING_ON : THINKING_OFF;
    conversation->template_variables = json_object_get(field_object(&job->body, "chat_template_kwargs"));
    field_int(&job->body, "thinking_budget", 0, INT_MAX, &job->request.thinking_budget);
}

void read_format(struct job *job, const struct field *format, const struct field *spec)
{
    if (!field_object(format, NULL) || field_is(format, "type", "text"))
        return;
    struct reply_format *wanted = &job->request.format;
    wanted->json = true;
    wanted->schema = field_object(spec, "schema");
    wanted->strict = field_bool(spec, "strict", false);
    if (field_is(format, "type", "json_schema") && !wanted->schema)
        field_fail(spec, "schema", "is required");
    if (!field_is(format, "type", "json_schema") && !field_is(format, "type", "json_object"))
        field_fail(format, "type", "must be text, json_object or json_schema");
}

struct tool *read_tool(struct job *job, const struct field *definition, struct str name, const char *schema_key)
{
    struct conversation *conversation = &job->request.conversation;
    if (name.length > MAX_TOOL_NAME || strcspn(name.data, "<>\"\\\n") != name.length)
        field_fail(definition, "name", "must be at most %d bytes, with no <, >, \", \\ or newline", MAX_TOOL_NAME);
    if (conversation->tool_count == MAX_TOOLS)
        field_fail(&job->body, "tools", "may hold at most %d tools", MAX_TOOLS);
    struct str description = field_text(definition, "description");
    struct json_object *schema = field_object(definition, schema_key);
    bool strict = field_bool(definition, "strict", false);
    if (job->fault.found)
        return NULL;
    struct tool *tool = conversation_add_tool(conversation, name, description, schema);
    tool->strict = strict;
    return tool;
}

void require_call(struct job *job, const struct field *tool_choice, struct str name)
{
    const struct conversation *conversation = &job->request.conversation;
    if (!conversation->tool_count)
        field_fail(tool_choice, NULL, "asks for a call, but the request declares no tool that this server can call");
    else if (name.length && !conversation_find_tool(conversation, name))
        field_fail(tool_choice, NULL, "names '%.100s', which is not among the tools", name.data);
    job->request.format.tool_choice = TOOL_CHOICE_REQUIRED;
    job->request.format.tool_name = name;
}
