"""What `recurd.transformers` and `recurd.rwkv` share: conversations on top of sequences.

Three rules keep a conversation right with many workers and through restarts:

- A state is identified by all that shaped it: the weights (`weights`), and the tokens with their
  context (`history`). Every checkpoint that is made here says so in its `record`.
- The daemon's sequence is the truth. A `conversation` in this process is a copy, which counts only
  while the daemon confirms it. The `registry` keeps such copies between calls.
  `seeking` moves one to a prompt, `storing` saves it, and `sequences` finds it again.
- A `turn` takes all the steps from opening to saving, and starts over if the daemon restarts.

`host` is what an engine provides to these modules, and `route` carries its advances.
"""
