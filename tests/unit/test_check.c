/* roton check passes on an exact model, and fails on each kind of flaw. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "check/check.h"
#include "support/fake_model.h"

/* `failing` is part of the line of a trial that must fail, or NULL when all must pass. */
static void expect(struct fake_options options, const char *failing)
{
    char *report;
    size_t size;
    FILE *stream = open_memstream(&report, &size);
    struct ledger *ledger = ledger_new(stream);
    struct model *model = fake_model_new(options);
    struct error err;
    assert_true(check_steps(model, ledger, &err) && check_cache(model, NULL, ledger, &err) &&
                check_drafts(model, ledger, &err));
    fclose(stream);
    if (failing ? !strstr(report, failing) || !ledger_failed_trials(ledger) : ledger_failed_trials(ledger))
        fail_msg("unexpected report:\n%s", report);
    ledger_free(ledger);
    fake_model_free(model);
    free(report);
}

static void exact_models_pass(void **state)
{
    (void)state;
    expect((struct fake_options){0}, NULL);
    expect((struct fake_options){.device = true}, NULL);
    expect((struct fake_options){.stateless = true}, NULL);
    expect((struct fake_options){.stateless = true, .device = true}, NULL);
}

static void each_flaw_fails(void **state)
{
    (void)state;
    expect((struct fake_options){.flaw = FLAW_ROW_COUNT}, "FAILED  cut into steps");
    expect((struct fake_options){.flaw = FLAW_BATCH}, "FAILED  in a ragged batch");
    expect((struct fake_options){.flaw = FLAW_LATE_CHECKPOINT}, "FAILED  with checkpoints");
    expect((struct fake_options){.flaw = FLAW_DRAFT_COMMITTED}, "FAILED  with draft rows");
    expect((struct fake_options){.flaw = FLAW_SHORT_REPLAY}, "FAILED  with draft rows");
    expect((struct fake_options){.flaw = FLAW_SHORT_REPLAY}, "FAILED  with drafts that go wrong");
    expect((struct fake_options){.flaw = FLAW_LEAF_UNLOGGED}, "FAILED  with a tree");
    expect((struct fake_options){.flaw = FLAW_SLOT_WRITE}, "FAILED  from disk after a restart");
    expect((struct fake_options){.flaw = FLAW_SLOT_WRITE, .device = true}, "FAILED  evicted and brought back");
}

static void a_variant_with_other_bits_fails(void **state)
{
    (void)state;
    FILE *report = tmpfile();
    struct ledger *ledger = ledger_new(report);
    struct model *model = fake_model_new((struct fake_options){0});
    struct model *other = fake_model_new((struct fake_options){.weights = 1});
    struct error err;
    assert_true(check_steps(model, ledger, &err) && check_variant(model, ledger, "same", &err));
    assert_int_equal(ledger_failed_trials(ledger), 0);
    assert_true(check_variant(other, ledger, "other", &err));
    assert_int_equal(ledger_failed_trials(ledger), 1);
    fake_model_free(model);
    fake_model_free(other);
    ledger_free(ledger);
    fclose(report);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(exact_models_pass),
        cmocka_unit_test(each_flaw_fails),
        cmocka_unit_test(a_variant_with_other_bits_fails),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
