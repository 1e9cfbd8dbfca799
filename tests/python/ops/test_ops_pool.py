"""recurd.ops.advance and fold, in place on pools that are laid out as vLLM's and SGLang's are."""

import dataclasses
import gc
import itertools

import numpy as np
import pytest
import torch
from operators import (
    MAIN,
    OPS,
    STEPS,
    make_inputs,
    make_layer,
    options,
    reference,
    rows,
    silu,
)
from support import as_float64, assert_close, assert_same

import recurd

RULE = "gated_delta_rule"
SLOTS, WIDTH, NULL = 14, 4, 0
LAYOUTS = pytest.mark.parametrize("v_first", [False, True], ids=["kv", "vk"])


def packed_names(op):
    return ("x", "B", "C") if op == "mamba2" else ("r" if "rwkv" in op else "q", "k", "v")


class Engine:
    """Pages of a window, a state, a ring and a gap, beside what float64 has for each slot."""

    def __init__(
        self,
        op,
        device,
        *,
        v_first=True,
        dtype="float32",
        state_type="float32",
        conv=False,
        drafts=0,
        by_channel=False,
        rings=False,
    ):
        self.op, self.device, self.dtype, self.v_first = op, device, dtype, v_first
        self.bound = dtype if state_type == "float32" else "bfloat16"
        self.layer = make_layer(op, conv_width=WIDTH * conv, state_type=state_type)
        self.channels = 32 + (STEPS if op == "gated_delta_product" else 1) * (32 + 96)
        self.seeds, random = itertools.count(), np.random.default_rng(1)
        window_rows, ring_bytes = WIDTH - 1 + drafts, recurd.ops.ring_bytes(self.layer, device)
        sizes = [window_rows * self.channels * 4, 4 * 16 * 24 * 4, ring_bytes + 16, 48]
        self.pages = torch.full((SLOTS, sum(sizes)), 255, dtype=torch.uint8, device=device)
        window, state, ring, _ = self.pages.split(sizes, dim=1)

        sides = (24, 16) if v_first else (16, 24)
        self.states = state.view(getattr(torch, state_type))[:, : 4 * 16 * 24].unflatten(
            1, (4, *sides)
        )
        self.states.copy_(torch.from_numpy(random.standard_normal(self.states.shape)))
        self.pool = {"state_v_first": v_first, "null_index": NULL}
        self.weights = {}
        self.want = {slot: (self.state(slot), None) for slot in range(SLOTS)}
        if rings:
            self.pool["rings"] = ring.zero_()
        if conv:
            window = window.view(getattr(torch, dtype))[:, : window_rows * self.channels]
            window = (
                window.unflatten(1, (-1, window_rows)).mT
                if by_channel
                else window.unflatten(1, (window_rows, -1))
            )
            self.pool["conv_states"] = window.copy_(
                torch.from_numpy(random.standard_normal(window.shape)) / 4
            )
            shapes = {"conv_weight": (self.channels, 1, WIDTH), "conv_bias": (self.channels,)}
            self.weights = {
                name: np.float32(random.standard_normal(shape) / 4)
                for name, shape in shapes.items()
            }
            self.want = {slot: (self.state(slot), self.window(slot)) for slot in range(SLOTS)}

    def state(self, slot):
        return as_float64(self.states[slot].mT if self.v_first else self.states[slot]).copy()

    def window(self, slot):
        return as_float64(self.pool["conv_states"][slot, : WIDTH - 1]).copy()

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def inputs(self, tokens):
        """The call's keywords, and the same values for the reference."""
        drawn = make_inputs(self.op, tokens, next(self.seeds)) | self.weights
        given = {
            name: torch.from_numpy(x).to(
                self.device, getattr(torch, self.dtype) if name in MAIN else None
            )
            for name, x in drawn.items()
        }
        plain = {name: as_float64(x) for name, x in given.items() if name not in self.weights}
        if self.weights:
            parts = [given.pop(name).reshape(tokens, -1) for name in packed_names(self.op)]
            given["xBC" if self.op == "mamba2" else "mixed_qkv"] = torch.cat(parts, dim=1)
        return given | options(self.op) | ({} if self.op == "mamba2" else {"scale": 0.25}), plain

    def follow(self, start, inputs, first, end):
        """The output, and the state and window after those tokens."""
        (state, window), part = start, rows(self.op, inputs, first, end)
        if self.weights and end > first:
            raw = [part[name].reshape(end - first, -1) for name in packed_names(self.op)]
            history = np.concatenate([window, np.concatenate(raw, axis=1)])
            taps = np.lib.stride_tricks.sliding_window_view(history, WIDTH, axis=0)
            mixed = silu(
                (taps * self.weights["conv_weight"][:, 0]).sum(-1) + self.weights["conv_bias"]
            )
            mixed = as_float64(torch.from_numpy(mixed).to(getattr(torch, self.dtype)))
            cuts = np.cumsum([each.shape[1] for each in raw])[:-1]
            for name, values in zip(
                packed_names(self.op), np.split(mixed, cuts, axis=1), strict=True
            ):
                part[name] = values.reshape(part[name].shape)
            window = history[1 - WIDTH :]
        o, state = reference(self.op, part, state)
        return o, (state, window)

    def check(self, o, inputs, slots, lengths, kept=None):
        """Checks the outputs, and moves the reference on by all tokens or by those `kept`."""
        starts = [0, *itertools.accumulate(lengths)]
        for i, slot in enumerate(slots):
            got = o[starts[i] : starts[i + 1]]
            if slot in (NULL, -1):
                assert not got.any()
                continue
            want, end = self.follow(self.want[slot], inputs, starts[i], starts[i + 1])
            assert_close(got, want, self.bound, f"the output of row {i}")
            self.want[slot] = (
                self.follow(self.want[slot], inputs, starts[i], starts[i] + kept[i])[1]
                if kept
                else end
            )

    def run(self, slots, lengths=None, kept=None, call=recurd.ops.advance, **keywords):
        given, plain = self.inputs(sum(lengths) if lengths else len(slots))
        if lengths:
            keywords["cu_seqlens"] = self.ints([0, *itertools.accumulate(lengths)])
        indices = keywords.pop("indices") if "indices" in keywords else self.ints(slots)
        o = call(self.op, self.states, indices, **self.pool, **given, **keywords)
        self.check(o, plain, slots, lengths or [1] * len(slots), kept)
        return plain

    def fold(self, slots, call=recurd.ops.fold, **keywords):
        call(self.layer, self.states, self.ints(slots), **self.pool, **keywords)

    def assert_holds(self, *slots):
        for slot in slots:
            assert_close(self.state(slot), self.want[slot][0], self.bound, f"state {slot}")
            if self.weights:
                assert_same(self.window(slot), self.want[slot][1])

    def soil(self, slot):
        self.pages[slot] = 255
        state, window = self.want[slot]
        self.want[slot] = 0 * state, None if window is None else 0 * window


@LAYOUTS
@pytest.mark.parametrize("conv", [False, True], ids=["bare", "conv"])
@pytest.mark.parametrize("op", OPS)
def test_a_prefill_and_steps_change_only_their_slots(op, v_first, conv, device):
    engine = Engine(op, device, v_first=v_first, conv=conv)
    before = engine.pages.clone()
    engine.run([5, NULL, 2, 9, -1], [70, 3, 0, 1, 2])
    engine.run([9, 5, NULL, 2])
    engine.assert_holds(2, 5, 9)
    others = [slot for slot in range(SLOTS) if slot not in (2, 5, 9)]
    assert torch.equal(engine.pages[others], before[others])
    assert (engine.pages[:, -64:] == 255).all()


@LAYOUTS
@pytest.mark.parametrize("state_type", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("by_channel", [False, True], ids=["vllm", "sglang"])
def test_states_and_windows_of_any_type_and_order(v_first, state_type, by_channel, device):
    engine = Engine(
        RULE,
        device,
        v_first=v_first,
        dtype="bfloat16",
        state_type=state_type,
        conv=True,
        by_channel=by_channel,
    )
    engine.run([3, 1], [130, 2])
    engine.run([1, 3])
    engine.assert_holds(1, 3)


@pytest.mark.parametrize("lengths", [None, [70, 5, 0]])
@pytest.mark.parametrize("rings", [False, True])
def test_a_slot_without_an_initial_state_may_hold_anything(lengths, rings, device):
    engine = Engine(RULE, device, conv=True, rings=rings)
    engine.soil(1)
    engine.soil(3)
    engine.run(
        [1, 2, 3], lengths, has_initial_state=torch.tensor([False, True, False], device=device)
    )
    engine.run([1, 2, 3], always_defer=True)
    if rings:
        engine.fold([1, 2, 3])
    engine.assert_holds(1, 2, 3)


def test_indices_may_be_int64_or_a_column_and_inputs_strided(device):
    engine = Engine(RULE, device)
    engine.run([4, 2], indices=engine.ints([[7, 4, 1], [8, 2, 3]])[:, 1])
    engine.run([4, 2], indices=torch.tensor([4, 2], device=device))
    given, plain = engine.inputs(2)
    given["q"] = torch.cat([given["q"]] * 2, dim=1)[:, :2]
    given["g"] = given["g"].mT.contiguous().mT
    out = torch.empty(2, 4, 24, device=device)
    assert (
        recurd.ops.advance(RULE, engine.states, engine.ints([2, 4]), True, out=out, **given) is out
    )
    engine.check(out, plain, [2, 4], [1, 1])
    engine.assert_holds(1, 2, 3, 4, 7, 8)


@pytest.mark.parametrize("gap", [1, 3, 4])
def test_slots_may_lie_any_distance_apart_that_the_device_can_align(gap, device):
    engine = Engine(RULE, device)
    flat = torch.empty(SLOTS, 4 * 16 * 24 + gap, device=device)
    engine.states = flat[:, gap:].unflatten(1, (4, 24, 16)).copy_(engine.states)
    if device != "cpu" and gap % 4:
        with pytest.raises(recurd.InvalidError, match="aligned to 16 bytes"):
            engine.run([1])
        return
    engine.run([1, 2, 3], [70, 1, 2])
    engine.run([1, 2, 3])
    engine.assert_holds(1, 2, 3, 4)


def test_an_empty_batch_does_nothing(device):
    engine = Engine(RULE, device)
    given, _ = engine.inputs(0)
    assert recurd.ops.advance(RULE, engine.states, engine.ints([]), True, **given).shape == (
        0,
        4,
        24,
    )


@pytest.mark.parametrize("op", [RULE, "kda", "mamba2"])
def test_a_prefill_leaves_the_chosen_state_and_window(op, device):
    engine = Engine(op, device, conv=True, dtype="float16")
    start = engine.want[1]
    engine.soil(6)
    inputs = engine.run(
        [1, 2],
        [150, 70],
        checkpoint_tokens=engine.ints([128, 0]),
        checkpoint_indices=engine.ints([6, 7]),
    )
    engine.want[6] = engine.follow(start, inputs, 0, 128)[1]
    engine.assert_holds(1, 2, 6, 7)


@LAYOUTS
@pytest.mark.parametrize("op", OPS)
def test_a_draft_leaves_a_state_for_each_token(op, v_first, device):
    engine = Engine(op, device, v_first=v_first, conv=True, drafts=3)
    table = [[1, 2, 3, 4], [NULL] * 4, [8, 7, 6, 5]]
    accepted = [1, 0, 1]
    for lengths, kept in ([4, 4, 4], [3, 1, 4]), ([4, 0, 2], [1, 0, 2]), ([1, 1, 3], [1, 1, 2]):
        engine.run(
            [1, NULL, 8],
            lengths,
            kept,
            indices=engine.ints(table),
            num_accepted_tokens=engine.ints(accepted),
        )
        for row in (0, 2):
            assert_close(engine.state(table[row][kept[row] - 1]), engine.want[table[row][0]][0])
        accepted = kept


@LAYOUTS
@pytest.mark.parametrize("op", OPS)
def test_steps_with_rings_are_whole_after_a_fold(op, v_first, device):
    engine = Engine(op, device, v_first=v_first, conv=True, rings=True)
    assert recurd.ops.ring_bytes(engine.layer, device) > 0
    for _ in range(19):
        engine.run([3, NULL, 1], always_defer=True)
    engine.fold([1, NULL])
    engine.assert_holds(1)
    engine.run([3, 1], [70, 2])
    engine.fold([3, 1])
    engine.assert_holds(1, 3)


@pytest.mark.parametrize("op", OPS)
def test_a_draft_waits_in_the_rings(op, device):
    engine = Engine(op, device, conv=True, drafts=3, rings=True)
    accepted = engine.ints([1, 1])
    for lengths, kept in ([4, 4], [3, 4]), ([4, 2], [1, 2]), ([2, 3], [2, 1]):
        engine.run([2, 5], lengths, kept, draft=True, num_accepted_tokens=accepted)
        accepted = engine.ints(kept)
    engine.fold([2], num_accepted_tokens=accepted[:1])
    engine.run([5], num_accepted_tokens=accepted[1:])
    engine.fold([5])
    engine.assert_holds(2, 5)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_an_advance_and_a_fold_compile_into_one_graph(backend, device):
    """A compiler cannot follow writes to views of one tensor that differ in type."""
    torch.compiler.reset()
    engine = Engine(RULE, device, conv=True, rings=True)
    engine.states = torch.stack([engine.states] * 2, dim=1)[:, 0]
    engine.pool |= {name: engine.pool[name].clone() for name in ("conv_states", "rings")}
    advance, fold = (
        torch.compile(each, fullgraph=True, backend=backend)
        for each in (recurd.ops.advance, recurd.ops.fold)
    )
    engine.run([2, NULL, 4], [66, 1, 3], call=advance, longest=66)
    engine.run([4, 2, NULL], call=advance, always_defer=True)
    engine.fold([2, 4], call=fold)
    engine.assert_holds(1, 2, 3, 4)


def test_one_compiled_graph_serves_every_batch(device):
    torch.compiler.reset()
    engine = Engine(RULE, device)
    engine.states = engine.states.contiguous()
    advance = torch.compile(recurd.ops.advance, fullgraph=True, dynamic=True, backend="aot_eager")
    engine.run([1, 2, 3, 4, 5], [3, 9, 1, 1, 5], call=advance, longest=9)
    with torch._dynamo.config.patch(error_on_recompile=True):
        engine.run([7, 6, 5, 4, 3, 2, 1], [20, 1, 1, 1, 1, 1, 2], call=advance, longest=20)
    engine.assert_holds(*range(SLOTS))


@pytest.mark.parametrize("rings", [False, True])
def test_a_cuda_graph_replays_steps_on_other_slots(rings, gpu):
    engine = Engine(RULE, gpu, dtype="bfloat16", conv=True, rings=rings)
    indices, graph = engine.ints([NULL] * 3), torch.cuda.CUDAGraph()
    given, plain = engine.inputs(3)
    gc.collect()
    with torch.cuda.graph(graph):
        o = recurd.ops.advance(
            RULE, engine.states, indices, **engine.pool, **given, always_defer=True
        )
    folding = torch.cuda.CUDAGraph()
    with torch.cuda.graph(folding):
        if rings:
            recurd.ops.fold(engine.layer, engine.states, indices, **engine.pool)
    for slots in [1, 2, NULL], [3, NULL, 1], [2, 3, 1]:
        indices.copy_(engine.ints(slots))
        graph.replay()
        engine.check(o, plain, slots, [1] * 3)
    folding.replay()
    engine.assert_holds(1, 2, 3, 4)


MISTAKES = {
    "operator": (lambda x: {"op": "lstm"}, 'no operator "lstm"'),
    "value_heads": (lambda x: {"states": x["states"][:, :3]}, "no count of key heads"),
    "transposed_states": (lambda x: {"states": x["states"].mT}, "each dense"),
    "state_rank": (lambda x: {"states": x["states"][0]}, r"\[slots, Hv, K, V\]"),
    "state_type": (lambda x: {"states": x["states"].double()}, "type of states"),
    "index_type": (lambda x: {"indices": x["indices"].float()}, "int32 or int64"),
    "index_list": (lambda x: {"indices": [1, 2]}, "indices is of type list"),
    "rows": (lambda x: {"indices": x["indices"][:1]}, "each of the 1 rows has one token"),
    "lengths": (
        lambda x: {"cu_seqlens": x["indices"]},
        r"cu_seqlens is .* must be int32 or int64 \[3\]",
    ),
    "batch_axis": (lambda x: {"mixed_qkv": x["mixed_qkv"][None]}, "has one token|no batch axis"),
    "no_windows": (lambda x: {"conv_states": None}, "go together"),
    "window_order": (lambda x: {"conv_states": x["conv_states"].mT}, "transposed view"),
    "window_rows": (lambda x: {"conv_states": x["conv_states"][:, :2]}, "has 2 rows"),
    "window_slots": (lambda x: {"conv_states": x["conv_states"][:5]}, r"must be \[14, "),
    "shared_window": (
        lambda x: {"conv_states": x["conv_states"][:1].expand(SLOTS, -1, -1)},
        "strides",
    ),
    "small_rings": (lambda x: {"rings": x["rings"][:, :64]}, "64 bytes for each slot, but needs"),
    "out": (lambda x: {"out": x["g"]}, r"out is .* must be contiguous float32 \[2, 4, 24\]"),
    "keyword": (lambda x: {"use_l2norm": True}, "use_l2norm"),
    "none": (lambda x: {"gate": None}, "gate is None"),
    "kernel": (lambda x: {"kernel": ["hopper"]}, "kernel is of type list"),
    "spare": (lambda x: {"spare": x["g"]}, "spare has no place"),
    "device": (
        lambda x: {"g": x["g"].to("cpu" if x["g"].is_cuda else "meta")},
        "is on (cpu|meta), but states",
    ),
    "gradient": (lambda x: {"g": x["g"].requires_grad_()}, "g requires a gradient"),
    "draft_alone": (lambda x: {"draft": True, "rings": None}, "needs rings, or a slot"),
    "draft_without_counts": (lambda x: {"draft": True}, "needs num_accepted_tokens"),
    "draft_past_window": (
        lambda x: {
            "indices": x["indices"].view(1, 2),
            "cu_seqlens": x["indices"] * 2 - 2,
            "rings": None,
        },
        "needs conv_states of 4 rows",
    ),
    "checkpoint_alone": (lambda x: {"checkpoint_tokens": x["indices"]}, "go together"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_call_is_refused_and_changes_nothing(mistake, device):
    engine, (change, cause) = Engine(RULE, device, conv=True, rings=True), MISTAKES[mistake]
    good = {"op": RULE, "states": engine.states, "indices": engine.ints([1, 2])}
    good |= engine.pool | engine.inputs(2)[0]
    before = engine.pages.clone()
    with pytest.raises(recurd.Error, match=cause):
        recurd.ops.advance(**good | change(good))
    assert torch.equal(engine.pages, before)


def test_the_cpu_checks_the_values_that_steer_it():
    engine = Engine(RULE, "cpu", conv=True, drafts=1, rings=True)
    with pytest.raises(recurd.InvalidError, match="0 and 2 both have slot 3"):
        engine.run([3, 1, 3])
    with pytest.raises(recurd.InvalidError, match="num_accepted_tokens is 3 for sequence 0"):
        engine.run([3], num_accepted_tokens=engine.ints([3]))
    with pytest.raises(recurd.InvalidError, match="a length of 3, but it must be from 0 to 2"):
        engine.run([3], [3], draft=True, num_accepted_tokens=engine.ints([1]))


def test_a_layer_without_rings_refuses_only_a_draft_in_them(device):
    states, x = torch.zeros(1, 1, 6, 6, device=device), torch.ones(1, 1, 6, device=device)
    slots = torch.zeros(1, dtype=torch.int32, device=device)
    rings = torch.zeros(1, 16, dtype=torch.uint8, device=device)
    recurd.ops.advance("gla", states, slots, rings=rings, q=x, k=x, v=x)
    assert states.eq(1).all()
    draft = {"draft": True, "num_accepted_tokens": slots + 1}
    with pytest.raises(recurd.UnsupportedError, match="multiples of 8"):
        recurd.ops.advance("gla", states, slots, rings=rings, q=x, k=x, v=x, **draft)


def test_a_fold_needs_the_pool_s_own_layer(device):
    engine = Engine(RULE, device, conv=True, rings=True)
    del engine.pool["conv_states"]
    with pytest.raises(recurd.InvalidError, match="needs conv_states"):
        engine.fold([1], num_accepted_tokens=engine.ints([1]))
    engine.layer = dataclasses.replace(engine.layer, key_dim=32)
    with pytest.raises(recurd.InvalidError, match="of the layer's sizes"):
        engine.fold([1])
