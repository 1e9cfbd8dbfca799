"""recurd.rwkv against its makers' package, on small checkpoints with random weights."""

import functools
import importlib.util
import os
from unittest import mock

import pytest

import recurd

torch = pytest.importorskip("torch")
pytest.importorskip("rwkv")

from workers import Daemon  # noqa: E402

from recurd.rwkv._session import _sampled_revision  # noqa: E402

WIDTH, HEADS, SIZE, RANK, BLOCKS, VOCABULARY = 64, 4, 16, 8, 3, 50
TOKENS = [(7 * i * i + 3) % VOCABULARY for i in range(80)]
VECTOR = (1, 1, WIDTH)


def shapes(version):
    square, down, up = (WIDTH, WIDTH), (WIDTH, RANK), (RANK, WIDTH)
    block = {f"att.{name}.weight": square for name in ("receptance", "key", "value", "output")}
    block |= {"ffn.key.weight": (96, WIDTH), "ffn.value.weight": (WIDTH, 96)}
    norms = ["ln1", "ln2", "att.ln_x"]
    if version == 6:
        block |= {f"att.time_maa_{name}": VECTOR for name in "xwkvrg"}
        block |= {"att.time_maa_w1": (WIDTH, 5 * RANK), "att.time_maa_w2": (5, RANK, WIDTH)}
        block |= {"att.time_decay": VECTOR, "att.time_decay_w1": down, "att.time_decay_w2": up}
        block |= {"att.time_faaaa": (HEADS, SIZE), "att.gate.weight": square}
        block |= {
            "ffn.time_maa_k": VECTOR,
            "ffn.time_maa_r": VECTOR,
            "ffn.receptance.weight": square,
        }
    else:
        vectors = [*(f"x_{name}" for name in "rwkvag"), "w0", "a0", "v0", "k_k", "k_a"]
        block |= {f"att.{name}": VECTOR for name in vectors} | {"ffn.x_k": VECTOR}
        block |= {f"att.{name}1": down for name in "wavg"} | {f"att.{name}2": up for name in "wavg"}
        block |= {"att.r_k": (HEADS, SIZE)}
    named = {f"blocks.{i}.{name}": shape for i in range(BLOCKS) for name, shape in block.items()}
    for norm in [
        "ln_out",
        "blocks.0.ln0",
        *(f"blocks.{i}.{n}" for i in range(BLOCKS) for n in norms),
    ]:
        named |= {f"{norm}.weight": (WIDTH,), f"{norm}.bias": (WIDTH,)}
    return named | {"emb.weight": (VOCABULARY, WIDTH), "head.weight": (VOCABULARY, WIDTH)}


def make_weights(version):
    torch.manual_seed(version)

    def make(name, shape):
        if shape in (VECTOR, (WIDTH,)):
            return torch.rand(shape) - (3 if name.endswith(("time_decay", "w0")) else 0)
        return torch.randn(shape) / 8

    return {name: make(name, shape).bfloat16() for name, shape in shapes(version).items()}


@functools.cache
def makers_module(version):
    """Their package picks its version when it is imported."""
    spec = importlib.util.find_spec("rwkv.model")
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(os.environ, RWKV_V7_ON=str(int(version == 7))):
        spec.loader.exec_module(module)
    torch.backends.cuda.matmul.allow_tf32 = False  # which it turns on for the whole process
    module.gc = mock.Mock()  # it would collect after every tensor that it loads
    return module


@pytest.fixture(autouse=True)
def plain_pytorch(monkeypatch):
    monkeypatch.setenv("RWKV_JIT_ON", "0")
    monkeypatch.setenv("RWKV_CUDA_ON", "0")


@pytest.fixture(params=[6, 7])
def version(request):
    return request.param


@pytest.fixture
def checkpoint(version, tmp_path):
    torch.save(make_weights(version), tmp_path / "model.pth")
    return tmp_path / "model.pth"


@pytest.fixture
def theirs(version, checkpoint):
    return makers_module(version).RWKV(str(checkpoint.with_suffix("")), "cpu fp32")


@pytest.fixture
def rwkv(checkpoint, client, name):
    with recurd.rwkv.load(checkpoint, client, name, device="cpu") as engine:
        yield engine


def assert_near(got, want):
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("path", ["auto", "inline"])
def test_logits_and_states_are_the_makers(theirs, checkpoint, client, name, path, device):
    want, state = theirs.forward(TOKENS, None, full_output=True)
    with recurd.rwkv.load(
        checkpoint, client, name, device=device, dtype=torch.float32, path=path
    ) as rwkv:
        pieces = (TOKENS[:70], TOKENS[70:71], TOKENS[71:])
        got = [rwkv.forward(rwkv.open(name), piece, full_output=True) for piece in pieces]
        assert_near(torch.cat(got).cpu(), want)
        assert_near(rwkv.export_state(rwkv.open(name)), state)


def test_greedy_tokens_are_the_makers(rwkv, theirs, name):
    logits, state = theirs.forward(TOKENS[:9], None)
    want = []
    for _ in range(12):
        want.append(int(logits.argmax()))
        logits, state = theirs.forward(want[-1:], state)
    got = rwkv.generate(rwkv.open(name), TOKENS[:9], 5, stop=())
    got += rwkv.generate(
        rwkv.open(name).fork(f"{name}/b"), got[-1], 7, stop=(), temperature=1, top_p=1e-6
    )
    assert got == want


def test_sequences_share_a_pass(rwkv, theirs, name):
    sequences = [rwkv.open(f"{name}/{i}") for i in range(2)]
    rwkv.forward_many(sequences, [TOKENS[:5], TOKENS[:1]])
    got = rwkv.forward_many(sequences, [TOKENS[5:6], TOKENS[1:30]])
    assert_near(got, [theirs.forward(TOKENS[:end], None)[0] for end in (6, 30)])


def test_a_running_state_moves_both_ways(rwkv, theirs, name, tmp_path):
    torch.save(theirs.forward(TOKENS[:20], None)[1], tmp_path / "state.pth")
    sequence = rwkv.import_state(name, tmp_path / "state.pth")
    rwkv.forward(sequence, TOKENS[20:23])
    rwkv.export_state(sequence, tmp_path / "state.pth")
    got, _ = theirs.forward(TOKENS[23:25], torch.load(tmp_path / "state.pth"))
    assert_near(got, theirs.forward(TOKENS[:25], None)[0])


@pytest.mark.parametrize("suffix", ["pth", "safetensors"])
def test_a_tuned_state_is_where_a_sequence_starts(rwkv, theirs, version, name, tmp_path, suffix):
    tuned = {f"blocks.{i}.att.time_state": torch.randn(HEADS, SIZE, SIZE) for i in range(BLOCKS)}
    rwkv.export_state(rwkv.import_state(name, tuned), tmp_path / f"tuned.{suffix}", tuned=True)
    sequence = rwkv.import_state(name, tmp_path / f"tuned.{suffix}", replace=True)
    state = []
    for matrices in tuned.values():
        state += [torch.zeros(WIDTH), matrices.mT if version == 6 else matrices, torch.zeros(WIDTH)]
    want, _ = theirs.forward(TOKENS[:4], state)
    assert_near(rwkv.forward(sequence, TOKENS[:4]), want)
    sequence.rewind(0)
    assert_near(rwkv.forward(sequence, TOKENS[:4]), want)


def test_a_checkpoint_s_own_tuned_state_is_used(client, name, tmp_path):
    tuned = {f"blocks.{i}.att.time_state": torch.randn(HEADS, SIZE, SIZE) for i in range(BLOCKS)}
    torch.save(make_weights(6) | tuned, tmp_path / "tuned.pth")
    want, _ = makers_module(6).RWKV(str(tmp_path / "tuned"), "cpu fp32").forward(TOKENS[:4], None)
    with recurd.rwkv.load(tmp_path / "tuned", client, device="cpu") as rwkv:
        rwkv.forward(rwkv.open(name), TOKENS[:2])
        assert_near(rwkv.forward(rwkv.open(name), TOKENS[2:4]), want)


def test_bfloat16_stays_close(theirs, checkpoint, client, name, device):
    want, _ = theirs.forward(TOKENS, None, full_output=True)
    with recurd.rwkv.load(checkpoint, client, name, device=device, dtype=torch.bfloat16) as rwkv:
        got = rwkv.forward(rwkv.open(name), TOKENS, full_output=True).cpu()
    assert (got - want).norm() < 0.03 * want.norm()


class Code:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_a_wrong_state_is_refused_and_runs_no_code(rwkv, client, name, tmp_path):
    torch.save([Code(tmp_path / "ran")], tmp_path / "code.pth")
    (tmp_path / "empty.pth").touch()
    good = rwkv.export_state(rwkv.open(f"{name}/good"))
    cases = {
        "plain tensors": tmp_path / "code.pth",
        "damaged": tmp_path / "empty.pth",
        "cannot read": tmp_path / "absent.pth",
        "list of 9 tensors, not 6": good[:6],
        "another model's": [each[:2] for each in good],
        "NaN": [each / 0 for each in good],
        "has 1 such": {"blocks.0.att.time_state": good[1]},
    }
    for cause, state in cases.items():
        with pytest.raises(recurd.Error, match=cause):
            rwkv.import_state(f"{name}/good", state, replace=True)
    assert not (tmp_path / "ran").exists()
    assert [each.id for each in client.sequences(name)] == [f"{name}/good"]
    with pytest.raises(recurd.InvalidError, match="from 0 to 49"):
        rwkv.forward(rwkv.open(f"{name}/good"), [50])
    with pytest.raises(recurd.UnsupportedError, match="not an RWKV-6 or RWKV-7"):
        recurd.rwkv.load({"emb.weight": good[1]}, client)


@pytest.fixture
def daemon():
    with Daemon() as daemon:
        yield daemon.start()


def worker(daemon, weights=None, **options):
    weights = weights or make_weights(7)
    return daemon.enter_context(
        recurd.rwkv.load(weights, daemon.connect(), device="cpu", **options)
    )


def tuned_state():
    torch.manual_seed(0)
    return {f"blocks.{i}.att.time_state": torch.randn(HEADS, SIZE, SIZE) for i in range(BLOCKS)}


def cold_reply(engine, tokens, count, state=None):
    sequence = engine.import_state("cold", state) if state else engine.open("cold")
    try:
        return engine.generate(sequence, tokens, count, stop=())
    finally:
        sequence.delete()


def tokens_read(engine, call):
    before = engine.model.client.info().tokens
    return call(), (engine.model.client.info().tokens - before) // len(engine.model.layers)


def test_turns_go_on_through_edits_other_workers_and_restarts(daemon):
    a, b = worker(daemon, path="inline"), worker(daemon, path="inline")
    first = TOKENS[:30] + a.turn("c", TOKENS[:30], 4, stop=(), attachments={"title": b"kept"})
    cases = [(b, first + TOKENS[:5], 6), (a, first + TOKENS[:5], 1), (b, first + TOKENS[5:9], 5)]
    for engine, asked, unread in cases:
        got = tokens_read(engine, functools.partial(engine.turn, "c", asked, 4, stop=()))
        assert got == (cold_reply(engine, asked, 4), unread + 3)

    streamed = []

    def stream(token):
        streamed.append(token)
        if len(streamed) == 2:
            daemon.restart()

    reply = a.turn("c", TOKENS[3:20], 5, stop=(), on_token=stream)
    assert reply == streamed == cold_reply(b, TOKENS[3:20], 5)
    daemon.restart()
    assert b.open("c").tokens() == TOKENS[3:20] + reply[:-1]
    assert b.open("c").attachments() == {"title": b"kept"}


def test_an_imported_state_is_context_and_outlasts_edits(daemon):
    a, b, state = worker(daemon), worker(daemon), tuned_state()
    a.turn("plain", TOKENS[:20], 4)
    a.import_state("tuned", state).save()
    for asked in (TOKENS[:22], TOKENS[4:9]):
        daemon.restart()
        assert b.turn("tuned", asked, 6, stop=()) == cold_reply(a, asked, 6, state)
        assert a.turn(f"other-{len(asked)}", asked, 6, stop=()) == cold_reply(a, asked, 6)


def test_a_state_that_was_set_by_hand_is_no_prefix(daemon):
    engine = worker(daemon)
    sequence = engine.open("c")
    sequence.set_state(0, torch.ones(HEADS, SIZE, SIZE))
    engine.forward(sequence, TOKENS[:9])
    sequence.save()
    assert engine.model.match(TOKENS) == 0


def test_new_weights_read_a_saved_sequence_again(daemon):
    weights = make_weights(7)
    weights["blocks.1.att.key.weight"][17, 5] += 1
    old, new = worker(daemon, name="rwkv"), worker(daemon, weights, name="rwkv")
    old.forward(old.open("c"), TOKENS[:20])
    old.open("c").save(attachments={"title": b"kept"}, share=True)
    want = new.forward(new.open("cold"), TOKENS[:23])
    assert_near(new.forward(sequence := new.open("c"), TOKENS[20:23]), want)
    assert old.open("c").tokens() == TOKENS[:20]
    sequence.save()
    daemon.restart()
    assert (new.open("c").tokens(), new.open("c").attachments()) == (
        TOKENS[:23],
        {"title": b"kept"},
    )


def test_a_save_without_tokens_goes_on_only_under_the_weights_that_made_it(daemon):
    """Release 0.1 stored no tokens, and named the weights by a sample."""
    engine = worker(daemon)
    old = worker(daemon, revision=_sampled_revision(engine._network.weights))
    old.forward(sequence := old.model.open("c"), TOKENS[:20])
    sequence.save()
    other = worker(daemon, make_weights(7) | {"ln_out.bias": torch.zeros(WIDTH)})
    with pytest.raises(recurd.ConflictError, match="has no tokens"):
        other.open("c")
    want = engine.forward(engine.open("cold"), TOKENS[:23])
    assert_near(engine.forward(engine.open("c"), TOKENS[20:23]), want)
    assert engine.open("c").save() == 23
