#include "chat/reply.h"

#include <stdlib.h>
#include <time.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/os.h"
#include "chat/generation.h"

/* The engine thread's side of one choice, and the reader's. */
struct running_choice {
    struct generation generation;
    struct choice choice;
};

struct reply {
    struct service *service;
    struct mailbox mailbox;
    struct buffer notes; /* taken from the mailbox */
    size_t notes_read;
    struct usage usage;
    bool begins_with_reasoning, failed;
    struct error error;
    int choice_count;
    struct running_choice choices[MAX_CHOICES];
};

static bool check_length(const struct service *service, size_t count, struct error *err)
{
    size_t context = (size_t)service->context;
    if (count >= context) /* a prompt that just fills the context leaves no room for a reply */
        return failure_as(err, ERROR_TOO_LONG, "prompt is too long: %zu tokens > %zu maximum", count,
                          context - (count == context));
    if (!count)
        return failure_as(err, ERROR_INVALID, "the prompt is empty");
    return true;
}

static bool submit_choices(struct reply *reply, const struct request *request, const struct prompt *prompt,
                           struct error *err)
{
    if (!check_length(reply->service, prompt->tokens.count, err))
        return false;
    reply->usage.prompt_tokens += (int)prompt->tokens.count;
    reply->begins_with_reasoning = prompt->reasoning == REASONING_OPEN;
    for (int i = 0; i < request->choices; i++) {
        if (reply->choice_count == MAX_CHOICES)
            return failure_as(err, ERROR_INVALID, "a request may ask for at most %d choices in all", MAX_CHOICES);
        int index = reply->choice_count++;
        struct generation *generation = &reply->choices[index].generation;
        *generation = (struct generation){
            .service = reply->service, .request = request, .mailbox = &reply->mailbox, .choice = index};
        generation->sibling = i ? &reply->choices[index - i].generation : NULL;
        if (!generation_submit(generation, prompt, err))
            return false;
    }
    return true;
}

static bool submit(struct reply *reply, const struct request *request, struct error *err)
{
    for (int i = 0; i < request->raw_prompt_count; i++)
        if (!submit_choices(reply, request, &request->raw_prompts[i], err))
            return false;
    if (request->raw_prompt_count)
        return true;
    struct prompt prompt;
    if (!service_render(reply->service, &request->conversation, &prompt, err))
        return false;
    reply->mailbox.images = prompt.image_count ? IMAGES_AWAITED : IMAGES_CLEARED;
    bool submitted = submit_choices(reply, request, &prompt, err);
    prompt_free(&prompt);
    return submitted;
}

struct reply *reply_start(struct service *service, const struct request *request, struct error *err)
{
    struct reply *reply = xcalloc(1, sizeof *reply);
    reply->service = service;
    service->open_replies++;
    pthread_cond_init(&reply->mailbox.changed, NULL);
    pthread_mutex_init(&reply->mailbox.lock, NULL);
    if (submit(reply, request, err))
        return reply;
    reply_free(reply);
    return NULL;
}

bool reply_await_images(struct reply *reply)
{
    struct mailbox *mailbox = &reply->mailbox;
    pthread_mutex_lock(&mailbox->lock);
    while (mailbox->images == IMAGES_AWAITED)
        pthread_cond_wait(&mailbox->changed, &mailbox->lock);
    bool sound = mailbox->images == IMAGES_CLEARED;
    pthread_mutex_unlock(&mailbox->lock);
    return sound;
}

static void await_ends(struct mailbox *mailbox)
{
    pthread_mutex_lock(&mailbox->lock);
    while (mailbox->running)
        pthread_cond_wait(&mailbox->changed, &mailbox->lock);
    pthread_mutex_unlock(&mailbox->lock);
}

void reply_free(struct reply *reply)
{
    reply_cancel(reply);
    await_ends(&reply->mailbox);
    for (int i = 0; i < reply->choice_count; i++) {
        generation_free(&reply->choices[i].generation);
        choice_free(&reply->choices[i].choice);
    }
    pthread_cond_destroy(&reply->mailbox.changed);
    pthread_mutex_destroy(&reply->mailbox.lock);
    buffer_free(&reply->mailbox.notes);
    buffer_free(&reply->notes);
    reply->service->open_replies--;
    free(reply);
}

/* Swaps the notes that have been read for those in the mailbox. */
static enum reply_status collect_notes(struct reply *reply, double seconds)
{
    struct mailbox *mailbox = &reply->mailbox;
    struct buffer spent = reply->notes;
    buffer_truncate(&spent, 0);
    double deadline = clock_seconds() + seconds;

    pthread_mutex_lock(&mailbox->lock);
    mailbox->listening = seconds > 0;
    while (mailbox->listening && mailbox->running && !mailbox->notes.length)
        mailbox->listening = os_wait_until(&mailbox->changed, &mailbox->lock, deadline);
    mailbox->listening = false;
    reply->notes = mailbox->notes;
    mailbox->notes = spent;
    bool running = mailbox->running > 0;
    pthread_mutex_unlock(&mailbox->lock);

    reply->notes_read = 0;
    if (reply->notes.length)
        return REPLY_EVENT;
    return running ? REPLY_SILENT : REPLY_DONE;
}

static void add_usage(struct usage *usage, const struct generation *generation)
{
    const struct generation_report *report = &generation->report;
    if (generation->choice % generation->request->choices == 0) /* a prompt counts once */
        usage->cached_tokens += report->cached_tokens;
    usage->generated_tokens += report->generated_tokens;
    usage->drafted_tokens += report->drafted_tokens;
    usage->accepted_tokens += report->accepted_tokens;
    usage->reasoning_tokens += generation->reasoning_tokens;
    usage->first_token_seconds = MAX(usage->first_token_seconds, report->first_token_seconds);
    usage->total_seconds = MAX(usage->total_seconds, report->total_seconds);
}

static enum finish finish_of_turn(const struct choice *choice)
{
    for (size_t i = 0; i < choice->part_count; i++)
        if (choice->parts[i].kind == PART_CALL && choice->parts[i].complete)
            return FINISH_CALLS;
    return FINISH_TURN;
}

/* Returns whether the choice came to a proper finish. */
static bool take_end(struct reply *reply, struct running_choice *running)
{
    const struct generation_report *report = &running->generation.report;
    add_usage(&reply->usage, &running->generation);
    if (report->end == GENERATION_FAILED || report->end == GENERATION_CANCELLED) {
        if (report->end == GENERATION_FAILED)
            reply->error = report->error;
        else if (!reply->failed)
            error_set(&reply->error, ERROR_INTERRUPTED, "the reply was cancelled");
        reply->failed = true;
        reply_cancel(reply);
        return false;
    }
    struct choice *choice = &running->choice;
    const struct buffer *stop = output_parser_stop(running->generation.parser);
    choice->finish = report->end == GENERATION_LENGTH && !stop ? FINISH_LENGTH : finish_of_turn(choice);
    if (stop && choice->finish == FINISH_TURN) {
        choice->finish = FINISH_STOP_STRING;
        choice->stop_string = buffer_str(stop);
    }
    return true;
}

static void take_token(struct choice *choice, struct str payload)
{
    choice->tokens = xgrow(choice->tokens, &choice->token_capacity, choice->token_count + 1, sizeof *choice->tokens);
    memcpy(&choice->tokens[choice->token_count++], payload.data, sizeof *choice->tokens);
}

static void report_new_tokens(const struct choice *choice, struct reply_event *event)
{
    event->token_count = choice->token_count - choice->tokens_placed;
    event->tokens = event->token_count ? choice->tokens + choice->tokens_placed : NULL;
}

/* Returns whether the note makes an event. */
static bool read_note(struct reply *reply, struct reply_event *event)
{
    static const enum event_type types[] = {[OUTPUT_BEGIN] = EVENT_PART_BEGIN,
                                            [OUTPUT_TEXT] = EVENT_PART_TEXT,
                                            [OUTPUT_END] = EVENT_PART_END,
                                            [OUTPUT_CUT] = EVENT_PART_END};
    struct note note;
    memcpy(&note, reply->notes.data + reply->notes_read, sizeof note);
    struct str payload = {reply->notes.data + reply->notes_read + sizeof note, note.payload_length};
    reply->notes_read += sizeof note + payload.length;

    struct running_choice *running = &reply->choices[note.choice];
    *event = (struct reply_event){.choice_index = note.choice, .choice = &running->choice, .text = STR("")};
    switch (note.type) {
    case NOTE_TOKEN:
        take_token(&running->choice, payload);
        return false;
    case NOTE_END:
        event->type = EVENT_FINISH;
        report_new_tokens(&running->choice, event);
        return take_end(reply, running);
    case NOTE_OUTPUT:
        break;
    }
    event->type = types[note.event];
    if (event->type == EVENT_PART_TEXT) {
        event->text = payload;
        report_new_tokens(&running->choice, event);
    }
    event->part = choice_add_output(&running->choice, note.event, note.kind, payload);
    return true;
}

enum reply_status reply_next(struct reply *reply, double seconds, struct reply_event *event)
{
    double deadline = clock_seconds() + seconds;
    for (;;) {
        while (reply->notes_read < reply->notes.length)
            if (read_note(reply, event))
                return REPLY_EVENT;
        enum reply_status status = collect_notes(reply, deadline - clock_seconds());
        if (status != REPLY_EVENT)
            return status;
    }
}

bool reply_finish(struct reply *reply, struct error *err)
{
    await_ends(&reply->mailbox);
    struct reply_event event;
    while (reply_next(reply, 0, &event) != REPLY_DONE)
        continue;
    if (reply->failed)
        *err = reply->error;
    return !reply->failed;
}

void reply_cancel(struct reply *reply)
{
    for (int i = 0; i < reply->choice_count; i++)
        engine_cancel(reply->service->engine, reply->choices[i].generation.id);
}

void reply_hold(struct reply *reply, bool held)
{
    for (int i = 0; i < reply->choice_count; i++)
        engine_hold(reply->service->engine, reply->choices[i].generation.id, held);
}

bool reply_begins_with_reasoning(const struct reply *reply)
{
    return reply->begins_with_reasoning;
}

int reply_choice_count(const struct reply *reply)
{
    return reply->choice_count;
}

int reply_unfinished_choice(const struct reply *reply)
{
    int index = 0;
    while (index < reply->choice_count - 1 && reply->choices[index].choice.finish != FINISH_NONE)
        index++;
    return index;
}

const struct choice *reply_choice(const struct reply *reply, int index)
{
    return &reply->choices[index].choice;
}

const struct token_logprob *reply_prompt_scores(const struct reply *reply, int index)
{
    return reply->choices[index].generation.scores;
}

const struct generation_report *reply_report(const struct reply *reply, int index)
{
    return &reply->choices[index].generation.report;
}

const struct usage *reply_usage(const struct reply *reply)
{
    return &reply->usage;
}

void reply_describe(const struct reply *reply, struct buffer *out)
{
    static const char *const finishes[] = {[FINISH_NONE] = "cancelled",
                                           [FINISH_TURN] = "end of turn",
                                           [FINISH_CALLS] = "tool calls",
                                           [FINISH_STOP_STRING] = "stop string",
                                           [FINISH_LENGTH] = "token limit"};
    const struct usage *usage = &reply->usage;
    buffer_printf(out, "%d prompt tokens (%d reused), ", usage->prompt_tokens, usage->cached_tokens);
    if (usage->generated_tokens)
        buffer_printf(out, "first token in %.3f s, ", usage->first_token_seconds);
    buffer_printf(out, "%d generated", usage->generated_tokens);
    int later_tokens = usage->generated_tokens - reply->choice_count;
    double later_seconds = usage->total_seconds - usage->first_token_seconds;
    if (later_tokens > 0 && later_seconds > 0)
        buffer_printf(out, " at %.1f tokens/s", later_tokens / later_seconds);
    if (usage->drafted_tokens)
        buffer_printf(out, " (%d of %d drafts accepted)", usage->accepted_tokens, usage->drafted_tokens);
    if (reply->failed && reply->error.kind != ERROR_INTERRUPTED)
        buffer_printf(out, ", failed: %s", reply->error.message);
    else
        buffer_printf(out, ", %s", finishes[reply->choices[0].choice.finish]);
}
