/* Tells systemd how the daemon is doing, as sd_notify(3) does. Without NOTIFY_SOCKET, nothing. */
#ifndef SERVER_OBSERVE_SUPERVISOR_H
#define SERVER_OBSERVE_SUPERVISOR_H

/* Never waits. `state` is lines such as "READY=1". */
void supervisor_tell(const char *state);

#endif
