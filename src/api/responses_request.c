#include "api/openai.h"
#include "api/reading.h"
#include "api/responses.h"
#include "base/alloc.h"

/* The name that the model sees. */
static void write_full_name(struct str space, struct str name, struct buffer *out)
{
    buffer_append_str(out, space);
    buffer_append_str(out, space.length ? STR("__") : STR(""));
    buffer_append_str(out, name);
}

/* The model is shown the grammar, but is not held to it. */
static void make_custom(struct tool *tool, const struct field *definition)
{
    struct field format = field_member(definition, "format");
    struct str grammar = field_text(&format, "definition");
    if (grammar.length)
        buffer_printf(&tool->description, "\nThe " CUSTOM_INPUT " must match this %s grammar:\n%s",
                      field_text(&format, "syntax").data, grammar.data);
    json_object_put(tool->parameters);
    tool->parameters = json_tokener_parse("{\"type\":\"object\",\"properties\":{\"" CUSTOM_INPUT
                                          "\":{\"type\":\"string\"}},\"required\":[\"" CUSTOM_INPUT "\"]}");
}

static void read_callable(struct job *job, const struct field *definition, struct str space)
{
    struct tool_origin origin = {.space = space, .custom = field_is(definition, "type", "custom")};
    if (!origin.custom && !str_equal(field_required_text(definition, "type"), STR("function")))
        return; /* a hosted tool */
    origin.name = field_required_text(definition, "name");
    if (!openai_allows_tool(job, origin.name))
        return;
    struct buffer name = {0};
    write_full_name(space, origin.name, &name);
    struct tool *tool = read_tool(job, definition, buffer_str(&name), "parameters");
    buffer_free(&name);
    if (!tool)
        return;
    if (origin.custom)
        make_custom(tool, definition);
    struct responses_state *state = job->state;
    size_t count = job->request.conversation.tool_count;
    state->origins = xgrow(state->origins, &state->origin_capacity, count, sizeof origin);
    state->origins[count - 1] = origin;
}

static void read_namespace(struct job *job, const struct field *space)
{
    struct field tools = field_member(space, "tools");
    for (size_t i = 0; i < field_count(&tools); i++) {
        struct field definition = field_item(&tools, i);
        read_callable(job, &definition, field_required_text(space, "name"));
    }
}

/* A choice may name a tool without its namespace. */
static struct str chosen_tool(const struct job *job)
{
    const struct responses_state *state = job->state;
    const struct conversation *conversation = &job->request.conversation;
    struct str name = json_str(json_get(json_get(job->body.value, "tool_choice"), "name"));
    for (size_t i = 0; i < conversation->tool_count && !conversation_find_tool(conversation, name); i++)
        if (str_equal(state->origins[i].name, name))
            return buffer_str(&conversation->tools[i].name);
    return name;
}

static void read_tools(struct job *job)
{
    struct field tools = field_member(&job->body, "tools");
    for (size_t i = 0; i < field_count(&tools); i++) {
        struct field definition = field_item(&tools, i);
        if (field_is(&definition, "type", "namespace"))
            read_namespace(job, &definition);
        else
            read_callable(job, &definition, STR(""));
    }
    openai_read_tool_choice(job, chosen_tool(job));
}

/* One turn of the assistant arrives as several items: reasoning, then text, then calls. */
static struct message *assistant_turn(struct job *job, enum part_kind adding)
{
    struct conversation *conversation = &job->request.conversation;
    if (conversation->message_count) {
        struct message *last = &conversation->messages[conversation->message_count - 1];
        bool fits = adding == PART_CALL || last->call_count || !last->text.length;
        if (last->role == ROLE_ASSISTANT && fits)
            return last;
    }
    return conversation_add_message(conversation, ROLE_ASSISTANT, STR(""));
}

static void read_message(struct job *job, const struct field *item)
{
    enum role role = read_role(item);
    struct message *message = role == ROLE_ASSISTANT
                                  ? assistant_turn(job, PART_CONTENT)
                                  : conversation_add_message(&job->request.conversation, role, STR(""));
    read_content(item, "content", &message->text);
}

static void read_reasoning(struct job *job, const struct field *item)
{
    struct buffer *reasoning = &assistant_turn(job, PART_REASONING)->reasoning;
    size_t old_length = reasoning->length;
    read_content(item, "content", reasoning);
    if (reasoning->length == old_length)
        read_content(item, "summary", reasoning);
}

static void read_call(struct job *job, const struct field *item, struct json_object *arguments)
{
    struct buffer name = {0};
    write_full_name(field_text(item, "namespace"), field_text(item, "name"), &name);
    message_add_call(assistant_turn(job, PART_CALL), field_text(item, "call_id"), buffer_str(&name), arguments);
    buffer_free(&name);
}

static void read_custom_call(struct job *job, const struct field *item)
{
    struct json_object *arguments = json_object_new_object();
    json_object_object_add(arguments, CUSTOM_INPUT, json_object_get(json_get(item->value, "input")));
    read_call(job, item, arguments);
    json_object_put(arguments);
}

static void read_call_output(struct job *job, const struct field *item)
{
    struct message *result = conversation_add_message(&job->request.conversation, ROLE_TOOL, STR(""));
    buffer_append_str(&result->call_id, field_text(item, "call_id"));
    read_content(item, "output", &result->text);
}

/* Items from hosted tools mean nothing to another model, and are passed over. */
static void read_item(struct job *job, const struct field *item)
{
    struct str type = field_text(item, "type");
    if (!type.length || str_equal(type, STR("message")))
        read_message(job, item);
    else if (str_equal(type, STR("reasoning")))
        read_reasoning(job, item);
    else if (str_equal(type, STR("function_call")))
        read_call(job, item, json_get(item->value, "arguments"));
    else if (str_equal(type, STR("custom_tool_call")))
        read_custom_call(job, item);
    else if (str_equal(type, STR("function_call_output")) || str_equal(type, STR("custom_tool_call_output")))
        read_call_output(job, item);
    else if (str_equal(type, STR("item_reference")))
        field_fail(item, "type", "item_reference is not supported; send the item itself, or previous_response_id");
}

static void read_input(struct job *job)
{
    struct conversation *conversation = &job->request.conversation;
    struct responses_state *state = job->state;
    struct str instructions = field_text(&job->body, "instructions");
    if (instructions.length)
        conversation_add_message(conversation, ROLE_SYSTEM, instructions);
    state->history_start = conversation->message_count;

    struct str previous = field_text(&job->body, "previous_response_id");
    struct error err;
    if (previous.length && !response_store_get_history(job->api->responses, previous.data, conversation, &err))
        field_blame(&job->body, "previous_response_id", &err);

    struct field input = field_member(&job->body, "input");
    if (field_has_type(&input, json_type_string)) {
        conversation_add_message(conversation, ROLE_USER, field_text(&input, NULL));
        return;
    }
    for (size_t i = 0; i < field_count(&input); i++) {
        struct field item = field_item(&input, i);
        read_item(job, &item);
    }
    if (conversation->message_count == state->history_start)
        field_fail(&input, NULL, "is required");
}

static bool includes(const struct job *job, const char *what)
{
    struct field list = field_member(&job->body, "include");
    for (size_t i = 0; i < field_count(&list); i++)
        if (str_equal(json_str(field_item(&list, i).value), str_from(what)))
            return true;
    return false;
}

void responses_read_request(struct job *job)
{
    const struct field *body = &job->body;
    struct responses_state *state = job->state;
    job->stream = field_bool(body, "stream", false);
    state->store = field_bool(body, "store", true);
    if (field_bool(body, "background", false))
        field_fail(body, "background", "is not supported");
    if (json_get(body->value, "conversation"))
        field_fail(body, "conversation", "is not supported; use previous_response_id");
    read_input(job);
    read_tools(job);

    field_int(body, "max_output_tokens", 1, INT_MAX, &job->request.max_tokens);
    read_sampling(job, body);
    read_stops(job, body, "stop");
    read_logprobs(job, body);
    job->request.logprobs |= includes(job, "message.output_text.logprobs");

    struct field reasoning = field_member(body, "reasoning");
    read_effort(job, &reasoning, "effort");
    state->summary = field_text(&reasoning, "summary").length && !field_is(&reasoning, "summary", "none");
    read_thinking_extensions(job);
    struct field text = field_member(body, "text"), format = field_member(&text, "format");
    read_format(job, &format, &format);
}
