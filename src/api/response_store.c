#include "api/response_store.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/alloc.h"

enum { MAX_ENTRIES = 1024, MAX_BYTES = 64 << 20, OBJECT_BYTES = 1024 /* about what json-c takes for a small one */ };

struct entry {
    TAILQ_ENTRY(entry) link;
    char *id;
    struct buffer json;
    struct conversation history;
    size_t bytes;
};

struct response_store {
    pthread_mutex_t lock;
    TAILQ_HEAD(, entry) entries; /* the least recently used first */
    size_t count, bytes;
};

static size_t message_bytes(const struct message *message)
{
    size_t bytes = sizeof *message + message->text.capacity + message->reasoning.capacity;
    for (size_t i = 0; i < message->call_count; i++) /* json-c keeps the printed text beside the values */
        bytes += OBJECT_BYTES + 2 * strlen(json_object_to_json_string(message->calls[i].arguments));
    return bytes;
}

static void drop(struct response_store *store, struct entry *entry)
{
    TAILQ_REMOVE(&store->entries, entry, link);
    store->count--;
    store->bytes -= entry->bytes;
    conversation_free(&entry->history);
    buffer_free(&entry->json);
    free(entry->id);
    free(entry);
}

static void drop_oldest(struct response_store *store, size_t max_count, size_t max_bytes)
{
    struct entry *next;
    for (struct entry *entry = TAILQ_FIRST(&store->entries); entry; entry = next) {
        next = TAILQ_NEXT(entry, link);
        if (store->count <= max_count && store->bytes <= max_bytes)
            break;
        drop(store, entry);
    }
}

struct response_store *response_store_new(void)
{
    struct response_store *store = xcalloc(1, sizeof *store);
    pthread_mutex_init(&store->lock, NULL);
    TAILQ_INIT(&store->entries);
    return store;
}

void response_store_free(struct response_store *store)
{
    drop_oldest(store, 0, 0);
    pthread_mutex_destroy(&store->lock);
    free(store);
}

void response_store_put(struct response_store *store, const char *id, struct str json, struct conversation *history)
{
    struct entry *entry = xcalloc(1, sizeof *entry);
    *entry = (struct entry){.id = xstrdup(id), .history = *history};
    *history = (struct conversation){0};
    buffer_append_str(&entry->json, json);
    entry->bytes = entry->json.capacity;
    for (size_t i = 0; i < entry->history.message_count; i++)
        entry->bytes += message_bytes(&entry->history.messages[i]);

    pthread_mutex_lock(&store->lock);
    drop_oldest(store, MAX_ENTRIES - 1, MAX_BYTES - MIN(entry->bytes, MAX_BYTES));
    TAILQ_INSERT_TAIL(&store->entries, entry, link);
    store->count++;
    store->bytes += entry->bytes;
    pthread_mutex_unlock(&store->lock);
}

/* Takes the lock, found or not. */
static struct entry *lock_and_find(struct response_store *store, const char *id, struct error *err)
{
    pthread_mutex_lock(&store->lock);
    for (struct entry *entry = TAILQ_FIRST(&store->entries); entry; entry = TAILQ_NEXT(entry, link)) {
        if (!strcmp(entry->id, id)) {
            TAILQ_REMOVE(&store->entries, entry, link);
            TAILQ_INSERT_TAIL(&store->entries, entry, link);
            return entry;
        }
    }
    error_set(err, ERROR_NOT_FOUND, "no response '%.100s' is stored; old ones are dropped, and all at a restart", id);
    return NULL;
}

bool response_store_get_json(struct response_store *store, const char *id, struct buffer *json, struct error *err)
{
    struct entry *entry = lock_and_find(store, id, err);
    if (entry)
        buffer_append_str(json, buffer_str(&entry->json));
    pthread_mutex_unlock(&store->lock);
    return entry != NULL;
}

bool response_store_get_history(struct response_store *store, const char *id, struct conversation *conversation,
                                struct error *err)
{
    struct entry *entry = lock_and_find(store, id, err);
    for (size_t i = 0; entry && i < entry->history.message_count; i++)
        conversation_copy_message(conversation, &entry->history.messages[i]);
    pthread_mutex_unlock(&store->lock);
    return entry != NULL;
}

bool response_store_delete(struct response_store *store, const char *id, struct error *err)
{
    struct entry *entry = lock_and_find(store, id, err);
    bool found = entry != NULL;
    if (found)
        drop(store, entry);
    pthread_mutex_unlock(&store->lock);
    return found;
}
