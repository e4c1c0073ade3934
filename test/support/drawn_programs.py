"""Random PyTorch programs around an attention, as source text, with the inputs of several calls."""

import math
import random
import sys
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

import torch

HEAD_DIM = 16
FLOATS = (torch.float32,) * 4 + (torch.float16, torch.bfloat16)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
HEADER = """def program(q, k, v, other, n, times, stored, bias, table, position):
    rows, keys = q.shape[2], k.shape[2]
    i, j = torch.arange(rows, dtype={dtype})[:, None], torch.arange(keys, dtype={dtype})
    n, heads = n.view(-1, 1, 1, 1), torch.arange(q.shape[1]).view(-1, 1, 1)
    documents = (times % 3 == 0).cumsum(0)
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
    "j < i",
    "j >= i",
    "j < 2",
    "j >= keys - n",
    "j - n < 0",
    "j + n > 4",
    "j <= n - 1",
    "j <= n * 100",
    "j <= -n",
    "j <= n // 2",
    "j <= n % {c}",
    "j <= n.int()",
    "j < n.float() / 2",
    "j != n",
    "j <= i + heads",
    "j <= torch.maximum(i, n)",
    "j <= position % keys",
    "j <= position // {c}",
    "j <= min(position, keys - 2)",
    "j >= max(0, keys - {c})",
    "j < (keys + 1) // 2",
    "j < keys / 2",
    "j * 2 <= i * 3",
    "j * 9000 > i",
    "(j & 1) == (i & 1)",
    "(j >> 1) <= (i >> 1)",
    "(j <= i) ^ (j < 2)",
    "(j // 4 - i // 4).abs() + (j % 4 - i % 4).abs() <= 2",
    "torch.fmod(j - i, {c}) >= 0",
    "(j / 2).round() <= i",
    "j.to(torch.uint8) - 3 < 9",
    "j.roll(1) <= i",
    "torch.arange(keys, 0, -1) > i",
    "torch.arange(0, 2 * keys, 2) <= i + {c}",
    "torch.linspace(0, 1, keys) < 0.6",
    "torch.ones(rows, keys).cumsum(1) <= i + 1",
    "torch.full((rows, keys), -math.inf).triu({c}) == 0",
    "torch.ones(48, 48).tril()[keys - rows : keys, :keys].bool()",
    "torch.nn.functional.pad(stored[0, : keys - 2], (2, 0), value=True)",
    "torch.cat([stored[:rows, :3], j[3:] <= i], 1)",
    "stored[:12, :12].repeat_interleave(4, 0).repeat_interleave(4, 1)[:rows, :keys]",
    "stored[i.long() // 2, j.long() // 2]",
    "stored[: q.shape[0], None, None, :keys]",
    "stored[:rows, :1]",
    "stored[:rows, : 2 * keys : 2]",
    "stored[position, :keys]",
    "stored.to(torch.uint8)[:rows, :keys] * 200 > 100",
    "documents[:rows, None] == documents[:keys]",
    "k[:, :1, None, :, 0] > -1",
)
FILLS = ("-math.inf", "-math.inf", "-1e9", "-1e4", "lowest", "-30.0")
MASKINGS = (
    "s = s.masked_fill(~m, {fill})",
    "s = torch.where(m, s, {fill})",
    "s.masked_fill_(m == 0, {fill})",
    "s = s + torch.where(m, 0.0, {fill})",
    "s += torch.zeros(m.shape).masked_fill(m.logical_not(), {fill})",
    "s = s + (1 - m.float()) * -1e4",
    "alias = s.view_as(s); alias.masked_fill_(~m, {fill})",
    "s = s - 1e9 * (~m)",
    "s = s + m.float().log()",
    "s = s * m + (~m) * -1e9",
    "s = torch.minimum(s, torch.where(m, math.inf, {fill}))",
    "s[~m.expand(s.shape)] = {fill}",
    "s = s.where(m, s.new_full((), {fill}))",
    "s = (s + torch.where(m, 0.0, {fill})).clamp(min=lowest)",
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
    "s = s * -0.5",
    "s = s.float()",
    "s = s.abs()",
    "s = s.relu()",
    "s = torch.nn.functional.leaky_relu(s, 0.1)",
    "s = torch.nn.functional.softplus(s)",
    "s = s - s.amax(-1, keepdim=True)",
    "s = s - s.mean(-1, keepdim=True)",
    "s = s * table[: q.shape[1], None, None].sigmoid()",
    "s = s / (1 + bias[:rows, :1].abs())",
    "s = s + 2.0 ** (-1.0 - heads) * (j - i)",
    "s = s + position / 8 * (j % 2)",
    "s = s + bias[:keys, :rows].T",
    "s = s + bias[i.long(), (j - i).long()]",
    "s = s + q.flip(-1) @ k.mT",
    "s = torch.where(j == i, s * 2, s)",
    "s = s.tril({c})",
    "s[:, 0] *= 0.5",
    "s[..., 1::2] -= 1",
    "s.diagonal(0, -2, -1).zero_()",
    "s = s.flip(-1)",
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
    "q = q * table[0]",
    "q = q * q.shape[-1] ** -0.5",
    "q = torch.nn.functional.normalize(q, dim=-1)",
    "k = k * bias[:keys, :1].tanh().to(k.dtype)",
    "k = k[:1].expand(k.shape)",
    "q = q[:, :1].expand(q.shape)",
    "k = k.mT.contiguous().mT",
    "k, v = v, k",
    "v = k",
    "v = v * 2",
    "v = v[..., 1:6]",
    "v.copy_(other[..., :1])",
    "k, v = k[:, :, j.long().flip(0)], v.roll(1, 2)",
    "k, v = (x.index_select(2, times[:keys] % keys) for x in (k, v))",
    "k, v = torch.cat([k, v], -1).chunk(2, -1)",
    "k, v = torch.stack([k, v], 3).unbind(3)",
    "k[:, :, position % keys] = 0.25",
    "k.index_copy_(2, times[:1] % keys, v[:, :, :1].mean(-1, keepdim=True).expand_as(k[:, :, :1]))",
    "q, k, v = q.float(), k.float(), v.float()",
    "k, v = (x.half().to(x.dtype) for x in (k, v))",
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
    "s = (q * 0.5) @ (k.transpose(-2, -1) * 2)",
    "s = torch.einsum('bqhd,bkhd->bhqk', q.transpose(1, 2), k.transpose(1, 2))",
    "s = torch.baddbmm(q.new_ones(1), q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.5).view(*q.shape[:3], keys)",
)
ENDINGS = (
    *["out = s.softmax(-1) @ v"] * 12,
    "out = s.softmax(-1).nan_to_num() @ v",
    "out = s.softmax(-1).masked_fill(~m, 0) @ v",
    "out = torch.einsum('bhqk,bhkd->bqhd', s.softmax(-1), v)",
    "w = (s - s.amax(-1, keepdim=True)).exp_(); out = w @ v / w.sum(-1, keepdim=True)",
    "w = s.softmax(-1); out = w @ v; w.mul_(2); out = out + w[..., :1]",
    "out = s.softmax(-1); kept = out; out = out @ v; out += kept.sum(-1, keepdim=True)",
    "out = s.softmax(-1, dtype=torch.float32).to(v.dtype) @ v",
    "out = s.log_softmax(-1).exp() @ v",
    # Beside -1e9, f32 loses the log of the sum, and eager's weights for an empty row would add up to its length.
    "s = s - s.amax(-1, keepdim=True); out = (s - s.logsumexp(-1, keepdim=True)).exp() @ v",
    "out = (v.mT @ s.mT.softmax(-2)).mT",
    "out = (s.softmax(-1) * m) @ v",
    "out = (s.softmax(-1) * 2) @ v",
    "out = s.softmax(-1) @ v + s.logsumexp(-1, keepdim=True).clamp(-9, 9)",
    "out = s.softmax(-1) @ v * m.any(-1, keepdim=True)",
    "w = s.softmax(-1); out = w @ v - w @ v.flip(-1)",
    "w = s.clamp(max=9).exp() * m; out = w / w.sum(-1, keepdim=True).clamp(min=1e-4) @ v",
    "w = s.clamp(max=5).exp(); out = w @ v / (1 + w.sum(-1, keepdim=True))",
    "out = torch.cat([s, table[heads].expand(*s.shape[:3], 1)], -1).softmax(-1)[..., :-1] @ v",
)
SDPAS = (
    "out = sdpa(q, k, v, attn_mask=m)",
    "out = sdpa(q, k, v, attn_mask=torch.where(m, 0.0, {fill}).to(q.dtype), scale=0.5)",
    "out = sdpa(q, k, v, attn_mask=bias[:rows, :keys].masked_fill(~m, -math.inf).to(q.dtype))",
    "out = sdpa(q, k, v, is_causal=True)",
    "out = sdpa(q, k, v)",
    "out = sdpa(q, k, v, attn_mask=m.to(q.dtype), scale=-0.25)",
    "out = sdpa(q, k, v, attn_mask=m.expand(*q.shape[:3], keys).clone(), scale=1 / position)",
    "out = sdpa(q[0], k[0], v[0], is_causal=True)[None]",
    "out = sdpa(sdpa(q, k, k, attn_mask=m), k, v, is_causal=True)",
)
LINEAR_WEIGHTS = ("", ".tril()", ".tril()", " * (j <= i)", ".masked_fill(j > i, 0)", ".tril(1)", " * m", " * 2")
LINEAR = (
    "out = q @ (k.mT @ v) / (q @ k.sum(2)[..., None] + {eps})",
    "out = torch.einsum('bhqd,bhde,bhq->bqhe', q, k.mT @ v, 1 / ((q * k.sum(2, keepdim=True)).sum(-1) + {eps}))",
    "out = q @ (k.mT @ v) / (q @ k[:, :, 1:].sum(2)[..., None] + {eps})",
    "w = (q @ k.mT){weights}; out = w @ v / (w.sum(-1, keepdim=True) + {eps})",
    "w = (q @ k.mT){weights}; out = w / w.sum(-1, keepdim=True).clamp(min={eps}) @ v",
    "w = (q @ k.mT){weights}; out = w @ v / (q @ k.sum(2)[..., None])",
)
AFTERWARDS = (
    *[""] * 3,
    "out = out.transpose(1, 2).flatten(2)",
    "out += 1",
    "other.add_(1)",
    "v[..., 0] = 0",
    "out = out.float() * 2",
    "out = out.half()",
    "out[..., 0] = 0",
    "out = out[:, :, -1]",
    "out = out.contiguous().view(-1)",
    "stored.logical_not_()",
    "n += 1",
)


@dataclass
class Program:
    seed: int
    source: str
    dtype: torch.dtype
    dynamic: bool | None
    calls: list[dict]

    def function(self):
        names = {"torch": torch, "math": math, "sys": sys, "lowest": torch.finfo(self.dtype).min}
        names |= {"sdpa": torch.nn.functional.scaled_dot_product_attention, "elu": torch.nn.functional.elu}
        exec(compile(self.source, f"<program {self.seed}>", "exec"), names)
        return names["program"]

    def inputs(self, number, dtype=None):
        """Fresh tensors with the same elements each time, as a program may write to them. `dtype` widens q, k and v."""
        call, generator = self.calls[number], torch.Generator().manual_seed(self.seed * 8 + number)

        def normal(*shape):
            return torch.randn(shape, generator=generator)

        def operand(heads, length):
            drawn = normal(batch, length, heads, HEAD_DIM).to(self.dtype).to(dtype or self.dtype).transpose(1, 2)
            return drawn if call["rows_first"] else drawn.contiguous()

        batch, rows, keys = call["batch"], call["rows"], call["keys"]
        q = operand(call["heads"], rows) / 2
        k, v, other = (operand(call["kv_heads"], keys) for _ in range(3))
        other = {"k": k.view_as(k), "half of v": v[..., 8:], None: other}[call["alias"]]
        n = torch.randint(-1, keys + 2, (batch,), generator=generator).to(call["width"])
        n += call["huge"] * 2**32 * (n.dtype == torch.int64)
        times = 1_700_000_000_000 + torch.randint(0, 5 * 10**9, (48,), generator=generator)
        return q, k, v, other, n, times, normal(48, 48) > -0.5, normal(48, 48), normal(16), call["position"]


def draw(seed):
    """The first of the seed's programs that eager PyTorch accepts: not all lines fit together."""
    chance = random.Random(seed)
    while True:
        program = _draw(seed, chance)
        with suppress(RuntimeError, IndexError):
            for number, dtype in product(range(len(program.calls)), {program.dtype, torch.float32}):
                program.function()(*program.inputs(number, dtype))
            return program


def _draw(seed, chance):
    def line(choices):
        numbers = {"c": chance.randint(2, 6), "fill": chance.choice(FILLS), "eps": chance.choice((0, 1e-6, 40.0))}
        return chance.choice(choices).format(**numbers, weights=chance.choice(LINEAR_WEIGHTS))

    def mask():
        parts = [f"({line(MASKS)})" for _ in range(chance.choice((1, 1, 2, 2, 3)))]
        return f"m = {chance.choice((' & ', ' & ', ' | ')).join(parts)}"

    def some(choices):
        return [line(choices) for _ in range(chance.choice((0, 0, 1, 1, 2)))]

    lines, kind, dtype = [*some(OPERAND_OPS), line(GROUPINGS), mask()], chance.random(), chance.choice(FLOATS)
    if kind < 0.05:
        lines += ["q, k = elu(q) + 1, elu(k) + 1", line(LINEAR)]
    elif kind < 0.3:
        lines += ["m = m[None] if m.dim() == 1 else m", line(SDPAS)]
        if chance.random() < 0.3:
            lines = [text.replace("v, ", "v, enable_gqa=True, ") if "sdpa(" in text else text for text in lines]
            lines = [text for text in lines if text not in GROUPINGS]
    else:
        lines += [line(PRODUCTS), *["other.mul_(2)"] * (chance.random() < 0.1), *some(SCORE_OPS), line(MASKINGS)]
        lines += [mask(), line(MASKINGS)] if chance.random() < 0.2 else []
        lines += [*(some(SCORE_OPS) if chance.random() < 0.4 else []), "s = s.to(v.dtype)", line(ENDINGS)]
    lines += [line(AFTERWARDS), "return out"]
    header = HEADER.format(dtype=chance.choice(("torch.int64", "torch.int64", "torch.int32", "torch.int16")))
    heads, kv_heads = chance.choice(((1, 1), (2, 2), (2, 1), (4, 2)))
    shared = {"heads": heads, "kv_heads": kv_heads, "batch": chance.choice((1, 2, 3)), "width": chance.choice(INTEGERS)}
    shared["rows_first"] = chance.random() < 0.3
    rows, keys, calls = chance.choice((1, 1, 5, 7, None)), chance.randint(7, 20), []
    for step in (0, 2, 3):  # The lengths change between odd and even.
        sizes = {"rows": rows or keys + step, "keys": keys + step, "position": chance.randint(2, 24)}
        alias = chance.choice((None, None, None, "k", "half of v"))
        calls.append(shared | sizes | {"alias": alias, "huge": chance.random() < 0.2})
    dynamic = chance.choice((True, None, False, False))
    source = header + "".join(f"    {text}\n" for text in lines if text)
    return Program(seed, source, dtype, dynamic, [calls[0]] * 2 if dynamic is False else calls)
