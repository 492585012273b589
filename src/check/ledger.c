#include "check/ledger.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/hash.h"

struct record {
    enum finding finding;
    int text, length;
    struct hash hash;
};

struct ledger {
    FILE *report;
    struct record *records;
    size_t count, capacity;
    int failed_trials;
    int compared, differed; /* in the trial under way */
    char first_fault[160];
};

struct ledger *ledger_new(FILE *report)
{
    struct ledger *ledger = xcalloc(1, sizeof *ledger);
    ledger->report = report;
    return ledger;
}

void ledger_free(struct ledger *ledger)
{
    free(ledger->records);
    free(ledger);
}

void ledger_fail(struct ledger *ledger, const char *reason)
{
    if (!ledger->first_fault[0])
        snprintf(ledger->first_fault, sizeof ledger->first_fault, "%s", reason);
}

static void note_difference(struct ledger *ledger, const struct record *record)
{
    static const char *const names[] = {[FINDING_LOGITS] = "logits",
                                        [FINDING_SAMPLE] = "sampled token or log-probabilities",
                                        [FINDING_PAGE] = "keys and values",
                                        [FINDING_STATE] = "recurrent state",
                                        [FINDING_REPLY] = "reply"};
    char reason[128];
    snprintf(reason, sizeof reason, "first in the %s after %d tokens of prompt %d", names[record->finding],
             record->length, record->text);
    ledger_fail(ledger, reason);
    ledger->differed++;
}

void ledger_observe(struct ledger *ledger, enum finding finding, int text, int length, const void *bytes, size_t size)
{
    struct record seen = {finding, text, length, hash_bytes(bytes, size)};
    for (size_t i = 0; i < ledger->count; i++) {
        const struct record *first = &ledger->records[i];
        if (first->finding == finding && first->text == text && first->length == length) {
            ledger->compared++;
            if (!hash_equal(first->hash, seen.hash))
                note_difference(ledger, first);
            return;
        }
    }
    ledger->records = xgrow(ledger->records, &ledger->capacity, ledger->count + 1, sizeof seen);
    ledger->records[ledger->count++] = seen;
}

void ledger_end_trial(struct ledger *ledger, const char *name)
{
    if (!ledger->compared)
        ledger_fail(ledger, "nothing was compared");
    if (ledger->first_fault[0]) {
        fprintf(ledger->report, "FAILED  %-44s %d of %d results differ: %s\n", name, ledger->differed, ledger->compared,
                ledger->first_fault);
        ledger->failed_trials++;
    } else {
        fprintf(ledger->report, "ok      %-44s %d results identical\n", name, ledger->compared);
    }
    fflush(ledger->report);
    ledger->compared = ledger->differed = 0;
    ledger->first_fault[0] = '\0';
}

int ledger_failed_trials(const struct ledger *ledger)
{
    return ledger->failed_trials;
}
