/* POST /v1/chat/completions */
#include "api/openai.h"
#include "api/reading.h"

#define ID_PREFIX "chatcmpl"
#define CHUNK "chat.completion.chunk"

static void read_messages(struct job *job)
{
    struct field messages = read_message_list(&job->body);
    enum role last = ROLE_USER;
    for (size_t i = 0; i < field_count(&messages); i++) {
        struct field message = field_item(&messages, i);
        last = read_chat_message(job, &message)->role;
    }
    job->request.conversation.continue_last = field_bool(&job->body, "continue_final_message", false);
    if (job->request.conversation.continue_last && last != ROLE_ASSISTANT)
        field_fail(&job->body, "continue_final_message", "needs the last message to be the assistant's");
}

static void read_tools(struct job *job)
{
    if (json_get(job->body.value, "functions"))
        field_fail(&job->body, "functions", "is not supported; declare them in tools");
    struct field tools = field_member(&job->body, "tools");
    for (size_t i = 0; i < field_count(&tools); i++) {
        struct field tool = field_item(&tools, i), function = field_member(&tool, "function");
        if (field_is(&tool, "type", "custom"))
            field_fail(&tool, "type", "custom is supported only on /v1/responses");
        if (field_text(&tool, "type").length && !field_is(&tool, "type", "function"))
            continue; /* a hosted tool */
        struct str name = field_required_text(&function, "name");
        if (openai_allows_tool(job, name))
            read_tool(job, &function, name, "parameters");
    }
    struct json_object *choice = json_get(job->body.value, "tool_choice");
    openai_read_tool_choice(job, json_str(json_get(json_get(choice, "function"), "name")));
}

static void read_request(struct job *job)
{
    const struct field *body = &job->body;
    read_messages(job);
    read_tools(job);
    openai_read_options(job);
    read_logprobs(job, body);
    read_effort(job, body, "reasoning_effort");
    read_thinking_extensions(job);
    struct field format = field_member(body, "response_format"), spec = field_member(&format, "json_schema");
    read_format(job, &format, &spec);
}

static void write_call(struct job *job, const struct part *call)
{
    json_write(&job->out, "'id':'call_%s','type':'function','function':{'name':'%.*s','arguments':'%.*s'}",
               call->id.text, STR_ARGS(buffer_str(&call->name)), STR_ARGS(buffer_str(&call->text)));
}

static void write_calls(struct job *job, const struct choice *choice)
{
    json_write(&job->out, ",'tool_calls':[");
    for (size_t i = 0; i < choice->part_count; i++) {
        if (choice->parts[i].kind != PART_CALL)
            continue;
        json_write_comma(&job->out);
        json_write(&job->out, "{");
        write_call(job, &choice->parts[i]);
        json_write(&job->out, "}");
    }
    json_write(&job->out, "]");
}

static void write_message(struct job *job, const struct choice *choice)
{
    bool calls = choice_count_parts(choice, PART_CALL) > 0;
    json_write(&job->out, "'role':'assistant','refusal':null");
    if (calls && !choice_count_parts(choice, PART_CONTENT))
        json_write(&job->out, ",'content':null");
    else
        job_write_parts(job, "content", choice, PART_CONTENT);
    if (choice_count_parts(choice, PART_REASONING))
        job_write_parts(job, "reasoning_content", choice, PART_REASONING);
    if (calls)
        write_calls(job, choice);
}

/* Ends a message or a delta, and its choice. */
static void close_choice(struct job *job, const struct sample_result *tokens, size_t count, enum finish finish)
{
    json_write(&job->out, "},'logprobs':");
    if (job->request.logprobs && (count || !job->stream)) {
        json_write(&job->out, "{'refusal':null,'content':");
        openai_write_logprobs(job, tokens, count);
        json_write(&job->out, "}");
    } else {
        json_write(&job->out, "null");
    }
    json_write(&job->out, ",'finish_reason':%s}%s", openai_finish_reason(finish), job->stream ? "]}\n\n" : "");
}

static void write_whole(struct job *job)
{
    openai_open_choices(job, ID_PREFIX, "chat.completion");
    for (int i = 0; i < reply_choice_count(job->reply); i++) {
        const struct choice *choice = reply_choice(job->reply, i);
        json_write_comma(&job->out);
        json_write(&job->out, "{'index':%d,'message':{", i);
        write_message(job, choice);
        close_choice(job, choice->tokens, choice->token_count, choice->finish);
    }
    openai_close_with_usage(job);
}

static void open_delta(struct job *job, int index)
{
    openai_open_choices(job, ID_PREFIX, CHUNK);
    json_write(&job->out, "{'index':%d,'delta':{", index);
}

static void write_start(struct job *job)
{
    for (int i = 0; i < reply_choice_count(job->reply); i++) {
        open_delta(job, i);
        json_write(&job->out, "'role':'assistant','content':''");
        close_choice(job, NULL, 0, FINISH_NONE);
    }
}

static void write_call_delta(struct job *job, const struct reply_event *event)
{
    json_write(&job->out, "'tool_calls':[{'index':%zu,", choice_count_parts(event->choice, PART_CALL) - 1);
    if (event->type == EVENT_PART_BEGIN)
        write_call(job, event->part);
    else
        json_write(&job->out, "'function':{'arguments':'%.*s'}", STR_ARGS(event->text));
    json_write(&job->out, "}]");
}

static void write_event(struct job *job, const struct reply_event *event)
{
    bool call = event->part && event->part->kind == PART_CALL;
    if (event->type == EVENT_PART_END || (event->type == EVENT_PART_BEGIN && !call))
        return;
    open_delta(job, event->choice_index);
    if (call)
        write_call_delta(job, event);
    else if (event->part)
        json_write(&job->out, "'%s':'%.*s'", event->part->kind == PART_REASONING ? "reasoning_content" : "content",
                   STR_ARGS(event->text));
    close_choice(job, event->tokens, event->token_count, event->choice->finish);
}

static void write_keep_alive(struct job *job)
{
    open_delta(job, reply_unfinished_choice(job->reply));
    close_choice(job, NULL, 0, FINISH_NONE);
}

static void write_end(struct job *job)
{
    openai_write_end(job, ID_PREFIX, CHUNK);
}

const struct adapter openai_chat_adapter = {
    .read = read_request,
    .write_whole = write_whole,
    .stream_type = EVENT_STREAM_TYPE,
    .write_start = write_start,
    .write_event = write_event,
    .write_keep_alive = write_keep_alive,
    .write_end = write_end,
    .write_failure = openai_write_failure,
};
