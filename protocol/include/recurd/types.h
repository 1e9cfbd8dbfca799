/* The types that librecurd, the wire protocol and the daemon have in common. Values are stable. */
#ifndef RECURD_TYPES_H
#define RECURD_TYPES_H

typedef enum recurd_status {
    RECURD_OK = 0,
    RECURD_INVALID = 1,     /* an argument has the wrong shape, type or value */
    RECURD_UNSUPPORTED = 2, /* well formed, but this build or device cannot do it */
    RECURD_NO_MEMORY = 3,   /* an allocation failed */
    RECURD_DEVICE = 4,      /* the GPU or its driver failed */
    RECURD_TIMEOUT = 5,     /* no answer in time: the outcome is unknown */
} recurd_status;

typedef enum recurd_dtype {
    RECURD_F32 = 0,
    RECURD_F16 = 1,
    RECURD_BF16 = 2,
} recurd_dtype;

#endif
