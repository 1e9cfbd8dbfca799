"""Reaches the parts of vLLM that its interface for connectors leaves out.

That interface cannot end a prefill chunk, read the weights, or call the workers between steps. The
plug-in accepts one release of vLLM, so it can rely on private names. Only objects of an engine that
has the connector are changed, never a class.
"""

import functools
import traceback
from collections.abc import Callable
from typing import Any


def caller(kind: type) -> Any:
    """The nearest object of that class whose method is on the stack."""
    for frame, _ in traceback.walk_stack(None):
        if isinstance(found := frame.f_locals.get("self"), kind):
            return found
    raise RuntimeError(f"the connector was not called by vLLM's {kind.__name__}")


def wrap(owner: Any, method: str, wrapper: Callable[..., Any]) -> None:
    """From now on, `owner.method(...)` calls `wrapper(original, ...)`."""
    setattr(owner, method, functools.partial(wrapper, getattr(owner, method)))
