"""A layer whose state is a plain sum, so that a skipped or a doubled token shows at once."""

import numpy as np

import recurd


def layer(heads=1, dim=16):
    return recurd.Layer(
        "simple_gla", key_heads=heads, value_heads=heads, key_dim=dim, value_dim=dim
    )


def tokens(model, count=1, value=1.0):
    """Inputs that add `count * value` to every element of a state."""
    shape = model.layers[0]
    ones = np.ones((count, shape.key_heads, shape.key_dim), np.float32)
    return {"q": ones, "k": ones, "v": ones * value}


def add(sequence, count=1, value=1.0, **options):
    for index in range(len(sequence.model.layers)):
        sequence.advance(index, **tokens(sequence.model, count, value), **options)


def submit(sequence, count=1, value=1.0, index=0, **options):
    return sequence.submit(index, **tokens(sequence.model, count, value), **options)


def total(sequence, index=0):
    """The layer's position and its sum, as a new handle finds them."""
    fresh = sequence.model.open(sequence.id, mode="existing")
    return fresh.positions[index], float(fresh.get_state(index).flat[0])


def outcome(call, *arguments, **keywords):
    try:
        call(*arguments, **keywords)
    except recurd.Error as error:
        return error.status
    return "ok"


def outcomes(calls):
    return [outcome(call.result) for call in calls]
