#include "cpu_trace.h"

#include <stdatomic.h>
#include <string.h>

#include "base/clock.h"

const char *const row_class_names[ROW_CLASSES] = {"1 row", "2 to 32 rows", "more rows"};

static const struct kernel_set *real;
static struct kernel_set traced;
static struct float_kernels traced_floats;

static struct trace thread_traces[POOL_MAX_THREADS];
static atomic_int thread_count;

static struct trace *own_trace(void)
{
    static _Thread_local struct trace *own;
    return own ? own : (own = &thread_traces[atomic_fetch_add(&thread_count, 1)]);
}

static void count_product(enum layout_id layout, int rows, int columns, double start)
{
    struct kernel_cost *cost = &own_trace()->products[layout][rows == 1 ? 0 : rows <= 32 ? 1 : 2];
    cost->seconds += clock_seconds() - start;
    cost->multiply_adds += (double)rows * columns * PANEL;
    cost->bytes_read += (double)layout_bytes(layout, (size_t)columns * PANEL);
}

static void multiply_coded(const struct coded_product *product)
{
    double start = clock_seconds();
    real->multiply_coded(product);
    count_product(product->layout, product->rows, product->panels * product->columns, start);
}

static void multiply_floats(const struct float_product *product)
{
    double start = clock_seconds();
    real->floats->multiply(product);
    count_product(product->layout, product->rows, (1 + product->more_panels) * product->columns, start);
}

static void scan(const struct state_scan *state_scan)
{
    double start = clock_seconds();
    real->floats->scan(state_scan);
    struct kernel_cost *cost = &own_trace()->scan;
    cost->seconds += clock_seconds() - start;
    cost->bytes_read += (double)state_scan->key_size * state_scan->value_size * sizeof(float);
}

static void quantize(enum layout_id layout, bool narrow_sums, const float *x, int count, struct input_slab *out,
                     size_t out_stride)
{
    double start = clock_seconds();
    real->floats->quantize(layout, narrow_sums, x, count, out, out_stride);
    own_trace()->quantize.seconds += clock_seconds() - start;
}

static void deliver(enum delivery how, const float *sums, const float *second, int rows, float *out, size_t stride)
{
    double start = clock_seconds();
    real->floats->deliver(how, sums, second, rows, out, stride);
    own_trace()->deliver.seconds += clock_seconds() - start;
}

void trace_start(struct cpu *cpu)
{
    real = cpu->kernels;
    traced_floats = *real->floats;
    traced_floats.multiply = multiply_floats;
    traced_floats.scan = scan;
    traced_floats.quantize = quantize;
    traced_floats.deliver = deliver;
    traced = *real;
    traced.multiply_coded = multiply_coded;
    traced.floats = cpu->floats = &traced_floats;
    cpu->kernels = &traced;
    memset(thread_traces, 0, (size_t)thread_count * sizeof *thread_traces);
}

static void add_cost(struct kernel_cost *sum, struct kernel_cost cost)
{
    sum->seconds += cost.seconds;
    sum->bytes_read += cost.bytes_read;
    sum->multiply_adds += cost.multiply_adds;
}

struct trace trace_stop(struct cpu *cpu)
{
    cpu->kernels = real;
    cpu->floats = real->floats;
    struct trace sum = {0};
    for (const struct trace *trace = thread_traces; trace < thread_traces + thread_count; trace++) {
        for (enum layout_id layout = 0; layout < LAYOUT_COUNT; layout++)
            for (int rows = 0; rows < ROW_CLASSES; rows++)
                add_cost(&sum.products[layout][rows], trace->products[layout][rows]);
        add_cost(&sum.scan, trace->scan);
        add_cost(&sum.quantize, trace->quantize);
        add_cost(&sum.deliver, trace->deliver);
    }
    return sum;
}
