"""The part of the rockgen command that prints tuning keys, tuning spaces and the picture of the key tiles."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rockgen.driver.options import Options, resolve
from rockgen.driver.source import Source, read_source
from rockgen.errors import RockgenError
from rockgen.frontends.problem import Problem
from rockgen.tools.console import note
from rockgen.tuning.keys import Chip, key_line, problem_key
from rockgen.tuning.lookup import tuned_options
from rockgen.tuning.tiles import Bounds


def emit(given: Problem | Source, what: str, flags: Mapping[str, Any], values: Mapping[str, Any]) -> str:
    source, options = read_source(given), resolve(**flags)
    if what == "tuning-key":
        text = _keys(source, options)
    elif what == "tuning-space":
        text = _spaces(source, options, values["emit_tuning_space"])
    else:
        text = _pictures(source, tuned_options(source, options), values)
    if not text:
        raise RockgenError(f"{source.name} holds no attention, or is past the gridwise stage")
    return text


def _keys(source: Source, options: Options) -> str:
    if isinstance(source.content, Problem):
        chip, keys = Chip.named(options.arch, options.num_cu, options.num_chiplets), [problem_key(source.content)]
    else:
        from rockgen.tuning.attentions import graph_keys

        chip, found = graph_keys(source, options)
        keys = list(dict.fromkeys(key for key, _ in found))
    return "".join(key_line(chip, key) + "\n" for key in keys)


def _spaces(source: Source, options: Options, kind: str) -> str:
    from rockgen.tuning.attentions import spaces

    found = spaces(source, options, kind)
    return "".join(f"# {key}\n" * (len(found) > 1) + "\n".join(configs) + "\n" for key, configs in found.items())


def _pictures(source: Source, options: Options, values: Mapping[str, Any]) -> str:
    from rockgen.tuning.attentions import plans_in
    from rockgen.tuning.picture import draw

    is_problem = isinstance(source.content, Problem)
    given = {name: getattr(source.content, name, None) if is_problem else values.get(name) for name in Bounds._fields}
    with plans_in(source, options) as plans:
        if (
            not is_problem
            and any(plan.attention.masks.last_valid_kv_index for plan in plans)
            and not given["last_valid_kv_index"]
        ):
            note("the cache is drawn full; -last_valid_kv_index gives other lengths")
        return "\n".join(dict.fromkeys(draw(plan, given) for plan in plans))
