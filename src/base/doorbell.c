#include "base/doorbell.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

struct doorbell doorbell_open(void)
{
    int ends[2];
    if (pipe(ends) != 0)
        return (struct doorbell){-1, -1};
    for (int i = 0; i < 2; i++) {
        fcntl(ends[i], F_SETFD, FD_CLOEXEC);
        fcntl(ends[i], F_SETFL, O_NONBLOCK);
    }
    return (struct doorbell){ends[0], ends[1]};
}

void doorbell_close(struct doorbell bell)
{
    close(bell.heard);
    close(bell.rung);
}

void doorbell_ring(struct doorbell bell)
{
    int outer = errno;
    if (write(bell.rung, "", 1) < 0) /* a full pipe has rung already */
        errno = outer;
}

bool doorbell_await(struct doorbell bell, int milliseconds)
{
    while (poll(&(struct pollfd){.fd = bell.heard, .events = POLLIN}, 1, milliseconds) < 0 && errno == EINTR)
        continue;
    bool rang = false;
    for (char rings[64]; read(bell.heard, rings, sizeof rings) > 0;)
        rang = true;
    return rang;
}
