"""What the plug-in refuses, and the settings under which it steps back."""

import multiprocessing
import os

import engines
import pytest
import tiny_models
from engines import Engine
from vllm_settings import OPTIONS

KERNELS = {"additional_config": {"recurd_kernels": True}}
CONNECTOR = {"kv_transfer_config": {"kv_connector": "RecurdConnector", "kv_role": "kv_both"}}


def _configure(folder, options, release, environment):
    import vllm
    from vllm.config import KVTransferConfig

    vllm.__version__ = release or vllm.__version__
    os.environ |= environment
    if "kv_transfer_config" in options:
        options["kv_transfer_config"] = KVTransferConfig(**options["kv_transfer_config"])
    vllm.EngineArgs(str(folder), **OPTIONS | options).create_engine_config()


@pytest.fixture
def configure(model_folder):
    """Builds an engine's config in a new process, and loads no model."""

    def run(options, release=None, **environment):
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            pool.apply(_configure, (model_folder(), options, release, environment))

    return run


@pytest.mark.parametrize(
    ("options", "flag"), [(KERNELS, "recurd_kernels"), (CONNECTOR, "RecurdConnector")]
)
def test_another_release_is_refused(configure, options, flag):
    with pytest.raises(NotImplementedError, match=f"{flag} needs vLLM 0.36.0, .* is vLLM 0.37.1"):
        configure(options, release="0.37.1")


def test_another_release_starts_without_a_flag(configure):
    configure({"additional_config": {"recurd_kernels": False}}, release="0.37.1")


def test_a_build_for_another_cuda_is_the_same_release(configure):
    configure(KERNELS, release="0.36.0+cu129")


def test_replayssm_is_refused(configure):
    with pytest.raises(NotImplementedError, match="cannot go with --use-replayssm"):
        configure(KERNELS | {"use_replayssm": True})


def test_batch_invariance_is_refused(configure):
    with pytest.raises(NotImplementedError, match="cannot go with VLLM_BATCH_INVARIANT"):
        configure(KERNELS, VLLM_BATCH_INVARIANT="1")


def test_a_flag_in_quotes_is_refused(configure):
    with pytest.raises(
        NotImplementedError, match="recurd_kernels is 'false', but must be true or false"
    ):
        configure({"additional_config": {"recurd_kernels": "false"}})


def test_a_layer_that_recurd_cannot_take_keeps_its_kernels(model_folder):
    folder, prompt = model_folder("mamba2", state_size=512), tiny_models.prompt(5)
    with Engine(folder, **KERNELS) as engine:
        [logged] = engine.call(engines.log)
        [reply] = engine.generate([prompt], 2)
    assert "2 MambaMixer2 layers keep vLLM's kernels" in logged and "512" in logged
    expected = tiny_models.reference_logprobs(folder, prompt, reply.tokens)
    assert reply.logprobs == pytest.approx(expected, abs=0.1)


def _shapes_of_states(llm):
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context
    return [tuple(part.shape[1:]) for part in layers["model.layers.0.linear_attn"].kv_cache]


def test_another_connector_gets_pages_without_rings(model_folder):
    other = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}
    with Engine(model_folder(), **KERNELS, kv_transfer_config=other) as engine:
        [logged] = engine.call(engines.log)
        shapes = engine.call(_shapes_of_states)
    assert "without deferred writes: DecodeBenchConnector" in logged
    assert shapes == [(3, 128), (2, 32, 32)]
