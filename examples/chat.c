/* chat MODEL MESSAGE...: streams a reply to each message in turn.
 *
 *     cc chat.c $(pkg-config --cflags --libs roton) -o chat
 */
#include <roton.h>
#include <stdio.h>

static bool print_event(void *context, const struct roton_event *event)
{
    (void)context;
    if (event->kind == ROTON_EVENT_CONTENT)
        fputs(event->text, stdout);
    if (event->kind == ROTON_EVENT_END)
        printf("\n[%d of %d prompt tokens reused]\n", event->cached_tokens, event->prompt_tokens);
    return fflush(stdout) == 0;
}

int main(int argc, char **argv)
{
    if (argc < 3) {
        fputs("usage: chat MODEL MESSAGE...\n", stderr);
        return 2;
    }
    struct roton_model *model;
    enum roton_status status = roton_model_open(argv[1], NULL, &model);
    struct roton_chat *chat = status == ROTON_OK ? roton_chat_new(model) : NULL;
    for (int i = 2; i < argc && status == ROTON_OK; i++) {
        roton_chat_add(chat, ROTON_USER, argv[i]);
        status = roton_chat_reply(chat, print_event, NULL);
    }
    if (status != ROTON_OK)
        fprintf(stderr, "%s\n", roton_last_error());
    roton_chat_free(chat);
    roton_model_close(model);
    return status != ROTON_OK;
}
