#include "api/job.h"

#include <stdlib.h>
#include <time.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/utf8.h"

enum {
    KEEP_ALIVE_SECONDS = 5,
    MAX_JSON_VALUES = 1000000,
    MAX_JSON_CONTAINERS = 200000,
    VALUE_BYTES = 100, /* about what json-c takes for each */
    CONTAINER_BYTES = 800,
    JSON_BUDGET_MIB = 768,      /* for all requests in progress */
    SMALL_JSON_BYTES = 1 << 20, /* always has room */
};

/* Where the quote is that matches the one at `start`, or the text's length. Most of a request is long strings. */
static size_t string_end(struct str json, size_t start)
{
    const char *quote = json.data + start, *end = json.data + json.length;
    while ((quote = memchr(quote + 1, *quote, (size_t)(end - quote - 1)))) {
        const char *escapes = quote;
        while (escapes[-1] == '\\')
            escapes--;
        if ((quote - escapes) % 2 == 0)
            return (size_t)(quote - json.data);
    }
    return json.length;
}

/* Counts the text's values and containers. json-c would accept comments, whose quotes could hide some from the count.
 */
static bool count_json(struct job *job, struct str json, struct error *err)
{
    for (size_t i = 0; i < json.length; i++) {
        char c = json.data[i];
        if (c == '"' || c == '\'') { /* json-c takes either kind */
            i = string_end(json, i);
        } else if (c == '/') {
            return failure_as(err, ERROR_INVALID, "invalid JSON at byte %zu: comments are not allowed", i);
        } else {
            job->json_values += c == ',';
            job->json_containers += c == '{' || c == '[';
        }
    }
    return true;
}

/* A parsed "{}," takes 800 bytes, so the size of the body alone bounds no memory. */
static bool reserve_json(struct job *job, struct error *err)
{
    if (job->json_values > MAX_JSON_VALUES || job->json_containers > MAX_JSON_CONTAINERS)
        return failure_as(err, ERROR_INVALID, "the limit is %d JSON values, %d of them arrays and objects",
                          MAX_JSON_VALUES, MAX_JSON_CONTAINERS);
    size_t bytes = job->json_values * VALUE_BYTES + job->json_containers * CONTAINER_BYTES;
    size_t added = bytes - job->json_bytes, total = atomic_fetch_add(&job->api->json_bytes, added) + added;
    job->json_bytes = bytes;
    if (bytes > SMALL_JSON_BYTES && total > (size_t)JSON_BUDGET_MIB << 20)
        return failure_as(err, ERROR_BUSY, "the requests in progress fill the %d MiB kept for parsed JSON",
                          JSON_BUDGET_MIB);
    return true;
}

struct json_object *job_keep(struct job *job, struct json_object *value)
{
    json_object_array_add(job->kept, value);
    return value;
}

struct json_object *job_parse_nested(struct job *job, const struct field *source, struct str text)
{
    struct json_object *value;
    struct error err;
    if (!count_json(job, text, &err))
        return NULL;
    if (!reserve_json(job, &err))
        field_blame(source, NULL, &err);
    else if (json_parse(text, &value, &err))
        return job_keep(job, value);
    return NULL;
}

size_t job_count_tokens(struct job *job)
{
    struct prompt prompt;
    if (job->fault.found)
        return 0;
    job->fault.found = !service_render(job->service, &job->request.conversation, &prompt, &job->fault.error);
    if (job->fault.found)
        return 0;
    size_t count = prompt.tokens.count;
    prompt_free(&prompt);
    return count;
}

struct service *api_acquire(struct api *api, struct exchange *exchange, struct str model, struct error *err)
{
    struct registry_wait wait = {.registry = api->models};
    if (exchange)
        exchange_on_leave(exchange, registry_cancel, &wait);
    struct service *service = registry_acquire(api->models, model, &wait, err);
    if (exchange)
        exchange_on_leave(exchange, NULL, NULL);
    return service;
}

struct str job_model_name(struct job *job)
{
    struct field model = field_member(&job->body, "model");
    bool ignored = registry_is_sole(job->api->models) && !field_has_type(&model, json_type_string);
    return ignored ? STR("") : field_text(&model, NULL);
}

void job_fail(struct job *job, const struct error *error)
{
    if (!job->fault.found)
        job->fault = (struct field_fault){.found = true, .error = *error, .path = "model"};
}

static void read_with_model(struct job *job)
{
    if (job->adapter->prepare)
        job->adapter->prepare(job);
    struct str name = job_model_name(job);
    if (job->fault.found || job->out.length || !job->adapter->read)
        return;
    struct error err;
    job->service = api_acquire(job->api, job->exchange, name, &err);
    if (!job->service) {
        job_fail(job, &err);
        return;
    }
    request_init(&job->request, job->service);
    job->adapter->read(job);
}

static bool open_job(struct job *job, const struct adapter *adapter, struct api *api, struct exchange *exchange,
                     struct str body)
{
    *job = (struct job){
        .adapter = adapter,
        .api = api,
        .exchange = exchange,
        .body = {.fault = &job->fault},
        .kept = json_object_new_array(),
        .id = random_id(),
        .created = time(NULL),
        .state = xcalloc(1, MAX(adapter->state_size, 1)),
    };
    struct str byte_order_mark = UTF8_BOM;
    if (str_starts_with(body, byte_order_mark))
        body = str_slice(body, byte_order_mark.length, body.length);
    if (!body.length && adapter->body_is_optional)
        body = STR("{}");

    struct error err;
    if (!count_json(job, body, &err) || !reserve_json(job, &err) || !json_parse(body, &job->body.value, &err))
        field_blame(&job->body, NULL, &err);
    else if (!field_has_type(&job->body, json_type_object))
        field_fail(&job->body, NULL, "must be a JSON object");
    else
        read_with_model(job);
    return !job->fault.found;
}

bool job_open(struct job *job, const struct adapter *adapter, struct api *api, struct str body)
{
    return open_job(job, adapter, api, NULL, body);
}

void job_close(struct job *job)
{
    if (job->reply)
        reply_free(job->reply);
    if (job->adapter->free_state)
        job->adapter->free_state(job->state);
    free(job->state);
    request_free(&job->request);
    json_object_put(job->kept);
    json_object_put(job->body.value);
    job->api->json_bytes -= job->json_bytes;
    buffer_free(&job->out);
    if (job->service)
        registry_release(job->api->models, job->service);
}

void job_write_parts(struct job *job, const char *key, const struct choice *choice, enum part_kind kind)
{
    struct buffer text = {0};
    choice_join(choice, kind, &text);
    json_write(&job->out, ",'%s':'%.*s'", key, STR_ARGS(buffer_str(&text)));
    buffer_free(&text);
}

void job_open_event(struct job *job, const char *type)
{
    json_write(&job->out, "event: %s\ndata: {'type':'%s'", type, type);
}

void job_close_event(struct job *job)
{
    json_write(&job->out, "}\n\n");
}

static const int statuses[] = {[ERROR_FAILED] = 500,    [ERROR_INVALID] = 400, [ERROR_TOO_LONG] = 400,
                               [ERROR_NOT_FOUND] = 404, [ERROR_BUSY] = 503,    [ERROR_INTERRUPTED] = 503};

void api_refuse(struct exchange *exchange, const struct error *error)
{
    if (error->kind != ERROR_INTERRUPTED) /* only a client that has left cancels */
        exchange_refuse(exchange, &(struct refusal){.status = statuses[error->kind], .message = error->message});
}

static struct refusal refusal_for(const struct job *job)
{
    const struct field_fault *fault = &job->fault;
    bool device_failed = fault->error.kind == ERROR_FAILED && registry_failed(job->api->models, NULL);
    return (struct refusal){
        .status = device_failed ? 503 : statuses[fault->error.kind],
        .message = fault->error.message,
        .field = fault->path[0] ? fault->path : NULL,
        .exceeded_context = fault->error.kind == ERROR_TOO_LONG && job->service ? job->service->context : 0,
    };
}

static void refuse(const struct job *job, struct exchange *exchange)
{
    struct refusal refusal = refusal_for(job);
    if (job->fault.error.kind != ERROR_INTERRUPTED)
        exchange_refuse(exchange, &refusal);
}

static void send_output(struct job *job, struct exchange *exchange)
{
    exchange_write(exchange, buffer_str(&job->out));
    buffer_truncate(&job->out, 0);
    if (exchange_is_backed_up(exchange)) {
        reply_hold(job->reply, true);
        exchange_await_client(exchange);
        reply_hold(job->reply, false);
    }
}

/* Events that are ready together go out in one write. */
static void relay_events(struct job *job, struct exchange *exchange)
{
    double keep_alive_time = clock_seconds() + KEEP_ALIVE_SECONDS;
    for (;;) {
        struct reply_event event;
        enum reply_status status =
            reply_next(job->reply, job->out.length ? 0 : keep_alive_time - clock_seconds(), &event);
        if (status == REPLY_DONE)
            return;
        if (status == REPLY_EVENT) {
            job->adapter->write_event(job, &event);
            continue;
        }
        if (!job->out.length)
            job->adapter->write_keep_alive(job);
        send_output(job, exchange);
        keep_alive_time = clock_seconds() + KEEP_ALIVE_SECONDS;
    }
}

static bool answer_in_stream(struct job *job, struct exchange *exchange)
{
    const struct adapter *adapter = job->adapter;
    exchange_begin_stream(exchange, adapter->stream_type);
    if (adapter->write_start)
        adapter->write_start(job);
    relay_events(job, exchange);
    bool finished = reply_finish(job->reply, &job->fault.error);
    if (finished) {
        adapter->write_end(job);
    } else {
        struct refusal refusal = refusal_for(job);
        adapter->write_failure(job, &refusal);
    }
    exchange_write(exchange, buffer_str(&job->out));
    exchange_end_stream(exchange);
    return finished;
}

static bool answer_whole(struct job *job, struct exchange *exchange)
{
    if (!reply_finish(job->reply, &job->fault.error)) {
        refuse(job, exchange);
        return false;
    }
    job->adapter->write_whole(job);
    exchange_respond(exchange, 200, "application/json", buffer_str(&job->out));
    return true;
}

static void cancel(void *reply)
{
    reply_cancel(reply);
}

static void log_reply(const struct job *job, const struct exchange *exchange)
{
    struct buffer line = {0};
    reply_describe(job->reply, &line);
    bool sole = registry_is_sole(job->api->models);
    log_info("%s%s%s: %s", exchange_route(exchange)->path, sole ? "" : " ", sole ? "" : job->service->name, line.data);
    buffer_free(&line);
}

/* Prefills the finished turn while idle, unless the client is unlikely to send it back: a reply that was cut off, or
 * one of several choices. */
static void expect_next_turn(struct job *job)
{
    const struct choice *choice = reply_choice(job->reply, 0);
    if (job->request.raw_prompt_count || job->request.choices > 1 || choice->finish == FINISH_LENGTH)
        return;
    choice_add_to_conversation(choice, &job->request.conversation);
    service_expect_next_turn(job->service, &job->request.conversation);
}

/* It stops short of the prompt's end, since a request must compute at least its last token, and a recurrent state
 * cannot be rewound. */
static void prefill_prompt(struct job *job, const struct prompt *prompt)
{
    int points = prompt->resume_point_count;
    service_prefill_idle(job->service, prompt,
                         points ? (size_t)prompt->resume_points[points - 1].position : prompt->tokens.count - 1);
}

/* A token limit of 0 asks to warm the cache. */
static void prefill_prompts(struct job *job)
{
    const struct request *request = &job->request;
    for (int i = 0; i < request->raw_prompt_count; i++)
        prefill_prompt(job, &request->raw_prompts[i]);
    struct prompt prompt;
    struct error ignored; /* it has just been rendered */
    if (!request->raw_prompt_count && service_render(job->service, &request->conversation, &prompt, &ignored)) {
        prefill_prompt(job, &prompt);
        prompt_free(&prompt);
    }
}

static void generate(struct job *job, struct exchange *exchange)
{
    job->reply = reply_start(job->service, &job->request, &job->fault.error);
    if (!job->reply) {
        refuse(job, exchange);
        return;
    }
    exchange_on_leave(exchange, cancel, job->reply);
    bool streams = job->stream && reply_await_images(job->reply); /* a stream that has begun can give no 400 */
    bool finished = streams ? answer_in_stream(job, exchange) : answer_whole(job, exchange);
    exchange_on_leave(exchange, NULL, NULL);
    log_reply(job, exchange);
    if (finished && !job->request.max_tokens)
        prefill_prompts(job);
    else if (finished)
        expect_next_turn(job);
}

void job_handle(struct exchange *exchange, void *api)
{
    struct job job;
    if (!open_job(&job, exchange_route(exchange)->data, api, exchange, exchange_body(exchange)))
        refuse(&job, exchange);
    else if (job.out.length)
        exchange_respond(exchange, 200, "application/json", buffer_str(&job.out));
    else
        generate(&job, exchange);
    job_close(&job);
}
