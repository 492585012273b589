// A ring of shared-memory stages, which one warp fills from global memory while others read it.
#pragma once

#include "backend/cuda/common.cuh"
#include "backend/cuda/matmul_plan.h"

struct ring_barriers {
    uint64_t full[MAX_STAGES], empty[MAX_STAGES];
};

// Each warp keeps its own place in the ring. BULK uses Hopper's copy engine; otherwise the lanes copy.
// HOPPER is false on the portable path.
template <bool HOPPER, bool BULK = HOPPER>
class ring
{
    uint32_t memory, barriers;
    int stage_bytes, stages;
    int stage = 0, lap = 0;

    DEVICE uint32_t full_barrier() const
    {
        return barriers + 8 * stage;
    }

    DEVICE uint32_t empty_barrier(int index) const
    {
        return barriers + 8 * (MAX_STAGES + index);
    }

  public:
    // By all lanes. Passing the addresses through `uniform` keeps ptxas from working them out again for every stage.
    DEVICE ring(uint8_t *memory, ring_barriers *barriers, int stage_bytes, int stages)
        : memory(uniform(shared_address(memory))), barriers(uniform(shared_address(barriers))),
          stage_bytes(stage_bytes), stages(stages)
    {
    }

    // By the lanes of one warp, and followed by a barrier of the whole thread block.
    DEVICE void prepare(int reading_warps) const
    {
        int lane = lane_index(), arrivals = lane >= MAX_STAGES ? reading_warps * (HOPPER ? 1 : 32) : BULK ? 1 : 32;
        if (lane < 2 * MAX_STAGES)
            barrier_init(barriers + 8 * lane, arrivals);
        fence_for_async_units();
    }

    DEVICE uint8_t *data() const
    {
        return shared_pointer(memory + stage * stage_bytes);
    }

    // Returns the stage that it leaves.
    DEVICE int advance()
    {
        int left = stage;
        if (++stage == stages)
            stage = 0, lap ^= 1;
        return left;
    }

    // Fills the next stage with `count` pieces, which lie `stride` apart at the source.
    // With BULK, the last `zeroed` bytes of each piece can be zeros instead.
    DEVICE void fill(const uint8_t *source, size_t stride, int piece_bytes, int count, bool read_once, int zeroed = 0)
    {
        barrier_await(empty_barrier(stage), lap ^ 1);
        if constexpr (BULK) {
            if (zeroed) {
                for (int i = 0; i < count; i++)
                    for (int offset = 16 * lane_index(); offset < zeroed; offset += 16 * 32)
                        at<uint4>(data() + (i + 1) * piece_bytes - zeroed + offset) = {};
                fence_for_async_units();
                __syncwarp();
            }
            if (lane_index() == 0) {
                barrier_arrive_expecting(full_barrier(), count * (piece_bytes - zeroed));
                for (int i = 0; i < count; i++)
                    copy_bulk(data() + i * piece_bytes, source + i * stride, piece_bytes - zeroed, full_barrier(),
                              read_once);
            }
            __syncwarp();
        } else {
            for (int i = 0; i < count; i++)
                for (int offset = 16 * lane_index(); offset < piece_bytes; offset += 16 * 32)
                    copy_async(data() + i * piece_bytes + offset, source + i * stride + offset);
            barrier_arrive_after_copies(full_barrier());
        }
        advance();
    }

    // The filling warp must outlive its copies.
    DEVICE void finish_filling() const
    {
        commit_copies();
        await_copies<0>();
    }

    DEVICE void await_full() const
    {
        barrier_await(full_barrier(), lap);
    }

    // Before releasing a stage that the lanes have read themselves. A release does not wait for loads in flight, and
    // the copy engine can overtake them.
    DEVICE void finish_reading() const
    {
        if constexpr (BULK)
            fence_for_async_units();
    }

    // Every lane arrives on the portable path, since racecheck cannot follow one that speaks for its warp.
    DEVICE void release(int index) const
    {
        __syncwarp();
        if (!HOPPER || lane_index() == 0)
            barrier_arrive(empty_barrier(index));
    }
};

// Fills a ring with only so many stages on their way. A few megabytes of requests keep memory busy. Any more make all
// other loads wait behind them, and let some multiprocessors get far ahead of the others.
template <bool BULK>
struct paced_filler {
    ring<BULK> filled;
    int credit; // at first, the stages that may be on their way
    ring<BULK> landed = filled;

    DEVICE void fill(const uint8_t *source, size_t stride, int piece_bytes, int count, bool read_once)
    {
        if (BULK && credit-- <= 0) {
            landed.await_full();
            landed.advance();
            __syncwarp(); // before any lane fills that stage again
        }
        filled.fill(source, stride, piece_bytes, count, read_once);
    }
};
