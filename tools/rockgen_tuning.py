"""The part of the rockgen command that prints tuning keys, tuning spaces and the picture of the key tiles."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rockgen.core.masks import BOUNDS
from rockgen.core.spec import Lengths
from rockgen.driver.database import Chip
from rockgen.driver.lookup import tuned_options
from rockgen.driver.options import Options, resolve
from rockgen.driver.source import Source, read_source
from rockgen.errors import RockgenError
from rockgen.frontends.problem import Problem
from rockgen.frontends.tuning_keys import stated_key
from rockgen.tools.console import note
from rockgen.tuning.key_tiles import draw


def emit(given: Problem | Source, what: str, flags: Mapping[str, Any], values: Mapping[str, Any]) -> str:
    source, options = read_source(given), resolve(**flags)
    if isinstance(given, Problem) and given.linear:
        raise RockgenError("linear attention has no tiling to tune or draw")
    if what == "tuning-key":
        text = _keys(given, options)
    elif what == "tuning-space":
        text = _spaces(source, options, values["emit_tuning_space"])
    else:
        lengths = given.lengths if isinstance(given, Problem) else {name: values.get(name) for name in BOUNDS}
        text = _pictures(source, tuned_options(source, options), lengths)
    if not text:
        raise RockgenError(f"{source.name} holds no attention, or is past the gridwise stage")
    return text


def _keys(source: Problem | Source, options: Options) -> str:
    if isinstance(source, Problem):
        chip, keys = Chip.named(options.arch, options.num_cu, options.num_chiplets), [stated_key(source)]
    else:
        from rockgen.driver.attentions import graph_keys

        chip, found = graph_keys(source, options)
        keys = list(dict.fromkeys(key for key, _ in found))
    return "".join("\t".join(map(str, (*chip, key))) + "\n" for key in keys)


def _spaces(source: Source, options: Options, kind: str) -> str:
    from rockgen.driver.attentions import spaces

    found = spaces(source, options, kind)
    return "".join(f"# {key}\n" * (len(found) > 1) + "\n".join(configs) + "\n" for key, configs in found.items())


def _pictures(source: Source, options: Options, lengths: Lengths) -> str:
    from rockgen.driver.attentions import plans_in

    with plans_in(source, options) as plans:
        if any(plan.attention.masks.last_valid_kv_index for plan in plans) and not lengths["last_valid_kv_index"]:
            note("the cache is drawn full; -last_valid_kv_index gives other lengths")
        return "\n".join(dict.fromkeys(draw(plan, lengths) for plan in plans))
