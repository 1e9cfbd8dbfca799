"""Tests of recurd inside the real vLLM. A start is costly, so each engine answers many tests."""

import functools
import sys

import pytest
import vllm_settings  # noqa: F401

pytest.register_assert_rewrite("connecting")

# Where it is installed, transformers would give its Triton kernels the reference's CPU tensors.
sys.modules["fla"] = None


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Returns the folder of a family's tiny model, which is made once."""
    import tiny_models

    @functools.cache
    def make(family="qwen3_5_text", **changes):
        return tiny_models.make(tmp_path_factory.mktemp(family), family, **changes)

    return make
