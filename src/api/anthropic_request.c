#include "api/anthropic.h"
#include "api/reading.h"

/* Claude Code opens its system prompt with a line whose hash changes, which would defeat the cache. */
static struct str without_billing_line(struct str text)
{
    if (!str_starts_with(text, STR("x-anthropic-billing-header:")))
        return text;
    const char *newline = memchr(text.data, '\n', text.length);
    return str_slice(text, newline ? (size_t)(newline - text.data) + 1 : text.length, text.length);
}

static void read_system(struct job *job)
{
    struct buffer text = {0};
    read_content(&job->body, "system", &text);
    struct str kept = without_billing_line(buffer_str(&text));
    if (kept.length)
        conversation_add_message(&job->request.conversation, ROLE_SYSTEM, kept);
    buffer_free(&text);
}

static void read_tools(struct job *job)
{
    struct field tools = field_member(&job->body, "tools");
    for (size_t i = 0; i < field_count(&tools); i++) {
        struct field definition = field_item(&tools, i);
        if (field_text(&definition, "type").length && !field_is(&definition, "type", "custom"))
            continue; /* a hosted tool */
        struct tool *tool = read_tool(job, &definition, field_required_text(&definition, "name"), "input_schema");
        if (tool)
            tool->deferred = field_bool(&definition, "defer_loading", false);
    }

    struct field choice = field_member(&job->body, "tool_choice");
    job->request.format.single_call = field_bool(&choice, "disable_parallel_tool_use", false);
    if (field_is(&choice, "type", "tool"))
        require_call(job, &choice, field_required_text(&choice, "name"));
    else if (field_is(&choice, "type", "any"))
        require_call(job, &choice, STR(""));
    else if (field_is(&choice, "type", "none"))
        job->request.format.tool_choice = TOOL_CHOICE_NONE;
    else if (choice.value && !field_is(&choice, "type", "auto"))
        field_fail(&choice, "type", "must be auto, any, tool or none");
}

/* A deferred tool is shown where it was loaded. In the list at the head, it would change every token after it. */
static void read_tool_reference(struct job *job, const struct field *block, struct buffer *text)
{
    struct str name = field_text(block, "tool_name");
    const struct tool *tool = conversation_find_tool(&job->request.conversation, name);
    append_block(text, STR("You can now call this tool: "));
    json_write(text, "{'name':'%.*s'", STR_ARGS(name));
    if (tool && tool->deferred) {
        json_write(text, ",'description':'%.*s','parameters':", STR_ARGS(buffer_str(&tool->description)));
        json_write_value(text, tool->parameters);
    }
    json_write(text, "}");
}

static void read_input_block(struct job *job, const struct field *block, struct buffer *text)
{
    struct json_object *source = json_get(block->value, "source");
    if (field_is(block, "type", "tool_reference"))
        read_tool_reference(job, block, text);
    else if (field_is(block, "type", "search_result"))
        read_content(block, "content", text);
    else if (field_is(block, "type", "document") && str_equal(json_str(json_get(source, "type")), STR("text")))
        append_block(text, json_str(json_get(source, "data")));
    else
        read_content_block(block, text);
}

static void read_tool_result(struct job *job, const struct field *block)
{
    struct message *result = conversation_add_message(&job->request.conversation, ROLE_TOOL, STR(""));
    buffer_append_str(&result->call_id, field_text(block, "tool_use_id"));
    struct field content = field_member(block, "content");
    if (!field_has_type(&content, json_type_array)) {
        read_content(block, "content", &result->text);
        return;
    }
    for (size_t i = 0; i < field_count(&content); i++) {
        struct field item = field_item(&content, i);
        read_input_block(job, &item, &result->text);
    }
}

/* Each tool result is a message of its own, and so is each run of other blocks. */
static void read_input_blocks(struct job *job, enum role role, const struct field *content)
{
    struct message *message = NULL;
    for (size_t i = 0; i < field_count(content); i++) {
        struct field block = field_item(content, i);
        if (field_is(&block, "type", "tool_result")) {
            read_tool_result(job, &block);
            message = NULL;
            continue;
        }
        if (!message)
            message = conversation_add_message(&job->request.conversation, role, STR(""));
        read_input_block(job, &block, &message->text);
    }
}

/* Blocks from hosted tools, and redacted thinking, mean nothing to another model. */
static void read_assistant_blocks(struct job *job, const struct field *content)
{
    struct message *message = conversation_add_message(&job->request.conversation, ROLE_ASSISTANT, STR(""));
    for (size_t i = 0; i < field_count(content); i++) {
        struct field block = field_item(content, i);
        if (field_is(&block, "type", "thinking"))
            append_block(&message->reasoning, field_text(&block, "thinking"));
        else if (field_is(&block, "type", "tool_use"))
            message_add_call(message, field_text(&block, "id"), field_text(&block, "name"),
                             json_get(block.value, "input"));
        else if (field_is(&block, "type", "text") || !field_has_type(&block, json_type_object))
            read_content_block(&block, &message->text);
    }
}

static void read_messages(struct job *job)
{
    struct conversation *conversation = &job->request.conversation;
    struct field messages = read_message_list(&job->body);
    for (size_t i = 0; i < field_count(&messages); i++) {
        struct field message = field_item(&messages, i), content = field_member(&message, "content");
        enum role role = read_role(&message);
        if (!field_has_type(&content, json_type_array))
            read_content(&message, "content", &conversation_add_message(conversation, role, STR(""))->text);
        else if (role == ROLE_ASSISTANT)
            read_assistant_blocks(job, &content);
        else
            read_input_blocks(job, role, &content);
    }
    if (conversation->message_count) {
        const struct message *last = &conversation->messages[conversation->message_count - 1];
        conversation->continue_last = last->role == ROLE_ASSISTANT && !last->call_count;
    }
}

static void read_thinking(struct job *job)
{
    struct field thinking = field_member(&job->body, "thinking"), config = field_member(&job->body, "output_config");
    bool on = thinking.value && !field_is(&thinking, "type", "disabled");
    job->request.conversation.thinking = on ? THINKING_ON : THINKING_OFF;
    field_int(&thinking, "budget_tokens", 0, INT_MAX, &job->request.thinking_budget);
    read_effort(job, &config, "effort");
    read_thinking_extensions(job);
}

void anthropic_read_request(struct job *job)
{
    const struct field *body = &job->body;
    job->stream = field_bool(body, "stream", false);
    field_int(body, "max_tokens", 1, INT_MAX, &job->request.max_tokens);
    read_tools(job);
    read_system(job);
    read_messages(job);
    read_thinking(job);
    read_sampling(job, body);
    read_stops(job, body, "stop_sequences");
    struct field config = field_member(body, "output_config"), format = field_member(&config, "format");
    if (!format.value)
        format = field_member(body, "output_format"); /* its name while in beta */
    read_format(job, &format, &format);
}
