"""A client written from the protocol reference alone, with pynng and msgpack and none of recurd.

    python bare_protocol.py ipc:///path/to/recurd.sock

It stores one value under one key in a sequence's state, and reads it back in a later request.
"""

import math
import secrets
import struct
import sys
from typing import Any

import msgpack
import pynng

SIZE = 4  # of keys and values alike
LAYER = {
    "op": "gated_delta_rule",
    "key_heads": 1,
    "value_heads": 1,
    "key_dim": SIZE,
    "value_dim": SIZE,
}


def ask(socket: pynng.Req0, command: str, **fields: object) -> dict[str, Any]:
    socket.send(msgpack.packb({"command": command, **fields}))
    reply: dict[str, Any] = msgpack.unpackb(socket.recv())
    if reply["status"] != "ok":
        sys.exit(f"{command}: {reply['status']}: {reply['message']}")
    return reply


def token(values: list[float]) -> dict[str, object]:
    """A tensor of one token and one head."""
    return {"dtype": "fp32", "shape": [1, 1, SIZE], "data": struct.pack(f"<{SIZE}f", *values)}


def advance(socket: pynng.Req0, claim: dict[str, object], **inputs: list[float]) -> list[float]:
    """Takes one step, and moves the claim on to where the daemon says the layer now stands."""
    entry = {
        "model": "bare",
        "layer": 0,
        "sequences": [claim],
        "inputs": {name: token(values) for name, values in inputs.items()},
        "options": {"scale": 1},
    }
    reply = ask(socket, "advance", advances=[entry])
    claim["changes"] = reply["results"][0]["sequences"][0]["changes"]
    return list(struct.unpack(f"<{SIZE}f", reply["outputs"][0]["data"]))


def main(url: str) -> None:
    with pynng.Req0(resend_time=-1, send_timeout=30_000, recv_timeout=30_000) as socket:
        socket.dial(url, block=True)
        ask(socket, "hello", version=1)
        ask(socket, "define", model="bare", layers=[LAYER])
        id = f"bare-{secrets.token_hex(8)}"
        opened = ask(socket, "open", model="bare", id=id, mode="new")
        claim = {"id": id, "epoch": opened["epoch"], "changes": opened["layers"][0]["changes"]}

        key, value, nothing = [0.0, 1.0, 0.0, 0.0], [2.0, 3.0, 5.0, 7.0], [0.0] * SIZE
        advance(socket, claim, q=nothing, k=key, v=value)
        recalled = advance(socket, claim, q=key, k=nothing, v=nothing)
        ask(socket, "delete", id=id)

    print("stored", value, "and recalled", recalled)
    if not all(map(math.isclose, recalled, value)):
        sys.exit("they differ")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
