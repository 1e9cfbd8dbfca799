"""Runs a private daemon, and cleans up after it however its owner ends.

    python _supervisor.py OWNER_PID FOLDER PROGRAM [ARGUMENT]...

The kernel can signal a child when its parent dies, but it means the thread that started it, which
in the owner may end at any time. So this process, with its one thread, stands between the two.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys

_PR_SET_PDEATHSIG = 1
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_WATCHED = {*_STOP_SIGNALS, signal.SIGCHLD}
_OWNER_CHECK_S = 0.2
_GRACE_S = 5
_SAVING_GRACE_S = 600  # with a state folder, a stop first saves every sequence


def _tie_to_supervisor() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.write(1, b"%d\n" % os.getpid())


def _supervise(owner: int, command: list[str]) -> int:
    daemon = subprocess.Popen(command, preexec_fn=_tie_to_supervisor)
    os.close(1)  # so that the owner sees the end of the output when the daemon ends
    while daemon.poll() is None and os.getppid() == owner:
        received = signal.sigtimedwait(_WATCHED, _OWNER_CHECK_S)
        if received and received.si_signo in _STOP_SIGNALS:
            break
    daemon.terminate()
    daemon.send_signal(signal.SIGCONT)
    saves = any(word.startswith(("--state-dir=", "--store=", "--config=")) for word in command)
    try:
        return daemon.wait(_SAVING_GRACE_S if saves else _GRACE_S)
    except subprocess.TimeoutExpired:
        daemon.kill()
        return daemon.wait()


def main(owner: str, folder: str, *command: str) -> int:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, _WATCHED)
    try:
        status = _supervise(int(owner), list(command))
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 1
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
