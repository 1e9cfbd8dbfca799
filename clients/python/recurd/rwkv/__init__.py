"""Runs an RWKV-6 or RWKV-7 checkpoint, with all of its state in the daemon.

    rwkv = recurd.rwkv.load("RWKV-x070-World-0.1B.pth", client)
    reply = rwkv.turn("chat-17", whole_conversation, 256, on_token=send)

Or token by token:

    seq = rwkv.open("chat-17")  # or rwkv.import_state("chat-17", "tuned-state.pth")
    logits = rwkv.forward(seq, [510, 1563])
"""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "recurd.rwkv needs PyTorch: pip install torch", name="torch"
    ) from error

from recurd.rwkv._engine import Engine, load

__all__ = ["Engine", "load"]
