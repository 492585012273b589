/* All the float kernels, for the vector type that was included before this. */
#pragma once

#include "backend/cpu/kernels/deliver.h"
#include "backend/cpu/kernels/float_product.h"
#include "backend/cpu/kernels/lane_softmax.h"
#include "backend/cpu/kernels/layer_norm.h"
#include "backend/cpu/kernels/quantize.h"
#include "backend/cpu/kernels/row_kernels.h"
#include "backend/cpu/kernels/state_scan.h"

#define FLOAT_KERNELS                                                                                                  \
    {                                                                                                                  \
        .multiply = multiply_floats, .deliver = deliver, .quantize = quantize, .dot = dot, .highest = highest,         \
        .scale = scale, .blend = blend, .exponentiate = exponentiate, .times_sigmoid = times_sigmoid,                  \
        .times_silu = times_silu, .convolve = convolve, .to_halves = to_halves, .to_bytes = to_bytes,                  \
        .scan = scan_state, .layer_norm = layer_norm, .soft_cap = soft_cap, .scale_and_bias = scale_and_bias,          \
        .lane_softmax = lane_softmax, .widen_nibbles = widen_nibbles, .quick_grids = LANES == 16,                      \
    }
