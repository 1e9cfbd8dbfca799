"""Runs the recurrent layers of a transformers model on recurd.

    engine = recurd.transformers.use(model, client, name="qwen")
    reply = engine.turn("chat-17", whole_conversation, max_new_tokens=512, on_token=send)

The same in steps, and for batches:

    cache = engine.cache(["chat-17"])
    model.generate(whole_conversation, past_key_values=cache)
    cache.save()
"""

try:
    import torch  # noqa: F401
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"recurd.transformers needs {error.name}: pip install 'recurd[transformers]'",
        name=error.name,
    ) from error

from recurd.transformers._cache import Cache
from recurd.transformers._engine import Engine, use

__all__ = ["Cache", "Engine", "use"]
