/*
 * One read or write in the background, by the kernel's own asynchronous I/O. The C library's would
 * pass it to a thread, and the disk would stand still until that had been woken.
 * Where the system refuses such I/O, nothing starts, and the caller does the work itself.
 */
#ifndef SERVER_IO_DISK_QUEUE_H
#define SERVER_IO_DISK_QUEUE_H

#include <linux/aio_abi.h>
#include <stdbool.h>
#include <sys/types.h>

struct disk_request {
    int file;
    bool writes;
    void *buffer;
    size_t bytes;
    size_t offset;
};

/* Zero is empty. One thread at a time may call these. */
struct disk_queue {
    aio_context_t context; /* made at the first request, since closing one takes milliseconds */
};

/* False if the system refuses, as a sandbox may; nothing has then been started. */
bool disk_queue_start(struct disk_queue *queue, const struct disk_request *request);

/* For a request that was started. Returns how many bytes have moved, or minus an errno value. */
ssize_t disk_queue_await(struct disk_queue *queue);

void disk_queue_close(struct disk_queue *queue);

#endif
