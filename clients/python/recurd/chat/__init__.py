"""A terminal chat whose conversations outlive it: `python -m recurd.chat MODEL`."""
