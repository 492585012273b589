#version 450
// OP_NGRAM_GATE. A workgroup takes one stream of one row.
#include "common.glsl"

ARGUMENTS(ngram_gate_args);

void main()
{
    int row = GROUP_ID.y, size = args.keys.width, first = GROUP_ID.x * size;
    vec4 key_squares = vec4(0), query_squares = vec4(0), products = vec4(0);
    for (int column = first + 4 * THREAD; column < first + size; column += 4 * THREADS) {
        vec4 key = get(args.keys, row, column), query = get(args.queries, row, column);
        key_squares = fma(key, key, key_squares);
        query_squares = fma(query, query, query_squares);
        products = fma(key * get(args.key_norm, column), query * get(args.query_norm, column), products);
    }
    float score = workgroup_sum(sum_of(products)) * inversesqrt(float(size));
    score *= inverse_rms(workgroup_sum(sum_of(key_squares)), size, args.epsilon);
    score *= inverse_rms(workgroup_sum(sum_of(query_squares)), size, args.epsilon);
    float gate = sigmoid(sign(score) * sqrt(max(abs(score), 1e-6)));
    for (int column = 4 * THREAD; column < size; column += 4 * THREADS)
        put(args.to, row, first + column, get(args.values, row * args.keys.stride + column) * gate);
}
