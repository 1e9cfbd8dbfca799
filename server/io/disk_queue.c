#include "server/io/disk_queue.h"

#include <errno.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

bool disk_queue_start(struct disk_queue *queue, const struct disk_request *request)
{
    struct iocb block = {.aio_lio_opcode = request->writes ? IOCB_CMD_PWRITE : IOCB_CMD_PREAD,
                         .aio_fildes = (uint32_t)request->file,
                         .aio_buf = (uintptr_t)request->buffer,
                         .aio_nbytes = request->bytes,
                         .aio_offset = (int64_t)request->offset};
    struct iocb *blocks[] = {&block};
    if (!queue->context && syscall(SYS_io_setup, 1L, &queue->context) != 0)
        return false;
    return syscall(SYS_io_submit, queue->context, 1L, blocks) == 1;
}

ssize_t disk_queue_await(struct disk_queue *queue)
{
    struct io_event event = {0};
    long count = 0;
    do
        count = syscall(SYS_io_getevents, queue->context, 1L, 1L, &event, NULL);
    while (count == 0 || (count < 0 && errno == EINTR));
    if (count == 1)
        return (ssize_t)event.res;
    const int failure = errno;
    disk_queue_close(queue); /* which waits until the disk has let go of the buffer */
    return -failure;
}

void disk_queue_close(struct disk_queue *queue)
{
    if (queue->context)
        syscall(SYS_io_destroy, queue->context);
    queue->context = 0;
}
