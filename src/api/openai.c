#include "api/openai.h"

#include <stdlib.h>

#include "api/reading.h"
#include "base/alloc.h"

static const char *error_type(int status)
{
    if (status == 401)
        return "authentication_error";
    if (status == 403)
        return "permission_error";
    return status < 500 ? "invalid_request_error" : "server_error";
}

/* Agents shorten their history only when they recognise the wording and the code. */
void openai_write_refusal(const struct refusal *refusal, struct buffer *json)
{
    json_write(json, "{'error':{'type':'%s','param':", error_type(refusal->status));
    if (refusal->field)
        json_write(json, "'%s'", refusal->field);
    else
        json_write(json, "null");
    if (refusal->exceeded_context)
        json_write(json, ",'code':'context_length_exceeded','message':'%s. %s maximum context length is %d tokens.'}}",
                   refusal->message, "This model's", refusal->exceeded_context);
    else
        json_write(json, ",'code':%s,'message':'%s'}}", refusal->status == 401 ? "\"invalid_api_key\"" : "null",
                   refusal->message);
}

/* Chat Completions nests what Responses keeps flat. */
static struct field unwrap(const struct field *field, const char *wrapper)
{
    return json_get(field->value, wrapper) ? field_member(field, wrapper) : *field;
}

bool openai_allows_tool(const struct job *job, struct str name)
{
    struct field choice = field_member(&job->body, "tool_choice");
    if (!field_is(&choice, "type", "allowed_tools"))
        return true;
    struct field allowed = unwrap(&choice, "allowed_tools"), tools = field_member(&allowed, "tools");
    for (size_t i = 0; i < field_count(&tools); i++) {
        struct field tool = field_item(&tools, i), function = unwrap(&tool, "function");
        if (str_equal(field_text(&function, "name"), name))
            return true;
    }
    return false;
}

void openai_read_tool_choice(struct job *job, struct str name)
{
    job->request.format.single_call = !field_bool(&job->body, "parallel_tool_calls", true);
    struct field choice = field_member(&job->body, "tool_choice"), allowed = unwrap(&choice, "allowed_tools");
    struct field mode = field_is(&choice, "type", "allowed_tools") ? field_member(&allowed, "mode") : choice;
    if (name.length || field_is(&mode, NULL, "required"))
        require_call(job, &choice, name);
    else if (field_is(&mode, NULL, "none"))
        job->request.format.tool_choice = TOOL_CHOICE_NONE;
    else if (mode.value && !field_is(&mode, NULL, "auto"))
        field_fail(&mode, NULL, "must be auto, none or required, or name a function");
}

static void read_biases(struct job *job)
{
    struct field biases = field_member(&job->body, "logit_bias");
    if (!field_object(&biases, NULL))
        return;
    struct request *request = &job->request;
    int token_count = tokenizer_size(job->service->text->tokenizer);
    request->biases = xcalloc((size_t)json_object_object_length(biases.value) + 1, sizeof *request->biases);
    struct json_object_iter member;
    json_object_object_foreachC(biases.value, member)
    {
        char *end;
        long token = strtol(member.key, &end, 10);
        struct logit_bias *bias = &request->biases[request->bias_count++];
        if (end == member.key || *end || token < 0 || token >= token_count)
            field_fail(&biases, NULL, "takes token ids from 0 to %d as its keys", token_count - 1);
        bias->token = (int32_t)token;
        field_float(&biases, member.key, -100, 100, &bias->bias);
    }
}

static bool wants_usage(const struct job *job)
{
    struct field options = field_member(&job->body, "stream_options");
    return field_bool(&options, "include_usage", false);
}

void openai_read_options(struct job *job)
{
    const struct field *body = &job->body;
    struct request *request = &job->request;
    job->stream = field_bool(body, "stream", false);
    wants_usage(job); /* a fault in it must show before the stream begins */
    field_int(body, "max_tokens", 1, INT_MAX, &request->max_tokens);
    field_int(body, "max_completion_tokens", 1, INT_MAX, &request->max_tokens);
    field_int(body, "n", 1, MAX_CHOICES, &request->choices);
    request->ignore_end = field_bool(body, "ignore_eos", false);
    read_sampling(job, body);
    read_stops(job, body, "stop");
    read_biases(job);
}

void openai_open_choices(struct job *job, const char *id_prefix, const char *object)
{
    json_write(&job->out, "%s{'id':'%s-%s','object':'%s','created':%lld,'model':'%s','choices':[",
               job->stream ? "data: " : "", id_prefix, job->id.text, object, job->created, job->service->name);
}

void openai_close_with_usage(struct job *job)
{
    const struct usage *usage = reply_usage(job->reply);
    json_write(&job->out,
               "],'usage':{'prompt_tokens':%d,'completion_tokens':%d,'total_tokens':%d,"
               "'prompt_tokens_details':{'cached_tokens':%d},'completion_tokens_details':{'reasoning_tokens':%d}},"
               "'timings':{'first_token_seconds':%g,'total_seconds':%g}}",
               usage->prompt_tokens, usage->generated_tokens, usage->prompt_tokens + usage->generated_tokens,
               usage->cached_tokens, usage->reasoning_tokens, usage->first_token_seconds, usage->total_seconds);
}

void openai_write_end(struct job *job, const char *id_prefix, const char *object)
{
    if (wants_usage(job)) {
        openai_open_choices(job, id_prefix, object);
        openai_close_with_usage(job);
        json_write(&job->out, "\n\n");
    }
    json_write(&job->out, "data: [DONE]\n\n");
}

void openai_write_failure(struct job *job, const struct refusal *refusal)
{
    json_write(&job->out, "data: ");
    openai_write_refusal(refusal, &job->out);
    json_write(&job->out, "\n\n");
}

const char *openai_finish_reason(enum finish finish)
{
    static const char *const reasons[] = {[FINISH_NONE] = "null",
                                          [FINISH_TURN] = "\"stop\"",
                                          [FINISH_CALLS] = "\"tool_calls\"",
                                          [FINISH_STOP_STRING] = "\"stop\"",
                                          [FINISH_LENGTH] = "\"length\""};
    return reasons[finish];
}

/* Leaves the object open. */
static void open_logprob(struct job *job, struct token_logprob token)
{
    struct buffer *out = &job->out;
    struct str bytes = tokenizer_bytes(job->service->text->tokenizer, token.token);
    json_write_comma(out);
    json_write(out, "{'token':'%.*s','logprob':%g,'bytes':[", STR_ARGS(bytes), token.logprob);
    for (size_t i = 0; i < bytes.length; i++)
        json_write(out, "%s%d", i ? "," : "", (unsigned char)bytes.data[i]);
    json_write(out, "]");
}

void openai_write_logprobs(struct job *job, const struct sample_result *tokens, size_t count)
{
    json_write(&job->out, "[");
    for (size_t i = 0; i < count; i++) {
        open_logprob(job, tokens[i].chosen);
        json_write(&job->out, ",'top_logprobs':[");
        for (int rank = 0; rank < job->request.top_logprobs; rank++) {
            open_logprob(job, tokens[i].top[rank]);
            json_write(&job->out, "}");
        }
        json_write(&job->out, "]}");
    }
    json_write(&job->out, "]");
}
