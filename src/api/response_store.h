/* Past replies of the Responses API, kept in memory so that a request can name one. The least recently used go when
 * it is full. Any thread may call. */
#pragma once

#include "chat/conversation.h"

struct response_store;

struct response_store *response_store_new(void);
void response_store_free(struct response_store *store);

/* Takes over `history`, and leaves it empty. */
void response_store_put(struct response_store *store, const char *id, struct str json, struct conversation *history);

/* Each fails with ERROR_NOT_FOUND. The first two append. */
bool response_store_get_json(struct response_store *store, const char *id, struct buffer *json, struct error *err);
bool response_store_get_history(struct response_store *store, const char *id, struct conversation *conversation,
                                struct error *err);
bool response_store_delete(struct response_store *store, const char *id, struct error *err);
