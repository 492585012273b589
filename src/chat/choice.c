#include "chat/choice.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "chat/json_repair.h"

const struct part *choice_add_output(struct choice *choice, enum output_event event, enum part_kind kind,
                                     struct str text)
{
    if (event == OUTPUT_BEGIN) {
        choice->parts = xgrow(choice->parts, &choice->part_capacity, choice->part_count + 1, sizeof *choice->parts);
        choice->parts[choice->part_count++] =
            (struct part){.kind = kind, .id = random_id(), .first_token = choice->tokens_placed};
    }
    struct part *part = &choice->parts[choice->part_count - 1];
    buffer_append_str(event == OUTPUT_BEGIN ? &part->name : &part->text, text);
    part->complete = event == OUTPUT_END;
    if (event == OUTPUT_TEXT)
        choice->tokens_placed = choice->token_count;
    part->token_count = choice->tokens_placed - part->first_token;
    return part;
}

void choice_free(struct choice *choice)
{
    for (size_t i = 0; i < choice->part_count; i++) {
        buffer_free(&choice->parts[i].name);
        buffer_free(&choice->parts[i].text);
    }
    free(choice->parts);
    free(choice->tokens);
}

void choice_join(const struct choice *choice, enum part_kind kind, struct buffer *out)
{
    for (size_t i = 0; i < choice->part_count; i++)
        if (choice->parts[i].kind == kind)
            buffer_append_str(out, buffer_str(&choice->parts[i].text));
}

size_t choice_count_parts(const struct choice *choice, enum part_kind kind)
{
    size_t count = 0;
    for (size_t i = 0; i < choice->part_count; i++)
        count += choice->parts[i].kind == kind;
    return count;
}

void part_write_arguments(const struct part *call, struct buffer *out)
{
    struct str arguments = buffer_str(&call->text);
    if (!str_starts_with(arguments, STR("{")) || !json_repair(arguments, out))
        buffer_append_str(out, STR("{}"));
}

void choice_add_to_conversation(const struct choice *choice, struct conversation *conversation)
{
    struct message *message = conversation->continue_last
                                  ? &conversation->messages[conversation->message_count - 1]
                                  : conversation_add_message(conversation, ROLE_ASSISTANT, STR(""));
    conversation->continue_last = false;
    choice_join(choice, PART_REASONING, &message->reasoning);
    choice_join(choice, PART_CONTENT, &message->text);
    for (size_t i = 0; i < choice->part_count; i++) {
        const struct part *part = &choice->parts[i];
        if (part->kind != PART_CALL)
            continue;
        struct json_object *arguments = json_object_new_string(buffer_str(&part->text).data);
        message_add_call(message, str_from(part->id.text), buffer_str(&part->name), arguments);
        json_object_put(arguments);
    }
}
