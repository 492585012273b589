/* {"template", "variables"} gives {"text", "markup"}, the second with '_' for each byte that is not markup. */
#include "chat/jinja/jinja.h"
#include "support/text_driver.h"

static struct dict *make_variables(struct sandbox *sandbox, const void *request)
{
    return value_from_json(sandbox, json_get((struct json_object *)request, "variables")).dict;
}

static bool render(void *context, struct json_object *request, struct json_object *reply, struct error *err)
{
    (void)context;
    struct jinja *template = jinja_parse(json_str(json_get(request, "template")), err);
    if (!template)
        return false;
    struct jinja_output output;
    bool ok = jinja_render(template, make_variables, request, 0, &output, err);
    if (ok) {
        struct text text = output.text;
        struct buffer markup = {0};
        for (size_t i = 0; i < text.bytes.length; i++)
            buffer_append_char(&markup, text.markup && text.markup[i] ? text.bytes.data[i] : '_');
        add_text(reply, "text", text.bytes);
        add_text(reply, "markup", buffer_str(&markup));
        buffer_free(&markup);
    }
    jinja_output_free(&output);
    jinja_free(template);
    return ok;
}

int main(void)
{
    answer_lines(render, NULL);
    return 0;
}
