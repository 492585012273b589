#include "backend/cuda/cards.h"

#include <strings.h>

#include "backend/cuda/kernels.h"

enum { PORTABLE, HOPPER, INTEGER, PORTABLE_INTEGER };

/* The last lets a Hopper card run and time what a GeForce card would. */
static const struct kernel_path paths[] = {
    [PORTABLE] = {"portable", false, false},
    [HOPPER] = {"hopper", false, true},
    [INTEGER] = {"integer", true, true},
    [PORTABLE_INTEGER] = {"portable-integer", true, false},
};

static bool count_cards(int *count, struct error *err)
{
    int driver = 0;
    cudaError_t status = cudaGetDeviceCount(count);
    cudaDriverGetVersion(&driver);
    if (status == cudaErrorInsufficientDriver && driver)
        return failure(err,
                       "the NVIDIA driver supports CUDA %d.%d, and this build needs %d. Update the driver, or "
                       "build with an older CUDA toolkit",
                       driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (status == cudaErrorInsufficientDriver)
        return failure(err, "no NVIDIA driver was found. Install it, or start the container with --gpus all");
    return status == cudaSuccess || failure(err, "CUDA cannot use a GPU: %s. Check nvidia-smi and CUDA_VISIBLE_DEVICES",
                                            cudaGetErrorString(status));
}

bool card_find(int ordinal, struct card *card, struct error *err)
{
    int count = 0, watchdog = 0;
    if (!count_cards(&count, err))
        return false;
    if (ordinal >= count)
        return failure_as(err, ERROR_INVALID, "there is no GPU %d: CUDA sees %d, numbered from 0", ordinal, count);
    struct cudaDeviceProp *own = &card->properties;
    cudaError_t status = cudaGetDeviceProperties(own, ordinal);
    if (status == cudaSuccess && own->major < 8)
        return failure(err, "the %s has compute capability %d.%d, and Roton needs 8.0 (Ampere) or later", own->name,
                       own->major, own->minor);
    if (status != cudaSuccess || (status = cudaSetDevice(ordinal)) != cudaSuccess)
        return failure(err, "CUDA cannot use GPU %d: %s. Check nvidia-smi", ordinal, cudaGetErrorString(status));
    cudaDeviceGetAttribute(&watchdog, cudaDevAttrKernelExecTimeout, ordinal);
    card->ordinal = ordinal, card->has_desktop = watchdog;
    status = kernels_probe(&card->architecture);
    return status == cudaSuccess ||
           failure(err,
                   "this build's kernels do not load on the %s: %s. Update the driver, or build with "
                   "-DROTON_CUDA_ARCHITECTURES=%d%d",
                   own->name, cudaGetErrorString(status), own->major, own->minor);
}

int cuda_cards(int ordinals[MAX_CARDS])
{
    int count = 0, listed = 0;
    struct cudaDeviceProp card;
    if (!count_cards(&count, &(struct error){0}))
        return 0;
    for (int ordinal = 0; ordinal < count && listed < MAX_CARDS; ordinal++)
        if (cudaGetDeviceProperties(&card, ordinal) == cudaSuccess && card.major >= 8)
            ordinals[listed++] = ordinal;
    return listed;
}

static bool find_first(struct card *card, struct error *err)
{
    int ordinals[MAX_CARDS] = {0};
    cuda_cards(ordinals);
    return card_find(ordinals[0], card, err);
}

bool cuda_usable(struct error *err)
{
    struct card card;
    return find_first(&card, err);
}

bool card_has_hopper_kernels(const struct card *card)
{
    return card->properties.major == 9 && card->architecture == 90 && ROTON_HOPPER_KERNELS;
}

static bool has_path(const struct card *card, int path)
{
    return path == PORTABLE || path == INTEGER || card_has_hopper_kernels(card);
}

int cuda_kernel_names(const char **names, int capacity)
{
    struct card card;
    int count = 0;
    bool found = find_first(&card, &(struct error){0});
    for (int path = 0; found && path < (int)COUNT_OF(paths) && count < capacity; path++)
        if (has_path(&card, path))
            names[count++] = paths[path].name;
    return count;
}

/* GeForce cards, and the others of their generations, multiply bytes up to four times as fast as float16. */
static int default_path(const struct card *card)
{
    const struct cudaDeviceProp *own = &card->properties;
    bool favours_bytes = own->major == 8 ? own->minor != 0 : own->major >= 12;
    return favours_bytes ? INTEGER : card_has_hopper_kernels(card) ? HOPPER : PORTABLE;
}

const struct kernel_path *card_path(const struct card *card, const char *wanted, struct error *err)
{
    for (int path = 0; path < (int)COUNT_OF(paths); path++)
        if (has_path(card, path) && (wanted ? !strcasecmp(wanted, paths[path].name) : path == default_path(card)))
            return &paths[path];
    error_set(err, ERROR_INVALID, "the %s has no kernels named '%s'; choose %s", card->properties.name, wanted,
              card_has_hopper_kernels(card) ? "hopper, integer, portable or portable-integer" : "integer or portable");
    return NULL;
}
