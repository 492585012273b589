/* The most int8 multiply-adds that an instruction set can do, from registers, with nothing else to do. */
#pragma once

struct int8_peak {
    const char *kernels;
    void (*run)(void);
    double multiply_adds; /* in one run */
};

/* NULL when there is no probe for that kernel set. */
const struct int8_peak *int8_peak_for(const char *kernels);
