#include "backend/cpu/kv_nibbles.h"

#include <math.h>

#include "backend/layout.h"

void spread_outliers(float *x, int count, int size)
{
    for (int distance = 1; distance < size; distance *= 2) {
        for (int first = 0; first < count; first += 2 * distance) {
            for (float *a = x + first, *b = a + distance; a < x + first + distance; a++, b++) {
                float sum = *a + *b;
                *b = *a - *b, *a = sum;
            }
        }
    }
    float factor = 1 / sqrtf((float)size);
    for (int i = 0; i < count; i++)
        x[i] *= factor;
}

/* The largest value starts at the longer end of the levels, and the scale is then fitted to the codes. */
float to_nibbles(uint8_t *codes, const float *x, int count)
{
    const int8_t *levels = code_tables[TABLE_NONLINEAR];
    float scale = 0;
    for (int i = 0; i < count; i++)
        scale = fabsf(x[i]) > fabsf(scale) ? x[i] : scale;
    scale /= (float)levels[0];
    for (int round = 0; round < 2; round++) {
        float inverse = fabsf(scale) > 0x1p-100f ? 1 / scale : 0, product = 0, squares = 0;
        for (int i = 0; i < count; i++) {
            int code = 0;
            for (int step = 8; step; step /= 2)
                code += 2 * x[i] * inverse > (float)(levels[code + step - 1] + levels[code + step]) ? step : 0;
            codes[i] = (uint8_t)code;
            product += x[i] * (float)levels[code], squares += (float)(levels[code] * levels[code]);
        }
        scale = product / squares;
    }
    return scale;
}
