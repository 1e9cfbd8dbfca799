"""The daemon's own memory."""

from support import LAYER, make_inputs, wait_until

import recurd


def test_the_memory_of_a_burst_is_given_back() -> None:
    with recurd.serve(device="cpu", device_memory="256M") as client:

        def resident() -> float:
            return client.metrics()["recurd_resident_memory_bytes"]

        sequence = client.define("model", [LAYER]).open("burst")
        before = resident()
        sequence.advance(0, **make_inputs(16000))  # about 20 MiB, and 12 in the reply
        wait_until(lambda: resident() < before + (12 << 20), "the daemon's memory to fall")
