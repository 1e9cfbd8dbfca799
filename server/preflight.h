/*
 * The checks of --print-config. They run the readers that a start would run on the options, the
 * token file and the certificate, so they fail with the same messages. They open no device, socket
 * or state directory and send nothing, so they can run beside a daemon that has the same options.
 */
#ifndef SERVER_PREFLIGHT_H
#define SERVER_PREFLIGHT_H

#include "server/config/options.h"

recurd_status preflight_check(const struct options *options, struct error *error);

#endif
