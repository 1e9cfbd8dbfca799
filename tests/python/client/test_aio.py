"""The asyncio form."""

import asyncio
import gc
import threading

import numpy as np
import pytest
from support import (
    LAYER,
    assert_close,
    assert_same,
    frozen,
    make_inputs,
    make_state,
    process_state,
    reference,
    rows,
    wait_until,
)

import recurd


def test_tasks_stream_at_once(client: recurd.Client, name: str) -> None:
    async def stream(model: recurd.aio.Model, seed: int) -> None:
        sequence, inputs = await model.open(f"{name}/{seed}"), make_inputs(10, seed=seed)
        outputs = [await sequence.advance(0, **rows(inputs, t, t + 1)) for t in range(10)]
        want, state = reference(inputs)
        assert_close(np.concatenate(outputs), want)
        assert_close(await sequence.get_state(0), state)

    async def main() -> None:
        async with await recurd.aio.connect(client.url) as aio:
            model = await aio.define(name, [LAYER])
            await asyncio.gather(*(stream(model, seed) for seed in range(80)))
            assert [each.position for each in await aio.sequences(model)] == [10] * 80

    asyncio.run(main())


def test_calls_keep_their_order(client: recurd.Client, name: str) -> None:
    async def main() -> None:
        model = await recurd.aio.Client(client).define(name, [LAYER])
        sequence, inputs, state = await model.open(name), make_inputs(20), make_state()
        steps = [sequence.advance(0, **rows(inputs, t, t + 1)) for t in range(20)]
        results = await asyncio.gather(sequence.set_state(0, state), *steps)
        assert_close(np.concatenate(results[1:]), reference(inputs, state)[0])

    asyncio.run(main())


def test_failures_are_raised_where_awaited(client: recurd.Client, name: str) -> None:
    async def main() -> None:
        aio = recurd.aio.Client(client)
        with pytest.raises(recurd.NotFoundError):
            await aio.model(name)
        sequence = await (await aio.define(name, [LAYER])).open(name)
        with pytest.raises(recurd.InvalidError, match="gate"):
            await sequence.advance(0, **make_inputs(1), gate=True)
        with pytest.raises(recurd.NonFiniteError):
            await sequence.advance(0, **make_inputs(1) | {"g": np.full((1, 4), np.nan, "f4")})
        assert_same(await sequence.get_state(0), 0 * make_state())

    asyncio.run(main())


def test_the_loop_goes_on_and_a_cancelled_advance_still_counts(own_client: recurd.Client) -> None:
    async def main() -> None:
        aio = recurd.aio.Client(own_client)
        sequence, inputs = await (await aio.define("m", [LAYER])).open("s"), make_inputs(5)
        with frozen(own_client):
            task = asyncio.create_task(sequence.advance(0, **rows(inputs, 0, 3)))
            await asyncio.sleep(0)
            await aio._worker.run(int)  # it has been sent once a later task is done
            assert not task.done()
            task.cancel()
        o = await sequence.advance(0, **rows(inputs, 3, 5))
        assert task.cancelled()
        assert_close(o, reference(inputs)[0][3:])

    asyncio.run(main())


def test_a_dropped_client_leaves_no_thread_or_daemon() -> None:
    async def main() -> int:
        aio = await recurd.aio.serve(device="cpu", device_memory="64M")
        await (await (await aio.define("m", [LAYER])).open("s")).advance(0, **make_inputs(1))
        assert aio.sync.daemon
        return aio.sync.daemon.pid

    before = set(threading.enumerate())
    pid = asyncio.run(main())
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before, "the client's thread to end")
    wait_until(lambda: process_state(pid) == "Z", "the daemon to stop")
