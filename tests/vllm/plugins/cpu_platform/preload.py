"""Imports what every engine on this platform needs, so that forks of this process start quickly."""

import gc

import vllm.v1.engine.core
import vllm.v1.worker.cpu_worker  # noqa: F401
from vllm.model_executor.models import registry

from . import prepare

prepare()

# vLLM inspects a model's class in a new process, only so that its imports cannot start CUDA.
registry._run_in_subprocess = lambda function: function()

gc.freeze()  # each pass of the collector over the modules would take a second
