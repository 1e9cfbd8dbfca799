"""Autograd through recurd.ops. test_gradients.c holds the kernels to their bounds."""

import itertools

import pytest
from operators import MAIN, OPS, PARAMETERS, STEPS, make_inputs, options, reference, rows
from support import as_float64, assert_same

import recurd

torch = pytest.importorskip("torch")

FUNCTIONS = [(op, kind) for op in OPS for kind in ("chunk", "fused_recurrent")]
STARTS = [0, 1, 1, 20, 30]


def leaves(op, device, dtype="float32", tokens=30, batch=1, sequences=None):
    def convert(name, array):
        tensor = torch.from_numpy(array).to(device, getattr(torch, dtype) if name in MAIN else None)
        return tensor if name in PARAMETERS else tensor.unflatten(0, (batch, -1))

    given = {name: convert(name, array) for name, array in make_inputs(op, tokens).items()}
    given["initial_state"] = noise((sequences or batch, 4, 16, 24), device)
    return {name: each.requires_grad_() for name, each in given.items()}


def noise(shape, device, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def call(op, given, kind="chunk", **keywords):
    if (op, kind) == ("gla", "fused_recurrent"):
        given = {"gk" if name == "g" else name: x for name, x in given.items()}
    scale = {"scale": 0.25} if op == "rwkv7" else {}
    function = getattr(recurd.ops, f"{kind}_{op}")
    return function(**given, **options(op), **scale, output_final_state=True, **keywords)


def weights_of(results):
    return [noise(each.shape, each.device, seed=1).to(each.dtype) for each in results]


def gradients(results, given, weights=None):
    found = torch.autograd.grad(results, list(given.values()), weights or weights_of(results))
    return dict(zip(given, found, strict=True))


def assert_near(got, want, bound=1e-4):
    for name, each in want.items():
        assert got[name].dtype == each.dtype
        assert (got[name] - each).float().norm() <= bound * each.float().norm(), name


@pytest.mark.parametrize(("op", "kind"), FUNCTIONS)
def test_gradients_are_the_slopes_of_the_float64_recurrence(op, kind, device):
    given = leaves(op, device, sequences=4)
    results = call(op, given, kind, cu_seqlens=torch.tensor(STARTS, device=device))
    d_output, d_final = map(as_float64, weights_of(results))

    def loss(x):
        tokens = {name: each if name in PARAMETERS else each[0] for name, each in x.items()}
        del tokens["initial_state"]
        total = 0
        for i, (start, end) in enumerate(itertools.pairwise(STARTS)):
            o, state = reference(op, rows(op, tokens, start, end), x["initial_state"][i])
            total += (o * d_output[0, start:end]).sum() + (state * d_final[i]).sum()
        return total

    at = {name: as_float64(each.detach()) for name, each in given.items()}
    for name, gradient in gradients(results, given).items():
        step = 1e-6 * as_float64(noise(gradient.shape, "cpu", seed=2))
        rise = loss(at | {name: at[name] + step}) - loss(at | {name: at[name] - step})
        terms = as_float64(gradient) * step
        assert abs(rise / 2 - terms.sum()) <= 1e-4 * (terms**2).sum() ** 0.5, name


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("op", OPS)
def test_16_bit_inputs_get_gradients_of_their_type(op, dtype, device):
    given = leaves(op, device, dtype, tokens=200, batch=2)
    wide = {name: each.float() for name, each in given.items()}
    want = gradients(call(op, wide), given)
    assert_near(gradients(call(op, given), given), want, 0.02)


@pytest.mark.parametrize("used", [0, 1])
def test_either_result_alone_has_gradients(used, device):
    given = leaves("kda", device, batch=2)
    results = call("kda", given)
    weights = [each * (i == used) for i, each in enumerate(weights_of(results))]
    want = gradients(call("kda", given), given, weights)
    assert_near(gradients([results[used]], given), want, 0)


def test_states_of_another_type_and_layout_get_their_gradient(device):
    given = leaves("gated_delta_rule", device, batch=2)
    given["initial_state"] = given["initial_state"].detach().bfloat16().requires_grad_()
    flipped = given | {"initial_state": given["initial_state"].mT}
    o, final = call("gated_delta_rule", flipped, state_v_first=True)
    assert_near(gradients((o, final.mT), given), gradients(call("gated_delta_rule", given), given))


def test_tokens_of_no_sequence_have_zero_gradients(device):
    given = leaves("gated_delta_product", device)
    results = call("gated_delta_product", given, cu_seqlens=torch.tensor([0, 20], device=device))
    found = gradients(results, given)
    for name, per_token in {"q": 1, "g": 1, "k": STEPS, "v": STEPS, "beta": STEPS}.items():
        assert found[name][:, : 20 * per_token].all()
        assert not found[name][:, 20 * per_token :].any()


def test_without_tokens_a_state_s_gradient_passes_through(device):
    given = leaves("mamba2", device, tokens=0, batch=1)
    results = call("mamba2", given)
    found = gradients(results, given)
    assert_same(found["initial_state"], weights_of(results)[1])
    assert not found["A"].any()


def test_reverse_is_the_same_as_flipping_the_tokens(device):
    given = leaves("gla", device)
    flipped = {name: x if name == "initial_state" else x.flip(1) for name, x in given.items()}
    o, final = call("gla", flipped)
    got = gradients(call("gla", given, "fused_recurrent", reverse=True), given)
    assert_near(got, gradients((o.flip(1), final), given))


def test_rwkv7_s_key_update_has_the_same_gradients_fused_and_alone(device):
    given = leaves("rwkv7", device)
    given["kk"], given["ka"] = given.pop("b"), noise((1, 1, 32), device).requires_grad_()
    kk, rate = given["kk"], given["a"]
    k = recurd.ops.fused_k_rwkv7(given["k"], rate, given["ka"])
    apart = {name: given[name] for name in ("r", "w", "v", "initial_state")}
    want = gradients(call("rwkv7", apart | {"k": k, "a": -kk, "b": kk * rate}), given)
    assert_near(gradients(call("rwkv7", given, b=None), given), want)


def test_mamba_ssm_s_resets_cut_the_gradients_as_packing_does(device):
    given = leaves("mamba2", device)
    del given["initial_state"]
    seq_idx = (torch.arange(30, device=device) >= 12).int()[None]
    y = recurd.ops.mamba_chunk_scan_combined(
        **given, chunk_size=64, seq_idx=seq_idx, dt_softplus=True
    )
    want = call("mamba2", given, cu_seqlens=torch.tensor([0, 12, 30], device=device))[:1]
    assert_near(gradients([y], given), gradients(want, given))


@pytest.mark.parametrize("form", ["fused_chunk", "parallel"])
def test_the_other_forms_of_simple_gla(form, device):
    given = leaves("simple_gla", device)
    del given["initial_state"]
    o, _ = getattr(recurd.ops, f"{form}_simple_gla")(**given)
    assert_near(gradients([o], given), gradients(call("simple_gla", given)[:1], given))


def test_chunk_states_and_gradients_have_no_gradients(device):
    given = leaves("gla", device)
    o, _, h = call("gla", given, output_h=True)
    assert not h.requires_grad
    (first,) = torch.autograd.grad(o.sum(), given["q"], create_graph=True)
    with pytest.raises(recurd.UnsupportedError, match="no gradients of their own"):
        first.sum().backward()


@pytest.mark.parametrize("op", ["gated_delta_rule", "mamba2"])
def test_a_compiled_call_has_the_same_gradients_at_any_length(op, device):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: call(op, x), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for tokens in (30, 70):
        given = leaves(op, device, tokens=tokens, batch=2)
        assert_near(gradients(compiled(given), given), gradients(call(op, given), given), 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant, device):
    from torch.utils.checkpoint import checkpoint

    def run(*tensors):
        return call("rwkv6", dict(zip(given, tensors, strict=True)))

    given = leaves("rwkv6", device)
    results = checkpoint(run, *given.values(), use_reentrant=reentrant)
    torch.autograd.backward(results, weights_of(results))
    got = {name: each.grad for name, each in given.items()}
    assert_near(got, gradients(call("rwkv6", given), given), 0)


@pytest.mark.parametrize("op", OPS)
def test_a_cuda_graph_replays_both_passes_with_other_lengths(op, gpu):
    given = leaves(op, gpu, "bfloat16", tokens=200, sequences=2)
    cu_seqlens, graph = torch.tensor([0, 100, 200], device=gpu), torch.cuda.CUDAGraph()
    with torch.no_grad():
        weights = weights_of(call(op, given, cu_seqlens=cu_seqlens))
    with torch.cuda.graph(graph):
        replayed = gradients(call(op, given, cu_seqlens=cu_seqlens), given, weights)
    cu_seqlens[1] = 3
    graph.replay()
    fresh = {name: each.detach().requires_grad_() for name, each in given.items()}
    assert_near(replayed, gradients(call(op, fresh, cu_seqlens=cu_seqlens), fresh), 0)
