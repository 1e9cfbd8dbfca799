"""Drives a real daemon with seeded random calls from several clients, and checks all it gives.

A token id stands for fixed inputs, so the right state is a function of a sequence's ids, computed
here in float64. Budgets are tiny, advances are left in flight, and the daemon is stopped and killed
under them. The seed fixes the choices, though not the daemon's timing.

    python tests/python/random_calls.py --seconds 600 --seed 7
"""

import argparse
import contextlib
import math
import random
import signal
import subprocess
import tempfile
import time
import zlib
from collections import Counter, deque
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from operating import BIN
from support import DEVICE, PATIENCE_S, assert_close, make_inputs, reference

import recurd

MODELS = {
    "small": [
        recurd.Layer("gated_delta_rule", key_heads=1, value_heads=2, key_dim=16, value_dim=24)
    ]
    * 3,
    "large": [
        recurd.Layer("gated_delta_rule", key_heads=2, value_heads=4, key_dim=128, value_dim=128)
    ]
    * 2,
}
BUDGETS = [
    "--device-memory=4M",
    "--host-memory=2M",
    "--disk-space=12M",
    "--max-sequences=8",
    "--max-message-size=300K",
]
CLIENTS, MOST_SEQUENCES, MOST_TOKENS, VOCABULARY = 3, 20, 300, 64
UNSPLIT_TOKENS = 40  # a longer chunk may take several requests, and so may be refused half-way
INTERRUPTED = {"disconnected", "unavailable"}


class Oracle:
    """The float64 outputs and states of one layer, for any token ids."""

    def __init__(self, layer, seed):
        self.table = make_inputs(VOCABULARY, layer, seed)
        # A first token's output is a multiple of q.k, whose relative error has no bound near zero.
        self.table["q"] += self.table["k"]
        self.known = deque([((), None)], maxlen=60)

    def inputs(self, ids):
        return {name: rows[list(ids)] for name, rows in self.table.items()}

    def run(self, ids, start):
        """The outputs of `ids[start:]`, and the state after them."""
        prefixes = (
            each for each in self.known if len(each[0]) <= start and ids[: len(each[0])] == each[0]
        )
        prefix, state = max(prefixes, key=lambda each: len(each[0]), default=((), None))
        outputs, state = reference(self.inputs(ids[len(prefix) :]), state)
        self.known.append((ids, state))
        return outputs[start - len(prefix) :], state


@dataclass
class Chunk:
    """One layer's advance in flight."""

    layer: int
    start: int
    end: int
    call: recurd.Call
    excused: set  # the failures that it may end with
    wedges: int  # the driver's count of pins and leases when it was sent


@dataclass(eq=False)
class Conversation:
    """What a sequence must hold."""

    handle: recurd.Sequence
    ids: tuple = ()  # with those in flight
    saved: int | None = None  # the position of an acknowledged save, which no kill may undo
    pinned: bool = False
    chunks: list = field(default_factory=list)


def blob(ids):
    """The attachment of a checkpoint at these ids: from a few bytes to more than a state."""
    numbers = np.random.default_rng(zlib.crc32(bytes(ids)))
    return numbers.bytes(numbers.choice([7, 5000, 250_000, 700_000]))


class Driver:
    def __init__(self, folder, seed):
        self.folder, self.random = Path(folder), random.Random(seed)
        self.oracles = {
            name: [Oracle(layer, index) for index, layer in enumerate(layers)]
            for name, layers in MODELS.items()
        }
        self.conversations = []
        self.counts = Counter()
        self.trail = deque(maxlen=40)
        self.wedges = 0
        self.unrest = 1  # how often the daemon is restarted
        self.start()

    # The daemon

    def start(self):
        url = self.folder / "socket"
        command = [BIN / "recurd", f"--device={DEVICE}", f"--listen={url}", *BUDGETS]
        with (self.folder / "log").open("a") as log:
            self.daemon = subprocess.Popen(
                [*command, f"--state-dir={self.folder}/state"], stdout=subprocess.PIPE, stderr=log
            )
        with self.daemon.stdout as out:
            assert out.readline().startswith(b"listening"), "the daemon did not start"
        self.clients = [recurd.connect(url, timeout=PATIENCE_S) for _ in range(CLIENTS)]
        for name, layers in MODELS.items():
            self.clients[0].define(name, layers)

    def restart(self, number):
        """A kill keeps at least the last save of a sequence; a stop, all that was answered."""
        self.daemon.send_signal(number)
        killed = number == signal.SIGKILL
        assert self.daemon.wait(PATIENCE_S) == (-number if killed else 0)
        answered = {each: self.take_replies(each, INTERRUPTED) for each in self.conversations}
        for each in answered:
            each.pinned = False
        self.unrest = self.random.choice([1, 1, 0.1])  # some lives are long enough for timed saves
        self.start()
        found = {each.id for each in self.clients[0].sequences()}
        assert found <= {each.handle.id for each in answered}, "a deleted sequence is back"
        for each, bounds in answered.items():
            if each.handle.id not in found:
                assert killed, f"a clean stop lost {each.handle.id}"
                assert each.saved is None, f"a kill lost {each.handle.id}, which was saved"
                self.conversations.remove(each)
                continue
            each.handle = self.reopen(each)
            self.level(each, [(each.saved or 0, most) for _, most in bounds] if killed else bounds)
            self.check_state(each)

    def stop(self):
        self.restart(signal.SIGTERM)

    def kill(self):
        self.restart(signal.SIGKILL)

    # Advances

    def some_ids(self, count):
        return tuple(self.random.randrange(VOCABULARY) for _ in range(count))

    def oracle(self, each, layer):
        return self.oracles[each.handle.model.name][layer]

    def layers(self, each):
        return range(len(each.handle.model.layers))

    def check_output(self, each, layer, ids, start, output):
        what = f"the output of {each.handle.id}, layer {layer}, from token {start}"
        assert_close(output, self.oracle(each, layer).run(ids, start)[0], what=what)
        self.counts["outputs checked"] += 1

    def check_state(self, each):
        with self.wedged_excuse():
            for layer in self.layers(each):
                state = self.oracle(each, layer).run(each.ids, len(each.ids))[1]
                assert_close(
                    each.handle.get_state(layer), state, what=f"the state of {each.handle.id}"
                )

    def pipeline(self, each):
        """Sends chunks behind those in flight, and leaves them so. Some are to be refused."""
        client = each.handle.model.client
        for _ in range(self.random.randint(1, 3)):
            start = len(each.ids)
            each.ids += self.some_ids(self.random.choice([1, 1, 2, 5, 17, 40, 100]))
            for layer in self.layers(each):
                inputs, excused = self.oracle(each, layer).inputs(each.ids[start:]), set()
                if self.random.random() < 0.02 and len(each.ids) - start <= UNSPLIT_TOKENS:
                    inputs["v"][-1], excused = math.nan, {"non_finite"}
                elif self.random.random() < 0.03:
                    client.deadline, excused = 0.001, {"expired"}
                call = each.handle.submit(layer, **inputs)
                client.deadline = None
                each.chunks.append(Chunk(layer, start, len(each.ids), call, excused, self.wedges))

    def take_replies(self, each, excused=frozenset()):
        """Checks the chunks in flight. Returns the least and the most that each layer may be at."""
        bounds = {}
        for chunk in each.chunks:
            try:
                output = chunk.call.result()
            except recurd.Error as error:
                self.counts[f"advances {error.status}"] += 1
                allowed = chunk.excused | excused | ({"stale"} if chunk.layer in bounds else set())
                if self.is_wedged() or chunk.wedges != self.wedges:
                    allowed |= {"full"}
                if error.status not in allowed:
                    raise
                most = chunk.start if chunk.end - chunk.start <= UNSPLIT_TOKENS else chunk.end - 1
                bounds.setdefault(chunk.layer, (chunk.start, len(each.ids) if excused else most))
            else:
                assert excused or chunk.layer not in bounds, "a chunk was applied behind a failure"
                self.check_output(each, chunk.layer, each.ids[: chunk.end], chunk.start, output)
        each.chunks.clear()
        return [bounds.get(layer, (len(each.ids),) * 2) for layer in self.layers(each)]

    def level(self, each, bounds):
        """Checks where the layers are, and brings those that are behind up to the first."""
        positions = each.handle.positions
        within = all(low <= at <= high for at, (low, high) in zip(positions, bounds, strict=True))
        assert within, f"{each.handle.id} is at {positions}, outside {bounds}"
        each.ids = each.ids[: max(positions)]
        if min(positions) < len(each.ids):
            self.unpin_all()
        for layer, start in enumerate(positions):
            if start < len(each.ids):
                output = each.handle.advance(
                    layer, **self.oracle(each, layer).inputs(each.ids[start:])
                )
                self.check_output(each, layer, each.ids, start, output)

    def settle(self, each):
        bounds = self.take_replies(each)
        if any(least < len(each.ids) for least, _ in bounds):
            each.handle.refresh()
        self.level(each, bounds)

    def batch(self, each):
        """Several sequences in one advance, with padding, through shared buffers."""
        model = each.handle.model
        members = [other for other in self.conversations if other.handle.model.name == model.name]
        members = self.random.sample(members, min(len(members), 4))
        self.unpin_all()
        for member in members:
            self.settle(member)
            member.handle = model.open(member.handle.id, mode="existing")
        new = [self.some_ids(self.random.randint(1, 6)) for _ in range(len(members) + 1)]
        starts = np.cumsum([0, *map(len, new)])
        buffer = model.client.buffer(1 << 20)
        for layer in self.layers(each):
            inputs = self.oracle(each, layer).inputs(sum(new, ()))
            shared = {name: buffer.take(array.shape, "float32") for name, array in inputs.items()}
            for name, array in inputs.items():
                shared[name][:] = array
            out = buffer.take(inputs["v"].shape, "float32")
            handles = [*(member.handle for member in members), None]
            model.advance(layer, handles, cu_seqlens=starts, path="shared", out=out, **shared)
            for member, ids, rows in zip(members, new, np.split(out, starts[1:]), strict=False):
                self.check_output(member, layer, member.ids + ids, len(member.ids), rows)
        for member, ids in zip(members, new, strict=False):
            member.ids += ids

    def draft(self, each):
        self.unpin_all()
        ids = each.ids + self.some_ids(self.random.randint(1, 8))
        for layer in self.layers(each):
            inputs = self.oracle(each, layer).inputs(ids[len(each.ids) :])
            self.check_output(
                each, layer, ids, len(each.ids), each.handle.advance(layer, draft=True, **inputs)
            )
        kept = self.random.randint(0, len(ids) - len(each.ids))
        each.handle.commit(kept)
        each.ids = ids[: len(each.ids) + kept]

    def lease(self, each):
        self.wedges += 1
        with (
            self.may_be_full(),
            each.handle.model.attach() as attachment,
            attachment.lease(each.handle) as lease,
        ):
            if attachment.device == "cpu":
                ids, slots = each.ids + self.some_ids(1), np.array([lease.slot], np.int32)
                for layer in self.layers(each):
                    output = attachment.advance(
                        layer, slots, **self.oracle(each, layer).inputs(ids[-1:])
                    )
                    self.check_output(each, layer, ids, len(each.ids), output)
                each.ids = ids

    def reopen(self, each):
        model = self.random.choice(self.clients).model(each.handle.model.name)
        return model.open(each.handle.id, mode="existing")

    def take_over(self, each):
        """Another client goes on with the sequence. Nothing that the old handle sends may count."""
        old, before = each.handle, len(each.ids)
        each.handle = self.reopen(each)
        self.pipeline(each)
        self.settle(each)
        if len(each.ids) > before:
            for call in [old.submit(0, **self.oracle(each, 0).inputs([0])) for _ in range(5)]:
                with contextlib.suppress(recurd.StaleError), self.wedged_excuse():
                    call.result()
                    raise AssertionError("a stale handle's advance was applied")

    # Whole sequences

    @contextlib.contextmanager
    def may_be_full(self):
        """Later checks show whether the refusal has changed anything."""
        try:
            yield
        except recurd.FullError:
            self.counts["refused as full"] += 1

    def is_wedged(self):
        """Only pins and leases may keep an accepted sequence from the device."""
        return any(each.pinned for each in self.conversations)

    def wedged_excuse(self):
        return self.may_be_full() if self.is_wedged() else contextlib.nullcontext()

    def adopt(self, create, ids=()):
        """Has `create(model, id)` make a sequence, which must be at a prefix of `ids`."""
        self.counts["ids"] += 1
        with self.may_be_full():
            handle = create(f"sequence-{self.counts['ids']}")
            assert handle.position <= len(ids)
            self.conversations.append(Conversation(handle, ids[: handle.position]))
            self.check_state(self.conversations[-1])
            return handle.position
        return None

    def open(self):
        self.adopt(self.random.choice(self.clients).model(self.random.choice(list(MODELS))).open)

    def fork(self, each):
        assert self.adopt(each.handle.fork, each.ids) in (None, len(each.ids))

    def lookup(self, each):
        ids = each.ids[: self.random.choice([None, len(each.ids) // 2])] + self.some_ids(3)
        self.adopt(lambda id: each.handle.model.lookup(id, ids), ids)

    def copy(self, each):
        file = each.handle.export()
        reached = self.adopt(lambda id: each.handle.model.import_state(id, file), each.ids)
        assert reached in (None, len(each.ids))

    def delete(self, each):
        each.handle.delete()
        self.conversations.remove(each)
        self.wedges += each.pinned

    def cargo(self, each):
        attachments = {"blob": blob(each.ids)} if self.random.random() < 0.5 else None
        return {"tokens": each.ids or None, "attachments": attachments}

    def checkpoint(self, each):
        with self.may_be_full():
            assert each.handle.checkpoint(**self.cargo(each)) == len(each.ids)

    def declare(self, each):
        with self.may_be_full():
            each.handle.checkpoint(len(each.ids) + self.random.randint(1, 30))

    def save(self, each):
        with self.may_be_full():
            each.saved = each.handle.save(**self.cargo(each))
            assert each.saved == len(each.ids)

    def read_checkpoints(self, each):
        listed = [info for info in each.handle.checkpoints() if not info.declared]
        assert each.saved is None or each.saved in [info.position for info in listed], (
            "a save is gone"
        )
        for info in self.random.sample(listed, min(len(listed), 2)):
            ids = each.ids[: info.position]
            try:
                tokens, attachments = (
                    each.handle.tokens(info.position),
                    each.handle.attachments(info.position),
                )
            except recurd.NotFoundError:  # evicted since the listing
                assert info.position != each.saved
                continue
            assert tokens in (None, list(ids))
            assert attachments in ({}, {"blob": blob(ids)})

    def rewind(self, each):
        wanted = self.random.randint(0, len(each.ids))
        each.ids = each.ids[: each.handle.rewind(wanted)]
        assert len(each.ids) <= wanted
        if each.saved is not None and each.saved > wanted:
            each.saved = None
        assert len(each.ids) >= (each.saved or 0), "a rewind went past a save"
        self.check_state(each)

    def offload(self, each):
        if not each.pinned:
            with self.may_be_full():
                each.handle.offload(self.random.choice(["host", "disk"]))

    def prefetch(self, each):
        with self.wedged_excuse():
            each.handle.model.client.prefetch([each.handle.id])

    def pin(self, each):
        self.wedges += 1
        with self.may_be_full():
            each.handle.pin()
            each.pinned = True

    def unpin_all(self):
        for each in self.conversations:
            if each.pinned:
                each.handle.unpin()
                each.pinned = False
                self.wedges += 1

    def step(self):
        on_daemon = {self.open: 8, self.stop: 0.7 * self.unrest, self.kill: self.unrest}
        in_flight = {self.pipeline: 30, self.prefetch: 2}
        at_rest = {
            **dict.fromkeys([self.checkpoint, self.save, self.offload, self.read_checkpoints], 5),
            **dict.fromkeys([self.fork, self.lookup, self.rewind, self.draft, self.batch], 3),
            **dict.fromkeys([self.copy, self.declare, self.lease, self.pin, self.take_over], 2),
            **dict.fromkeys([self.check_state, self.delete], 2),
        }
        weights = on_daemon | in_flight | at_rest if self.conversations else on_daemon
        action = self.random.choices(list(weights), list(weights.values()))[0]
        if len(self.conversations) > MOST_SEQUENCES:
            action = self.delete
        each = None if action in on_daemon else self.random.choice(self.conversations)
        if each and len(each.ids) > MOST_TOKENS:
            action = self.rewind
        self.counts[action.__name__] += 1
        self.trail.append(
            action.__name__ + (f" {each.handle.id} at {len(each.ids)}" if each else "")
        )
        if action in at_rest:
            self.settle(each)
        action(*[each] if each else [])


def run(seed, steps=math.inf, seconds=math.inf):
    """Ends with a clean stop, which every sequence must survive. Returns what was done."""
    with tempfile.TemporaryDirectory(prefix="recurd-test-", dir="/tmp") as folder:
        driver, end, done = Driver(folder, seed), time.monotonic() + seconds, 0
        try:
            while done < steps and time.monotonic() < end:
                driver.step()
                done += 1
            driver.stop()
        except BaseException:
            print(f"seed {seed} failed at step {done}, after:", *driver.trail, sep="\n  ")
            print("the daemon's log ends:", Path(folder, "log").read_text()[-1500:], sep="\n")
            raise
        finally:
            driver.daemon.kill()
            driver.daemon.wait()
    return driver.counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--steps", type=int, default=math.inf, help="stop after this many instead")
    counts = run(**vars(parser.parse_args()))
    print(", ".join(f"{count:,} {name}" for name, count in sorted(counts.items())))
