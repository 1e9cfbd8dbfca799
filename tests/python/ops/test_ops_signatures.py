"""recurd.ops against flash-linear-attention's source. Importing it would need Triton."""

import ast
import importlib.metadata
import inspect

import pytest

import recurd

pytest.importorskip("torch")

OWN = {"fused_recurrent_gated_delta_product", *recurd.ops.mamba2.__all__, *recurd.ops.pool.__all__}
FUNCTIONS = sorted({getattr(recurd.ops, name).__name__ for name in recurd.ops.__all__} - OWN)


def their_parameters(module, name):
    """The name and default of each, in order."""
    distribution = importlib.metadata.distribution("fla-core")
    assert distribution.version == "0.6.2"
    (arguments,) = [
        node.args
        for path in distribution.locate_file(f"fla/ops/{module}").glob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef) and node.name == name
    ]
    assert not arguments.kwonlyargs
    defaults = [ast.literal_eval(default) for default in arguments.defaults]
    required = [inspect.Parameter.empty] * (len(arguments.args) - len(defaults))
    return list(zip([each.arg for each in arguments.args], required + defaults, strict=True))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_signature_is_flash_linear_attention_s(name):
    function = getattr(recurd.ops, name)
    parameters = inspect.signature(function).parameters.values()
    ours = [
        (each.name, each.default) for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD
    ]
    assert ours == their_parameters(function.__module__.rpartition(".")[2], name)
