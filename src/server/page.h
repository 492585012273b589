/* The chat page. Its files hold nothing private, so they need no key and no loaded model. */
#pragma once

#include <event2/http.h>
#include <stdbool.h>

/* Returns false, with the request unanswered, when the path is none of the page's. */
bool page_answer(struct evhttp_request *request, const char *path);
