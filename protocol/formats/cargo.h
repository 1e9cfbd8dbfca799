/*
 * A checkpoint's attachments: as the wire describes them, and as a state file holds them. Names,
 * types and shapes that do not fit together are RECURD_INVALID.
 */
#ifndef PROTOCOL_FORMATS_CARGO_H
#define PROTOCOL_FORMATS_CARGO_H

#include "protocol/formats/safetensors.h"
#include "protocol/wire/command.h"

/*
 * Checks the specs, and that they add up to the `bytes` of the payload. `*entries` receives one
 * allocation, to free(), with an entry for each and its own copy of the names. Their data lies in
 * `payload`, unless that is NULL; their offsets are set either way.
 */
recurd_status cargo_read_specs(const struct wire_list *specs, const void *payload, size_t bytes,
                               struct safetensors_entry **entries, struct error *error);

/* The other way. The spec points into the entry. */
struct attachment_spec cargo_spec(const struct safetensors_entry *entry);

/* That token ids are whole int32_t, and, unless it is negative, as many as `position`. */
recurd_status cargo_check_tokens(struct wire_bytes tokens, int64_t position, struct error *error);

#endif
