"""Random PyTorch programs around an attention, as source text, with the inputs of several calls."""

import math
import random
import sys
from dataclasses import dataclass

import torch

HEAD_DIM = 16
INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)
HEADER = """def program(q, k, v, other, n, times, stored, bias, table, position):
    rows, keys = q.shape[2], k.shape[2]
    i, j = torch.arange(rows, dtype={dtype})[:, None], torch.arange(keys, dtype={dtype})
    n = n.view(-1, 1, 1, 1)
"""

# Each says which keys a row keeps. {c} is a small number.
MASKS = (
    "j <= i",
    "j <= i + (keys - rows)",
    "j > i + (keys - rows) - {c}",
    "i - j < sys.maxsize if i.dtype == torch.int64 else j >= 0",
    "(i - j).abs() <= {c}",
    "(i - j).abs() >= 1",
    "j <= keys // 2",
    "j < keys - keys % 2",
    "j % {c} != 1",
    "(j - i) % {c} == 0",
    "(j - i) // {c} <= 0",
    "torch.div(j - i, {c}, rounding_mode='trunc') == 0",
    "i // {c} == j // {c}",
    "(j / 7).floor() != 1",
    "(j * 0.5).long() <= i",
    "j < n",
    "j <= n.clamp(max={c})",
    "j >= n - {c}",
    "j <= i + n",
    "j <= n.to(torch.int8)",
    "j < n * 2",
    "j <= position",
    "j > position - {c}",
    "torch.ones(rows, keys, dtype=torch.bool).tril({c} - 3)",
    "torch.ones(rows, keys).triu(position - {c}) == 0",
    "torch.eye(rows, keys) == 0",
    "j.flip(0) >= i",
    "stored[:rows, :keys]",
    "stored[-rows:, 1 : keys + 1]",
    "stored[:keys, :rows].T",
    "stored[0, :keys].cumsum(0) % 2 == 1",
    "times[:rows, None] // 10**9 >= times[:keys] // 10**9",
    "times[:rows, None] - times[:keys] < 2**31",
    "table[j.long() % 8] > 0",
)
FILLS = ("-math.inf", "-math.inf", "-1e9", "-1e4", "torch.finfo(s.dtype).min", "-30.0")
MASKINGS = (
    "s = s.masked_fill(~m, {fill})",
    "s = torch.where(m, s, {fill})",
    "s.masked_fill_(m == 0, {fill})",
    "s = s + torch.where(m, 0.0, {fill})",
    "s += torch.zeros(m.shape).masked_fill(m.logical_not(), {fill})",
    "s = s + (1 - m.float()) * -1e4",
    "alias = s.view_as(s); alias.masked_fill_(~m, {fill})",
)
SCORE_OPS = (
    "s = s * 0.5",
    "s /= {c}",
    "s = s / 2000",
    "s = 1 - s.clamp(min=-9)",
    "s = {c} * torch.tanh(s / {c})",
    "s.clamp_(max={c})",
    "s = s + bias[:rows, :keys]",
    "s = torch.sub(s, bias[1, :keys], alpha=2)",
    "s = s - (i - j).abs() * 0.25",
    "s = s - (times[:rows, None] - times[:keys]).abs() / 2.6e9",
    "s = s + table[(i - j).clamp(-8, 7).long()]",
    "s = s * math.log(keys)",
    "s = s.transpose(-1, -2).contiguous().transpose(-1, -2)",
    "s[..., 0] += 1",
)
OPERAND_OPS = (
    "q = q * 0.5",
    "q.mul_(0.5)",
    "k = k / 2",
    "other.mul_(2)",
    "k[:, :, 0] = 0.5",
    "v = v.flip(2)",
    "v = v[..., 8:]",
    "v = k[..., :8]",
    "q = q.transpose(1, 2).contiguous().transpose(1, 2)",
    "k, v = torch.cat([k[:, :, 1:], k[:, :, :1]], 2), v.clone()",
    "q, k = q[..., ::2], k[..., ::2]",
)
GROUPINGS = (
    "k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))",
    "k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))",
    "k, v = (x.repeat(1, q.shape[1] // x.shape[1], 1, 1) for x in (k, v))",
)
PRODUCTS = (
    "s = q @ k.mT",
    "s = torch.einsum('bhqd,bhkd->bhqk', q, k)",
    "s = (k @ q.mT).mT",
    "s = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2])",
)
ENDINGS = (
    "out = s.softmax(-1) @ v",
    "out = s.softmax(-1) @ v",
    "out = s.softmax(-1).nan_to_num() @ v",
    "out = s.softmax(-1).masked_fill(~m, 0) @ v",
    "out = torch.einsum('bhqk,bhkd->bqhd', s.softmax(-1), v)",
    "w = (s - s.amax(-1, keepdim=True)).exp_(); out = w @ v / w.sum(-1, keepdim=True)",
    "w = s.softmax(-1); out = w @ v; w.mul_(2); out = out + w[..., :1]",
    "out = s.softmax(-1); kept = out; out = out @ v; out += kept.sum(-1, keepdim=True)",
)
SDPAS = (
    "out = sdpa(q, k, v, attn_mask=m)",
    "out = sdpa(q, k, v, attn_mask=torch.where(m, 0.0, {fill}), scale=0.5)",
    "out = sdpa(q, k, v, attn_mask=bias[:rows, :keys].masked_fill(~m, -math.inf))",
    "out = sdpa(q, k, v, is_causal=True)",
)
AFTERWARDS = ("", "", "out = out.transpose(1, 2).flatten(2)", "out += 1", "other.add_(1)", "v.zero_()")


@dataclass
class Program:
    seed: int
    source: str
    dynamic: bool | None
    calls: list[dict]

    def function(self):
        names = {"torch": torch, "math": math, "sys": sys, "sdpa": torch.nn.functional.scaled_dot_product_attention}
        exec(compile(self.source, f"<program {self.seed}>", "exec"), names)
        return names["program"]

    def inputs(self, number):
        """Fresh tensors with the same elements each time, as a program may write to them."""
        call, generator = self.calls[number], torch.Generator().manual_seed(self.seed * 8 + number)

        def normal(*shape):
            return torch.randn(shape, generator=generator)

        batch, rows, keys = call["batch"], call["rows"], call["keys"]
        q = normal(batch, call["heads"], rows, HEAD_DIM) / 2
        k, v, other = (normal(batch, call["kv_heads"], keys, HEAD_DIM) for _ in range(3))
        other = {"k": k.view_as(k), "half of v": v[..., 8:], None: other}[call["alias"]]
        n = torch.randint(-1, keys + 2, (batch,), generator=generator).to(call["width"])
        n += call["huge"] * 2**32 * (n.dtype == torch.int64)
        times = 1_700_000_000_000 + torch.randint(0, 5 * 10**9, (48,), generator=generator)
        return q, k, v, other, n, times, normal(48, 48) > -0.5, normal(48, 48), normal(16), call["position"]


def draw(seed):
    chance = random.Random(seed)

    def line(choices):
        return chance.choice(choices).format(c=chance.randint(2, 6), fill=chance.choice(FILLS))

    def mask():
        parts = [f"({line(MASKS)})" for _ in range(chance.choice((1, 1, 2, 2, 3)))]
        return f"m = {chance.choice((' & ', ' & ', ' | ')).join(parts)}"

    def some(choices):
        return [line(choices) for _ in range(chance.choice((0, 0, 1, 1, 2)))]

    lines = [*some(OPERAND_OPS), line(GROUPINGS), mask()]
    if chance.random() < 0.25:
        lines += ["m = m[None] if m.dim() == 1 else m", line(SDPAS)]
    else:
        lines += [line(PRODUCTS), *["other.mul_(2)"] * (chance.random() < 0.1), *some(SCORE_OPS), line(MASKINGS)]
        lines += [mask(), line(MASKINGS)] if chance.random() < 0.2 else []
        lines += [*(some(SCORE_OPS) if chance.random() < 0.4 else []), line(ENDINGS)]
    lines += [line(AFTERWARDS), "return out"]
    header = HEADER.format(dtype=chance.choice(("torch.int64", "torch.int64", "torch.int32", "torch.int16")))
    heads, kv_heads = chance.choice(((1, 1), (2, 2), (2, 1), (4, 2)))
    shared = {"heads": heads, "kv_heads": kv_heads, "batch": chance.choice((1, 2, 3)), "width": chance.choice(INTEGERS)}
    rows, keys, calls = chance.choice((1, 1, 5, 7, None)), chance.randint(7, 20), []
    for step in (0, 2, 3):  # The lengths change between odd and even.
        sizes = {"rows": rows or keys + step, "keys": keys + step, "position": chance.randint(2, 24)}
        alias = chance.choice((None, None, None, "k", "half of v"))
        calls.append(shared | sizes | {"alias": alias, "huge": chance.random() < 0.2})
    dynamic = chance.choice((True, True, None, False))
    source = header + "".join(f"    {text}\n" for text in lines if text)
    return Program(seed, source, dynamic, calls[:1] * 2 if dynamic is False else calls)
