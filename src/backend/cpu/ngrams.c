/* The ops of an n-gram table: looking up its rows, and gating what they give. */
#include <math.h>

#include "backend/cpu/history.h"
#include "backend/cpu/maths.h"

/* Tokens are kept as floats, and one higher, so that a state of zeros has none. */
static struct history tokens_of(const struct cpu *cpu, const struct op *op)
{
    return (struct history){cpu, op->pool, {op->workspace, 1}, 1, op->ngrams->hash.longest - 1};
}

static void hash_row(const struct history *tokens, const struct ngram_hash *hash, int row, int *table_rows)
{
    uint64_t mixed = (uint64_t)tokens->cpu->step->rows[row].token * hash->multipliers[0];
    bool ended = false;
    for (int back = 1, head = 0; back < hash->longest; back++) {
        const float *kept = history_row(tokens, row, back);
        int token = kept && *kept ? (int)*kept - 1 : hash->end_token;
        ended |= token == hash->end_token;
        mixed ^= (uint64_t)(ended ? hash->end_token : token) * hash->multipliers[back];
        for (; head < back * hash->heads_each; head++)
            table_rows[head] = (int)(hash->first_rows[head] + mixed % hash->sizes[head]);
    }
}

static void ask_for_rows(const struct cpu *cpu, const struct op *op, int row)
{
    struct history tokens = tokens_of(cpu, op);
    int table_rows[MAX_NGRAM_HEADS] = {0};
    hash_row(&tokens, &op->ngrams->hash, row, table_rows);
    for (int head = 0; head < ngram_heads(&op->ngrams->hash); head++)
        op->ngrams->prefetch(op->ngrams, table_rows[head]);
}

static void read_rows(const struct cpu *cpu, const struct op *op, int row)
{
    struct history tokens = tokens_of(cpu, op);
    int table_rows[MAX_NGRAM_HEADS] = {0};
    hash_row(&tokens, &op->ngrams->hash, row, table_rows);
    op->ngrams->read(op->ngrams, table_rows, ngram_heads(&op->ngrams->hash), row_at(rows_of(cpu, op->out), row));
}

/* All of a step's rows are asked for before any is read, so that the disk fetches them together. */
static void run_look_up(struct cpu *cpu, const struct op *op)
{
    struct history tokens = tokens_of(cpu, op);
    for (int row = 0; row < cpu->step->row_count; row++)
        *row_at(tokens.rows, row) = (float)(cpu->step->rows[row].token + 1);
    for_rows(cpu, op, cpu->step->row_count, ask_for_rows);
    for_rows(cpu, op, cpu->step->row_count, read_rows);
    history_save(&tokens);
}

static bool compile_look_up(struct cpu *cpu, const struct op *op, struct error *err)
{
    (void)cpu, (void)err;
    history_size_pool(op->pool, 1, op->ngrams->hash.longest - 1);
    return true;
}

static size_t token_bytes(const struct cpu *cpu, const struct op *op, const struct memory_plan *plan)
{
    (void)cpu, (void)op;
    return (size_t)plan->max_rows * sizeof(float);
}

const struct cpu_op cpu_ngrams = {compile_look_up, token_bytes, run_look_up};

static void gate_row(const struct cpu *cpu, const struct op *op, int row)
{
    const struct ngram_gate_op *gate = &op->ngram_gate;
    float *in = row_at(rows_of(cpu, op->in), row);
    for (int first = 0, size = gate->size; first < gate->key_norm.count; first += size) {
        float *key = in + column_of(cpu, op->in, gate->keys) + first, *out = row_at(rows_of(cpu, op->out), row) + first;
        rms_norm(cpu->floats, key, key, gate->key_norm.values + first, size, gate->epsilon);
        rms_norm(cpu->floats, out, row_at(rows_of(cpu, op->second), row) + first, gate->query_norm.values + first, size,
                 gate->epsilon);
        float score = cpu->floats->dot(key, out, size) / sqrtf((float)size);
        float root = score == 0 ? 0 : copysignf(sqrtf(MAX(fabsf(score), 1e-6f)), score);
        cpu->floats->scale(out, in + column_of(cpu, op->in, gate->value), (float)exact_sigmoid(root), NULL, size);
    }
}

static void run_gate(struct cpu *cpu, const struct op *op)
{
    for_rows(cpu, op, cpu->step->row_count, gate_row);
}

const struct cpu_op cpu_ngram_gate = {.run = run_gate};
