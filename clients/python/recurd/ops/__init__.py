"""recurd's kernels with no daemon, under flash-linear-attention's names and signatures.

`advance` runs them in place on an engine's own pool of states.
All take PyTorch tensors, on a GPU or the CPU. All but those on a pool work with autograd.
"""

# ruff: noqa: F403 - each module lists what it exports

import inspect
import typing

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "recurd.ops needs PyTorch: pip install torch", name="torch"
    ) from error

from recurd.ops.gated_delta_product import *
from recurd.ops.gated_delta_rule import *
from recurd.ops.gla import *
from recurd.ops.kda import *
from recurd.ops.mamba2 import *
from recurd.ops.pool import *
from recurd.ops.rwkv6 import *
from recurd.ops.rwkv7 import *
from recurd.ops.simple_gla import *

if not typing.TYPE_CHECKING:  # a type checker follows the modules' own lists
    __all__ = [name for name, value in dict(vars()).items() if inspect.isfunction(value)]
