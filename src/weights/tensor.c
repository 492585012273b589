#include "weights/tensor.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"

bool tensor_measure(struct tensor *tensor, struct error *err)
{
    const struct tensor_type *type = tensor->type;
    int64_t values = 1, bytes = 0;
    bool overflows = false;
    for (int i = 0; i < tensor->dimensions; i++)
        overflows |= tensor->shape[i] < 0 || __builtin_mul_overflow(values, tensor->shape[i], &values);
    if (type->block_values)
        overflows |= __builtin_mul_overflow(values / type->block_values, (int64_t)type->block_bytes, &bytes);
    if (overflows)
        return failure(err, "tensor %s has an impossible shape", tensor->name);
    int64_t columns = tensor->dimensions ? tensor->shape[tensor->dimensions - 1] : 1;
    if (type->block_values && columns % type->block_values)
        return failure(err, "tensor %s has rows of %lld values, but %s stores blocks of %d", tensor->name,
                       (long long)columns, type->name, type->block_values);
    tensor->size = (size_t)bytes;
    return true;
}

void tensor_list_add(struct tensor_list *list, struct tensor tensor)
{
    list->items = xgrow(list->items, &list->capacity, list->count + 1, sizeof tensor);
    list->items[list->count++] = tensor;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(((const struct tensor *)a)->name, ((const struct tensor *)b)->name);
}

bool tensor_list_sort(struct tensor_list *list, struct error *err)
{
    if (list->count)
        qsort(list->items, list->count, sizeof *list->items, compare_names);
    for (size_t i = 1; i < list->count; i++)
        if (!compare_names(&list->items[i - 1], &list->items[i]))
            return failure(err, "tensor %s appears twice", list->items[i].name);
    return true;
}

const struct tensor *tensor_list_find(const struct tensor_list *list, const char *name)
{
    struct tensor wanted = {.name = (char *)name};
    return list->count ? bsearch(&wanted, list->items, list->count, sizeof wanted, compare_names) : NULL;
}

void tensor_list_free(struct tensor_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        free(list->items[i].name);
    free(list->items);
    *list = (struct tensor_list){0};
}

bool refuse_placeholder(const char *path, const struct mapped_file *file, struct error *err)
{
    struct str start = {(const char *)file->data, file->size};
    if (!file->size)
        return failure(err, "%s is empty. Download it again", path);
    if (str_starts_with(start, STR("version https://git-lfs")))
        return failure(err, "%s is a Git LFS pointer, not the model; run `git lfs pull`", path);
    if (str_starts_with(start, STR("<!doctype")) || str_starts_with(start, STR("<!DOCTYPE")))
        return failure(err, "%s is a web page, not the model; download it with `roton pull`", path);
    return true;
}
