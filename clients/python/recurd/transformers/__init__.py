"""Runs the recurrent layers of a transformers model on recurd.

engine = recurd.transformers.use(model, client, name="qwen")
cache = engine.cache(["chat-17"])
model.generate(ids, past_key_values=cache)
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
