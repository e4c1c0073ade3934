"""rock-to-gridwise: gives each attention a target and a tiling.

    %o = "rock.attention"(%q, %k, %v) ({...}) {causal}

becomes

    %o = "rock.gridwise_attention"(%q, %k, %v) ({...})
         {causal, arch = "gfx942", tiling = {blockM = 256, blockN = 64, waves = 8, matrix = "32x32x8", ...}}
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rockgen.core.conditions import with_condition_apart
from rockgen.core.listed_keys import with_rows_apart
from rockgen.core.spec import AttentionSpec
from rockgen.dialect import GridwiseAttentionOp, signature
from rockgen.dialect.attributes import set_attributes, to_attribute
from rockgen.dialect.backward_conversion import read_backward
from rockgen.dialect.fused_maps import read_fused_spec
from rockgen.dialect.gemm_conversion import read_gemm
from rockgen.dialect.operations import MAP_OPS, find_ops, replace_op, rewrite_each
from rockgen.errors import Unsupported
from rockgen.passes.graph_options import perf_config_for, target_attributes, target_for
from rockgen.passes.planning.backward_plan import choose_backward
from rockgen.passes.planning.choose import choose_plan
from rockgen.passes.planning.fusion_plan import choose_fused
from rockgen.passes.planning.gemm_choice import choose_gemm_plans
from rockgen.passes.planning.kernel_plan import Plan
from rockgen.passes.planning.key import tuned_for, tuning_key
from rockgen.passes.planning.splits import splits_at_launch
from rockgen.passes.planning.tile_kinds import choose_kinds, wants_kinds, without_splits
from rockgen.passes.planning.tiling import GemmTiling, PerfConfig
from rockgen.passes.targets import Target


@dataclass(frozen=True)
class RockToGridwise:
    arch: str | None = None  # Else the graph's, else gfx942.
    perf_config: str | None = None
    num_cu: int | None = None
    num_chiplets: int | None = None
    spare_registers: int = 0  # Per lane, left free by a default tiling.
    tuned: tuple[tuple[str, str], ...] = ()  # A database's configurations, by "variant key", or "" for any.

    def __call__(self, module: Any, pass_: Any) -> None:
        rewrite_each(find_ops(module, "rock.attention"), pass_, self._lower)
        rewrite_each(find_ops(module, "rock.linear_attention"), pass_, self._give_target)
        rewrite_each(find_ops(module, "rock.attention_backward"), pass_, self._plan_backward)
        maps = [op for op in find_ops(module, *MAP_OPS) if "arch" not in op.attributes]
        rewrite_each(maps, pass_, lambda op: set_attributes(op, target_attributes(self.target(op))))
        rewrite_each(find_ops(module, "rock.gemm"), pass_, self._plan_gemm)

    def _plan_backward(self, op: Any) -> None:
        if "arch" not in op.attributes:
            target = self.target(op)
            config = (not self._configures_gemms and self.perf_config) or perf_config_for(op, target)
            tiling = choose_backward(read_backward(op), target, config, self.spare_registers)
            if "perfConfig" in op.attributes:
                del op.attributes["perfConfig"]
            set_attributes(op, {**target_attributes(target), "tiling": tiling.to_choices()})

    def _plan_gemm(self, op: Any) -> None:
        if "arch" not in op.attributes:
            target, text = self.target(op), self.perf_config if self._configures_gemms else None
            config = replace(PerfConfig.parse(text, GemmTiling), spare_registers=self.spare_registers)
            plans = choose_gemm_plans(read_gemm(op), target, config)
            tilings, limits = [plan.tiling.to_choices() for plan in plans], [plan.most_rows for plan in plans[:-1]]
            set_attributes(op, {**target_attributes(target), "tilings": tilings, "rowLimits": limits or None})

    @property
    def _configures_gemms(self) -> bool:
        return (self.perf_config or "").strip().startswith(GemmTiling.prefix)

    def _give_target(self, op: Any) -> None:
        """Linear attention is several kernels, each planned as it is emitted."""
        if "arch" not in op.attributes:
            if self.perf_config and not self._configures_gemms:
                raise Unsupported("takes no perf_config")
            set_attributes(op, target_attributes(self.target(op)))

    def plan(self, op: Any) -> Plan:
        """Of a packed batch, the plan for its mean number of rows."""
        return self._plan(op)[0]

    def _plan(self, op: Any) -> tuple[Plan, PerfConfig]:
        target, attention = self.target(op), read_fused_spec(op)
        config = self.config(op, attention, target)
        if attention.merged_splits:
            config = replace(config, choices=config.choices | {"splits": attention.merged_splits})

        def plan_with(fused: Sequence[str]) -> Plan:
            return choose_plan(with_condition_apart(read_fused_spec(op, fused)).typical(), target, config)

        if attention.fused.given:
            attention = read_fused_spec(op, choose_fused(attention, plan_with))
        attention = with_condition_apart(with_rows_apart(attention))
        plan = choose_plan(attention.typical(), target, config)
        if attention.is_dynamic and "splits" not in config.choices:
            return splits_at_launch(replace(plan, attention=attention), config.choices), config
        return plan, config

    def _lower(self, op: Any) -> None:
        plan, config = self._plan(op)
        added: dict[str, Any] = target_attributes(plan.target) | {"fused": list(plan.attention.fused.given) or None}
        if wants_kinds(plan, config, lists_keys=op.key_indices is not None):
            kinds, row_limits = choose_kinds(plan, replace(config, choices={}, is_hint=False))
            plan = replace(plan, tiling=without_splits(plan.tiling))
            added |= {"tileKinds": [tiling.to_choices() for tiling in kinds], "kindRows": row_limits or None}
        elif plan.splits_at_launch is not None:
            function = signature.enclosing_function(op.output)
            added["splitsAtLaunch"] = signature.derive(function, "splits", to_attribute(plan.splits_at_launch))
        added["tiling"] = plan.tiling.to_choices()
        if "perfConfig" in op.attributes:
            del op.attributes["perfConfig"]
        set_attributes(replace_op(op, GridwiseAttentionOp.OPERATION_NAME, list(op.operands)), added)

    def target(self, op: Any) -> Target:
        for name, count in (("num_cu", self.num_cu), ("num_chiplets", self.num_chiplets)):
            if count is not None and count <= 0:
                raise Unsupported(f"{name} must be positive, got {count}")
        return target_for(op, self.arch, self.num_cu, self.num_chiplets)

    def config(self, op: Any, attention: AttentionSpec, target: Target) -> PerfConfig:
        """The caller's, else the graph's, else a tuning database's, else the default."""
        if chosen := (not self._configures_gemms and self.perf_config) or perf_config_for(op, target):
            return PerfConfig.parse(chosen)
        suggested = self._suggested(attention.typical(), target)
        return suggested or PerfConfig({}, spare_registers=self.spare_registers)

    def _suggested(self, attention: AttentionSpec, target: Target) -> PerfConfig | None:
        """None if no row is for this attention, or its row does not fit."""
        names = ("", f"{tuned_for(attention)} {tuning_key(attention)}") if self.tuned else ()
        if (config := next((config for name, config in self.tuned if name in names), None)) is None:
            return None
        try:
            parsed = PerfConfig.parse(config)
            if not parsed.is_hint:
                choose_plan(attention, target, parsed)
        except (Unsupported, ArithmeticError) as refusal:
            message = "the tuning database's %.200s does not fit, so the default is used: %s"
            logging.getLogger("rockgen").warning(message, config, refusal)
            return None
        return parsed
