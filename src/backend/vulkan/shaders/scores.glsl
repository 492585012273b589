// What sampling's two kernels share. An output has two rows of peaks: those of its logits, and those of its scores.

ARGUMENTS(sample_args);

#define OUTPUT (GROUP_ID.y)
#define VOCABULARY (args.logits.width)
#define CHUNKS ((VOCABULARY + SCORE_CHUNK - 1) / SCORE_CHUNK)

uint64_t output_row(uint64_t rows)
{
    return plus(rows, OUTPUT * args.logits.stride * 4);
}

uint64_t output_peaks(bool of_scores)
{
    return plus(args.peaks, (2 * OUTPUT + int(of_scores)) * CHUNKS * 4);
}

// NaN counts as minus infinity. Its bits tell, since a driver may assume that no float is one.
float ordinary(float x)
{
    return (floatBitsToUint(x) & 0x7fffffffu) > 0x7f800000u ? -INFINITY : x;
}
