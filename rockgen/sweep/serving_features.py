"""The features of rockgen.attention, drawn on top of a static problem's flags."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

from rockgen.frontends.problem import BIAS_AXES
from rockgen.sweep.dice import Dice
from rockgen.sweep.features import Draft, switch

_LINEAR_KEEPS = ("t", "g", "num_heads", "seq_len", "head_dim", "transQ", "transK", "transV")


def add_serving_flags(dice: Dice, flags: Draft) -> None:
    flags.pop("with-attn-scale", None)
    if flags["t"] == "i8":
        flags["t"] = dice.choice(("f16", "bf16"))
    flags["dynamic"] = True
    for probability, feature in FEATURES:
        if dice.chance(probability):
            feature(dice, flags)


def _pages(dice: Dice, flags: Draft) -> None:
    flags["page_size"] = dice.choice((1, 2, 5, 8, 16, 16, 32, 48, 64, 64, 128, 256))
    flags["pool_layout"] = dice.choice(("hnd", "nhd"))


def _latent(dice: Dice, flags: Draft) -> None:
    flags.pop("transV", None)
    flags |= {"latent_v": True, "transK": True, "head_dim_v": min(flags["head_dim_v"], flags["head_dim_qk"])}
    if flags["g"] * flags["num_heads_q"] * flags["seq_len_q"] * flags["seq_len_k"] < 2**16 and dice.chance(0.6):
        flags |= {"head_dim_qk": 576, "head_dim_v": 512}


def _fp8(dice: Dice, flags: Draft) -> None:
    flags["kv_type"] = dice.choice(("e4m3", "e4m3fnuz"))
    if dice.chance(0.8):
        flags["kv_scale"] = dice.choice(("tensor", "head", "token"))


def _packed(axis: str) -> Callable[[Dice, Draft], None]:
    def pack(dice: Dice, flags: Draft) -> None:
        if axis == "k" and ("page_size" in flags or dice.chance(0.1 if "cu_seqlens_q" in flags else 0.9)):
            return
        longest = flags[f"seq_len_{axis}"]
        lengths = [longest, *(dice.between(0, longest) for _ in range(flags["g"] - 1))]
        dice.shuffle(lengths)
        flags[f"cu_seqlens_{axis}"] = list(accumulate(lengths, initial=0))
        flags[f"seq_len_{axis}"] = sum(lengths) + dice.choice((0, 0, 0, 3))

    return pack


def _left_padding(dice: Dice, flags: Draft) -> None:
    lasts = flags.get("last_valid_kv_index", [flags["seq_len_k"] - 1] * flags["g"])
    flags["first_valid_kv_index"] = [dice.between(-1, last + 1) for last in lasts]


def _bottom_right(dice: Dice, flags: Draft) -> None:
    if "prefix_offset" not in flags:
        flags["bottom_right"] = True


def _bias_form(dice: Dice, flags: Draft) -> None:
    if axes := [axis for axis in BIAS_AXES if dice.chance(0.4)]:
        flags["bias_broadcast"] = ",".join(axes)
    flags["bias_type"] = dice.choice(("f32", "bool", flags["t"]))


def _softcap(dice: Dice, flags: Draft) -> None:
    flags["softcap"] = dice.choice((1.5, 30.0, 50.0))


def _sparse(dice: Dice, flags: Draft) -> None:
    if "cu_seqlens_q" not in flags and "cu_seqlens_k" not in flags:
        flags["block_density"] = dice.choice((0.0, 0.2, 0.5, 0.5, 0.8, 1.0))
        flags["block_size"] = ",".join(str(dice.choice((16, 32, 48, 64, 128, 128))) for _ in "qk")
        if dice.chance(0.5):
            flags["block_lists"] = True


def _linear(dice: Dice, flags: Draft) -> None:
    """It takes none of the other features."""
    for name in [name for name in flags if name not in _LINEAR_KEEPS and name.rsplit("_", 1)[0] not in _LINEAR_KEEPS]:
        del flags[name]
    flags["linear"] = True
    if dice.chance(0.6):
        length = min(max(flags["seq_len_q"], flags["seq_len_k"] // flags["num_heads_q"]), 600)
        flags |= {"causal": True, "seq_len_q": length, "seq_len_k": length}
    if dice.chance(0.3):
        flags["linear_eps"] = dice.choice((1e-6, 0.5))


FEATURES: tuple[tuple[float, Callable[[Dice, Draft], None]], ...] = (
    (0.4, _pages),
    (0.18, _latent),
    (0.25, _fp8),
    (0.2, _left_padding),
    (0.25, _packed("q")),
    (1.0, _packed("k")),
    (0.35, _bottom_right),
    (0.15, _bias_form),
    (0.18, switch("alibi")),
    (0.18, _softcap),
    (0.22, switch("sinks")),
    (0.25, _sparse),
    (0.08, _linear),
)
