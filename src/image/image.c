#include "image/image.h"

#include <limits.h>
#include <openssl/evp.h>
#include <stdlib.h>
#include <strings.h>

#include "base/alloc.h"
#include "image/format.h"

static const struct image_format *const formats[] = {&png_format, &jpeg_format, &webp_format, &gif_format};

static bool fail_as_damaged(const struct image_format *format, struct error *err)
{
    error_prefix(err, "is a damaged %s file", format->name);
    err->kind = ERROR_INVALID;
    return false;
}

static bool swaps_sides(int orientation)
{
    return orientation >= 5;
}

/* A client's word for the type is not used, since it is often wrong. */
static bool measure(struct image *image, struct error *err)
{
    struct str file = buffer_str(&image->file);
    for (size_t i = 0; i < COUNT_OF(formats) && !image->format; i++)
        image->format = formats[i]->recognises(file) ? formats[i] : NULL;
    if (!image->format)
        return failure_as(err, ERROR_INVALID, file.length ? "is no PNG, JPEG, WebP or GIF file" : "is empty");
    struct image_header header = {0};
    if (!image->format->measure(file, &header, err))
        return fail_as_damaged(image->format, err);
    if (header.width < 1 || header.height < 1)
        return failure_as(err, ERROR_INVALID, "has no pixels");
    if (MAX(header.width, header.height) > MAX_IMAGE_SIDE || header.width * header.height > MAX_IMAGE_PIXELS)
        return failure_as(err, ERROR_INVALID, "has %lld x %lld pixels, and the limit is %d in all and %d a side",
                          (long long)header.width, (long long)header.height, MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE);
    image->orientation = MAX(header.orientation, 1);
    image->width = (int)(swaps_sides(image->orientation) ? header.height : header.width);
    image->height = (int)(swaps_sides(image->orientation) ? header.width : header.height);
    return true;
}

/* The digest stands for the image in the prefix cache, which clients share, so it is one that they cannot forge. */
static struct image *take_file(struct buffer file, struct error *err)
{
    struct image *image = xcalloc(1, sizeof *image);
    image->file = file;
    image->references = 1;
    if (measure(image, err) && (EVP_Digest(file.data, file.length, image->digest, NULL, EVP_sha256(), NULL) ||
                                failure(err, "cannot be hashed: OpenSSL has no SHA-256")))
        return image;
    image_unref(image);
    return NULL;
}

struct image *image_new(struct str file, struct error *err)
{
    struct buffer copy = {0};
    buffer_append_str(&copy, file);
    return take_file(copy, err);
}

/* Takes either alphabet, with or without padding and line breaks. */
static bool decode_base64(struct str text, struct buffer *out)
{
    /* Tables, since an agent sends each image again with every turn, and branches on noise are slow. */
    static const unsigned char to_usual[256] = {['-'] = '-' ^ '+', ['_'] = '_' ^ '/'};
    static const bool is_skipped[256] = {['='] = true, ['\n'] = true, ['\r'] = true, [' '] = true};
    unsigned char *plain = xcalloc(text.length + 4, 1);
    size_t length = 0;
    for (size_t i = 0; i < text.length; i++) {
        unsigned char c = (unsigned char)text.data[i];
        plain[length] = c ^ to_usual[c];
        length += !is_skipped[c];
    }
    size_t padded = ROUND_UP(length, 4);
    memset(plain + length, 'A', padded - length);
    *out = (struct buffer){xcalloc(padded / 4 * 3 + 1, 1), length * 3 / 4, padded / 4 * 3 + 1};
    bool decoded = padded <= INT_MAX && EVP_DecodeBlock((unsigned char *)out->data, plain, (int)padded) >= 0;
    free(plain);
    return decoded;
}

struct image *image_from_base64(struct str text, struct error *err)
{
    const char *colon = memchr(text.data, ':', MIN(text.length, 16)), *comma = memchr(text.data, ',', text.length);
    bool data_url = colon && comma && !strncasecmp(text.data, "data:", strlen("data:"));
    struct buffer file = {0};
    if (colon && !data_url)
        error_set(err, ERROR_INVALID, "is a URL, and this server fetches nothing; send the image itself, in base64");
    else if (!decode_base64(str_slice(text, data_url ? (size_t)(comma + 1 - text.data) : 0, text.length), &file))
        error_set(err, ERROR_INVALID, "is not base64");
    else
        return take_file(file, err);
    buffer_free(&file);
    return NULL;
}

struct image *image_ref(struct image *image)
{
    image->references++;
    return image;
}

void image_unref(struct image *image)
{
    if (!image || --image->references)
        return;
    buffer_free(&image->file);
    free(image);
}

void image_write_data_url(const struct image *image, struct buffer *out)
{
    unsigned char *text = xcalloc(DIVIDE_UP(image->file.length, 3) * 4 + 1, 1);
    int length = EVP_EncodeBlock(text, (const unsigned char *)image->file.data, (int)image->file.length);
    buffer_printf(out, "data:%s;base64,", image->format->media_type);
    buffer_append(out, text, (size_t)length);
    free(text);
}

static void turn_upright(const uint8_t *rgba, int width, int height, int orientation, const struct picture *upright)
{
    static const struct {
        bool x, y; /* of the stored pixels */
    } reversed[] = {[2] = {1, 0}, [3] = {1, 1}, [4] = {0, 1}, [6] = {0, 1}, [7] = {1, 1}, [8] = {1, 0}};
    for (int row = 0; row < height; row++) {
        int y = reversed[orientation].y ? height - 1 - row : row;
        for (int column = 0; column < width; column++, rgba += 4) {
            int x = reversed[orientation].x ? width - 1 - column : column, alpha = rgba[3];
            uint8_t *to = swaps_sides(orientation) ? picture_at(upright, y, x) : picture_at(upright, x, y);
            for (int i = 0; i < 3; i++)
                to[i] = alpha == 255 ? rgba[i] : (uint8_t)((rgba[i] * alpha + 255 * (255 - alpha) + 127) / 255);
        }
    }
}

bool image_decode(const struct image *image, struct picture *picture, struct error *err)
{
    bool swaps = swaps_sides(image->orientation);
    int width = swaps ? image->height : image->width, height = swaps ? image->width : image->height;
    uint8_t *rgba = xcalloc((size_t)width * (size_t)height, 4);
    bool decoded = image->format->decode(buffer_str(&image->file), width, height, rgba, err);
    if (decoded) {
        *picture = picture_new(image->width, image->height);
        turn_upright(rgba, width, height, image->orientation, picture);
    }
    free(rgba);
    return decoded || fail_as_damaged(image->format, err);
}
