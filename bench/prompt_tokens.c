/* prompt_tokens MODEL: each line {"path", "body"} gives {"tokens"}, the prompt that the server makes of that request.
 */
#include <stdio.h>

#include "api/job.h"
#include "support/text_driver.h"

static bool render(void *api, struct json_object *request, struct json_object *reply, struct error *err)
{
    const struct route *route = api_routes;
    struct str path = json_str(json_get(request, "path"));
    while (*route->path != '*' && !(route->handle == job_handle && str_equal(str_from(route->path), path)))
        route++;
    if (route->handle != job_handle)
        return failure(err, "that path takes no prompt");
    struct job job;
    struct prompt prompt;
    bool rendered = job_open(&job, route->data, api, str_from(json_object_to_json_string(json_get(request, "body"))))
                        ? service_render(job.service, &job.request.conversation, &prompt, err)
                        : failure(err, "the request is refused");
    if (rendered) {
        add_ids(reply, "tokens", prompt.tokens.ids, prompt.tokens.count);
        prompt_free(&prompt);
    }
    job_close(&job);
    return rendered;
}

int main(int argc, char **argv)
{
    struct error err = {.message = "usage: prompt_tokens MODEL"};
    struct registry *models = registry_new(&(struct registry_options){0});
    struct model_settings model = {.source = argv[argc - 1], .preload = true};
    if (argc != 2 || !registry_add(models, &model, &err) || !registry_start(models, &err)) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    answer_lines(render, &(struct api){.models = models});
    registry_free(models);
    return 0;
}
