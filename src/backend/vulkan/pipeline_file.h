/* A driver's compiled pipelines on disk, as FOLDER/pipelines/KEY. A file is a version, a checksum and the driver's
 * bytes. Drivers trust those, so a file that fails the checksum is as good as missing. */
#pragma once

#include "base/buffer.h"
#include "base/hash.h"

bool pipeline_file_read(const char *folder, struct hash key, struct buffer *bytes);

/* It also removes files that no start has read for a month. A failure costs only time, so it is a warning. */
void pipeline_file_write(const char *folder, struct hash key, struct str bytes);
