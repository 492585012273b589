/* Moves weights to the device: threads pack one stretch of rows while the last is on its way. */
#pragma once

#include "backend/cuda/device.h"

/* Sources with the same columns, which become one matrix. */
struct matrix_recipe {
    const struct matrix_source *sources[MAX_PARTS];
    int source_count;
    int activated; /* the first source, or the first two with their rows alternating, make a part of their own */
    int stack;     /* each source holds this many matrices; 0 is 1 */
};

/* `first_rows` receives where each source's rows start in the product's output. */
bool upload_matrix(struct device *device, const struct matrix_recipe *recipe, struct packed_matrix *matrix,
                   int first_rows[MAX_PARTS], struct error *err);

/* Zeros follow the values, up to a multiple of PART_ROWS. NULL stays NULL. */
bool upload_vector(struct device *device, const float *values, int count, const float **copy, struct error *err);

/* Frees the threads and buffers that uploads use. The next upload makes them again. */
void upload_finish(struct device *device);
