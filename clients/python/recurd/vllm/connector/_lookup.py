"""One request's search for the longest checkpoint that it begins with. It is polled, never awaited.

The hit is not held in the daemon: if it is evicted before its load, the load fails and vLLM
computes the prompt. A look-up that fails or takes too long is a miss.
"""

import time

import recurd
from recurd.vllm.connector._link import Link
from recurd.vllm.connector._metrics import Recorder
from recurd.vllm.connector._prompts import Prompt
from recurd.vllm.connector._stores import Stores


class Lookup:
    def __init__(self, prompt: Prompt, timeout: float, recorder: Recorder) -> None:
        self.position: int | None = None  # until it has ended
        self.tier = ""
        self._prompt, self._timeout, self._recorder = prompt, timeout, recorder
        self._deadline = time.monotonic() + timeout
        self._transfer: recurd.Transfer | None = None

    def poll(self, link: Link, stores: Stores) -> int | None:
        try:
            if self.position is None and self._transfer is None:
                self._start(link, stores)
            if self.position is None and self._transfer is not None:
                self._check(self._transfer)
        except (recurd.Error, TimeoutError) as error:
            link.report(error)
            self._end("failed")
        return self.position

    def _start(self, link: Link, stores: Stores) -> None:
        prompt, now = self._prompt, time.monotonic()
        # The last token is always computed, for its logits.
        prefix = prompt.prefix(prompt.request.num_tokens - 1)
        if not link.models:
            self._end("skipped")
        elif now < self._deadline and (
            prompt.awaits_adapter() if prefix is None else stores.any_begins(prefix)
        ):
            pass  # a quick next turn would otherwise overtake the checkpoint of the last one
        elif prefix is None or not len(prefix.tokens):
            self._end("skipped")
        else:
            first, *others = link.models
            self._deadline = now + self._timeout
            self._transfer = first.find(
                prefix.tokens, salt=prefix.salt, context=prefix.context, others=others
            )

    def _check(self, transfer: recurd.Transfer) -> None:
        if transfer.done():
            found = transfer.wait()
            self.tier = found.tier or ""
            self._end("hit" if found.position else "miss", found.position, found.seconds)
        elif time.monotonic() > self._deadline:
            transfer.cancel()
            raise TimeoutError(f"a look-up took more than {self._timeout:g} s")

    def _end(self, outcome: str, position: int = 0, seconds: float = 0) -> None:
        self.position, self._transfer = position, None
        self._recorder.add("lookup", outcome, seconds)
