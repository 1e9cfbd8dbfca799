/* The types that librecurd, the wire protocol and the daemon have in common. Values are stable. */
#ifndef RECURD_TYPES_H
#define RECURD_TYPES_H

typedef enum recurd_status {
    RECURD_OK = 0,
    RECURD_INVALID = 1,          /* an argument has the wrong shape, type or value */
    RECURD_UNSUPPORTED = 2,      /* well formed, but this build or device cannot do it */
    RECURD_NO_MEMORY = 3,        /* an allocation failed */
    RECURD_DEVICE = 4,           /* the GPU or its driver failed */
    RECURD_TIMEOUT = 5,          /* no answer in time: the outcome is unknown */
    RECURD_NOT_FOUND = 6,        /* there is no such model or sequence */
    RECURD_CONFLICT = 7,         /* the name is taken by something different, or is in use */
    RECURD_STALE = 8,            /* the sequence is not where the caller believes it to be */
    RECURD_ALREADY_APPLIED = 9,  /* a repeat of a request whose reply was too large to keep */
    RECURD_FULL = 10,            /* no room for another sequence or model */
    RECURD_NON_FINITE = 11,      /* an input or an output holds an infinity or a NaN */
    RECURD_POISONED = 12,        /* a state turned non-finite; replace it or delete the sequence */
    RECURD_TOO_LARGE = 13,       /* past one of the announced limits */
    RECURD_MALFORMED = 14,       /* the bytes are not a message of this protocol */
    RECURD_BUSY = 15,            /* overloaded, or too much in flight: nothing was done */
    RECURD_UNAVAILABLE = 16,     /* no daemon is listening, or it is stopping: nothing was done */
    RECURD_DISCONNECTED = 17,    /* the connection broke under a request: the outcome is unknown */
    RECURD_FORKED = 18,          /* librecurd was in use before this process was forked */
    RECURD_UNKNOWN_FAILURE = 19, /* a newer daemon sent a status that this library lacks */
    RECURD_LEASED = 20,          /* an attached caller holds the sequence */
    RECURD_LOST = 21,      /* a lease's holder ended; replace the state or delete the sequence */
    RECURD_NOT_READY = 22, /* the stream did not finish the inputs in time: nothing was done */
    RECURD_NOT_WHOLE = 23, /* the layers' positions differ, or a draft is pending */
    RECURD_STORAGE = 24,   /* the disk or the store failed, or the daemon has none */
    RECURD_DAMAGED = 25,   /* a state file is cut short, or does not match its checksums */
    RECURD_DENIED = 26,    /* the token is missing or wrong, or the caller lacks the right */
    RECURD_EXPIRED = 27,   /* the request's deadline passed before its turn: nothing was done */
    RECURD_CANCELLED = 28, /* the caller cancelled the transfer */
} recurd_status;

typedef enum recurd_dtype {
    RECURD_F32 = 0,
    RECURD_F16 = 1,
    RECURD_BF16 = 2,
} recurd_dtype;

#endif
