"""Two workers serve conversations at random, and every reply is the unchanged model's."""

import os
import random
import signal

import pytest

pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from small_models import CONFIGS, unchanged  # noqa: E402
from workers import (  # noqa: E402
    Daemon,
    HangUpError,
    assert_cold,
    say,
    text,
    turn,
)


class Users:
    """Two workers serve a few conversations at random. `texts` is what their users have seen."""

    def __init__(self, daemon, family, seed):
        self.daemon, self.family, self.random = daemon, family, random.Random(seed)
        self.workers = [self.hire("auto"), self.hire("inline")]
        self.texts = {id: [] for id in "abc"}
        self.asked = dict.fromkeys(self.texts, 0)
        self.titles = {id: {} for id in self.texts}
        self.opening = self.words(8)
        torch.manual_seed(seed)

    def hire(self, path):
        keep_bytes = self.random.choice([0, 40_000, 1 << 30])
        return self.daemon.worker(self.family, path=path, keep_bytes=keep_bytes)

    def words(self, most=6):
        return text(self.random.randint(1, most), self.random.getrandbits(30))

    def pick(self):
        return self.random.choice(self.workers), self.random.choice(sorted(self.texts))

    def continued(self, id):
        return (self.texts[id] or self.opening) + self.words()

    def reply(self, engine, id, asked, *, is_edit):
        settings = {"do_sample": True, "prefill_chunk_size": self.random.choice([None, None, 4])}
        count = self.random.randint(1, 3)
        if self.random.random() < 0.5:
            self.titles[id] = {"title": self.random.randbytes(4)}
            whole = turn(engine, id, asked, count, attachments=self.titles[id], **settings)
        else:
            cache = engine.cache(id)
            if is_edit:
                cache.seek(asked)
            whole = say(engine, cache, asked, count, **settings)
            self.random.choice([cache.save, cache.checkpoint, lambda: None])()
        self.texts[id], self.asked[id] = whole, len(asked)

    def go_on(self):
        engine, id = self.pick()
        self.reply(engine, id, self.continued(id), is_edit=False)

    def edit(self):
        engine, id = self.pick()
        kept = self.texts[id][: self.random.randint(0, len(self.texts[id]))]
        self.reply(engine, id, kept + self.words(), is_edit=True)

    def regenerate(self):
        engine, id = self.pick()
        self.reply(engine, id, self.texts[id][: self.asked[id]] or self.opening, is_edit=True)

    def fork(self):
        engine, id = self.pick()
        branch, cache = f"{id}{len(self.texts)}", engine.cache(id)
        cache.seek([*self.texts[id], 0])
        cache.fork(branch).save()
        for table in (self.texts, self.asked, self.titles):
            table[branch] = table[id]
        self.reply(self.pick()[0], branch, self.continued(branch), is_edit=False)

    def batch(self):
        engine, ids = self.pick()[0], self.random.sample(sorted(self.texts), 3)
        rows = [self.continued(id) for id in ids]
        width, counts = max(map(len, rows)), [self.random.randint(1, 3) for _ in ids]
        cache = engine.cache(ids)
        output = engine.hf_model.generate(
            torch.tensor([[0] * (width - len(row)) + row for row in rows]),
            attention_mask=torch.tensor([[0] * (width - len(x)) + [1] * len(x) for x in rows]),
            past_key_values=cache,
            max_new_tokens=3,
            stopping_criteria=[lambda x, *_, **__: torch.tensor(counts) + width <= x.shape[1]],
            eos_token_id=2,
            suppress_tokens=[2],
            prefill_chunk_size=self.random.choice([None, 4]),
            return_dict_in_generate=True,
            output_logits=True,
        )
        for place, (id, row, count) in enumerate(zip(ids, rows, counts, strict=True)):
            self.texts[id] = row + output.sequences[place, width : width + count].tolist()
            self.asked[id] = len(row)
            logits = [each[place] for each in output.logits[:count]]
            assert_cold(logits, self.texts[id], unchanged(self.family))
        assert cache.tokens == [self.texts[id][:-1] for id in ids]
        self.random.choice([cache.save, lambda: None])()

    def lose_worker(self):
        """It stops between two layers of some pass, and all that it knew goes with it."""
        engine, id = self.pick()
        asked, passes = self.continued(id), iter(range(self.random.randint(0, 2)))

        def crash(*_):
            if next(passes, None) is None:
                raise HangUpError

        engine.hf_model.base_model.layers[0].register_forward_hook(crash)
        with pytest.raises(HangUpError):
            engine.turn(id, asked, 3)
        engine.close()
        self.workers[self.workers.index(engine)] = self.hire(self.random.choice(["auto", "inline"]))
        self.reply(self.pick()[0], id, asked, is_edit=False)

    def lose_daemon(self):
        self.daemon.restart(self.random.choice([signal.SIGTERM, signal.SIGKILL]))

    def run(self, rounds):
        actions = [self.edit, self.regenerate, self.fork, self.batch, *[self.go_on] * 3]
        actions += [self.lose_worker, self.lose_daemon]
        for _ in range(rounds):
            for action in self.random.sample(actions, len(actions)):
                print(action.__name__)
                action()
                engine, id = self.pick()
                assert engine.cache(id).attachments() == [self.titles[id]]


@pytest.mark.parametrize("family", CONFIGS)
def test_two_workers_at_random_give_the_unchanged_model_s_logits(family):
    """RECURD_CHAT_ROUNDS makes it longer, and RECURD_CHAT_SEED different."""
    seed = int(os.environ.get("RECURD_CHAT_SEED", 0)) * 100 + list(CONFIGS).index(family)
    with Daemon(*["--save-tokens=1"] * (seed % 2)) as daemon:
        Users(daemon.start(), family, seed).run(int(os.environ.get("RECURD_CHAT_ROUNDS", 2)))
