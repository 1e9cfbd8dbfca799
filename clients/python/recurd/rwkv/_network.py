"""The arithmetic of RWKV-6 and RWKV-7 around their recurrence, on packed tokens.

Each block mixes a token with the one before it twice, so it has two token shifts to remember. The
second is known only after the block's own advance. It therefore travels in the next layer's spare
bytes, and the last block's has a layer of its own, with the least state that there can be.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from recurd._conversations.route import Launch
from recurd._errors import InvalidError, UnsupportedError
from recurd._layer import Layer

_HEAD_NORM_EPSILON = 64e-5
_FP32 = ("ln0.", "ln1.", "ln2.", "ln_out.", "ln_x.", "att.w0", "att.time_state")


class _Weights(dict[str, Tensor]):
    def __missing__(self, name: str) -> Tensor:
        raise InvalidError(f"the checkpoint has no {name}")

    def part(self, prefix: str) -> _Weights:
        return _Weights(
            {n.removeprefix(prefix): w for n, w in self.items() if n.startswith(prefix)}
        )

    def linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self[f"{name}.weight"])

    def norm(self, name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], self[f"{name}.weight"], self[f"{name}.bias"])


class Network:
    def __init__(self, checkpoint: Any, device: torch.device, dtype: torch.dtype) -> None:
        if not isinstance(checkpoint, Mapping):
            raise InvalidError("the file holds no named tensors: is it a state, not a checkpoint?")
        marks = {7: "blocks.0.att.r_k", 6: "blocks.0.att.time_faaaa"}
        self.version = 7 if marks[7] in checkpoint else 6
        if self.version == 6 and not {marks[6], "blocks.0.att.time_maa_w1"} <= set(checkpoint):
            raise UnsupportedError(
                "this is not an RWKV-6 or RWKV-7 checkpoint with its makers' names for tensors"
            )
        if "blocks.0.ffn.s_emb.weight" in checkpoint:
            raise UnsupportedError("checkpoints with DeepEmbed are not supported")

        def place(name: str, tensor: Tensor) -> Tensor:
            exact = name.endswith(("time_decay", "time_faaaa")) or any(n in name for n in _FP32)
            tensor = tensor.flatten() if tensor.shape[:2] == (1, 1) else tensor
            return tensor.detach().to(device, torch.float32 if exact else dtype)

        self.weights = _Weights({name: place(name, each) for name, each in checkpoint.items()})
        self.dtype = dtype
        # The first norm is done once for all tokens. RWKV-6's makers do it in the file's own type.
        source = _Weights(checkpoint) if self.version == 6 else self.weights
        table = source["emb.weight"].to(source["blocks.0.ln0.weight"])
        self.weights["emb.weight"] = source.norm("blocks.0.ln0", table).detach().to(device, dtype)
        self.vocabulary, self.width = self.weights["emb.weight"].shape
        self.heads, self.head_size = self.weights[marks[self.version]].shape[:2]
        parts = (self.weights.part(f"blocks.{index}.") for index in itertools.count())
        self.blocks = list(itertools.takewhile(bool, parts))

    def layers(self) -> list[Layer]:
        def layer(op: str, heads: int, size: int, shifts: int, **parameters: Tensor) -> Layer:
            sides = {"key_heads": heads, "value_heads": heads, "key_dim": size, "value_dim": size}
            spare_bytes = shifts * self.width * torch.float32.itemsize
            return Layer(op, **sides, spare_bytes=spare_bytes, parameters=parameters)

        held = [{"u": each["att.time_faaaa"]} if self.version == 6 else {} for each in self.blocks]
        own = [layer(f"rwkv{self.version}", self.heads, self.head_size, 2, **each) for each in held]
        return [*own, layer("simple_gla", 1, 4, 1)]

    def run(self, tokens: Tensor, lengths: list[int], shifts: Tensor, advance: Launch) -> Tensor:
        """Returns the last block's output. `shifts`, [blocks, 2, sequences, width], is updated."""
        starts = torch.tensor([0, *itertools.accumulate(lengths)], device=tokens.device)
        firsts, lasts = starts[:-1], starts[1:] - 1

        def shifted(x: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
            """x, and the step from it to the token before."""
            previous = x.roll(1, 0).index_copy_(0, firsts, before)
            before.copy_(x[lasts])
            return x.to(self.dtype), (previous - x).to(self.dtype)

        x = self.weights["emb.weight"][tokens].float()
        mix_time = self._time_6 if self.version == 6 else self._time_7
        second, values = torch.zeros_like(x), list[Tensor]()
        for index, block in enumerate(self.blocks):
            first = block.norm("ln1", x)
            spare = torch.cat([second, first], dim=1)

            def recur(layer: int = index, spare: Tensor = spare, **inputs: Tensor) -> Tensor:
                split = {n: each.view(len(each), self.heads, -1) for n, each in inputs.items()}
                return advance(layer, **split, spare=spare, scale=1.0).flatten(1)

            x = x + mix_time(block, *shifted(first, shifts[index, 0]), recur, values)
            second = block.norm("ln2", x)
            x = x + self._mix_channels(block, *shifted(second, shifts[index, 1]))
        nothing = x.new_zeros((len(x), 1, 4))
        advance(len(self.blocks), q=nothing, k=nothing, v=nothing, spare=second)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self.weights.linear("head", self.weights.norm("ln_out", x).to(self.dtype)).float()

    def _norm_heads(self, block: _Weights, o: Tensor) -> Tensor:
        scale, bias = block["att.ln_x.weight"], block["att.ln_x.bias"]
        return functional.group_norm(o.float(), self.heads, scale, bias, _HEAD_NORM_EPSILON).to(o)

    def _time_6(
        self, block: _Weights, x: Tensor, back: Tensor, recur: Callable[..., Tensor], _: object
    ) -> Tensor:
        hidden = (x.addcmul(back, block["att.time_maa_x"]) @ block["att.time_maa_w1"]).tanh()
        shares = torch.einsum("tnr,nrc->ntc", hidden.view(len(x), 5, -1), block["att.time_maa_w2"])
        mixed = {
            name: x.addcmul(back, share + block[f"att.time_maa_{name}"])
            for name, share in zip("wkvrg", shares, strict=True)
        }
        rate = (mixed["w"] @ block["att.time_decay_w1"]).tanh() @ block["att.time_decay_w2"]
        o = recur(
            r=block.linear("att.receptance", mixed["r"]),
            k=block.linear("att.key", mixed["k"]),
            v=block.linear("att.value", mixed["v"]),
            w=-(rate + block["att.time_decay"].flatten()).clamp(max=20).exp(),
        )
        gate = functional.silu(block.linear("att.gate", mixed["g"]))
        return block.linear("att.output", self._norm_heads(block, o) * gate)

    def _time_7(
        self,
        block: _Weights,
        x: Tensor,
        back: Tensor,
        recur: Callable[..., Tensor],
        values: list[Tensor],
    ) -> Tensor:
        """`values` keeps the first block's, toward which every later block's are drawn."""
        mixed = {name: x.addcmul(back, block[f"att.x_{name}"]) for name in "rwkvag"}

        def low_rank(name: str, between: Callable[[Tensor], Tensor] = torch.positive) -> Tensor:
            return between(mixed[name] @ block[f"att.{name}1"]) @ block[f"att.{name}2"]

        def by_head(each: Tensor) -> Tensor:
            return each.view(len(x), self.heads, -1)

        r = block.linear("att.receptance", mixed["r"])
        k = block.linear("att.key", mixed["k"])
        v = block.linear("att.value", mixed["v"])
        if values:
            v = v.lerp(values[0], (block["att.v0"] + low_rank("v")).sigmoid())
        else:
            values.append(v)
        rate = (block["att.a0"] + low_rank("a")).sigmoid()
        unit = functional.normalize(by_head(k * block["att.k_k"]).float(), dim=-1).to(k)
        k = k.lerp(k * rate, block["att.k_a"].expand_as(k))  # the bonus below needs it too
        w = -math.exp(-0.5) * (block["att.w0"] + low_rank("w", torch.tanh)).sigmoid()
        o = self._norm_heads(block, recur(r=r, w=w, k=k, v=v, kk=unit, a=rate))
        bonus = (by_head(r * k) * block["att.r_k"]).sum(-1, keepdim=True) * by_head(v)
        return block.linear("att.output", (o + bonus.flatten(1)) * low_rank("g", torch.sigmoid))

    def _mix_channels(self, block: _Weights, x: Tensor, back: Tensor) -> Tensor:
        share = block["ffn.x_k" if self.version == 7 else "ffn.time_maa_k"]
        y = block.linear(
            "ffn.value", block.linear("ffn.key", x.addcmul(back, share)).relu().square()
        )
        if self.version == 7:
            return y
        return (
            y * block.linear("ffn.receptance", x.addcmul(back, block["ffn.time_maa_r"])).sigmoid()
        )
