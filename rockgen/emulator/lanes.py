"""Instructions that move values between lanes, and DPP, which does so for an ALU instruction's first source."""

import re

import numpy as np

from rockgen.emulator.faults import EmulatorError, Fault, first_lane
from rockgen.emulator.machine import Machine, Reader, Step, Writer, join_words
from rockgen.emulator.numerics import U32, Array, select
from rockgen.emulator.operands import Decoder, parse_integer
from rockgen.emulator.operation_tables import Function, bind
from rockgen.emulator.waits import Entry, Queue

_NO_LANE = -1


def _dpp_lanes(d: Decoder) -> Array:
    """The lane that each lane reads."""
    size = d.target.lanes
    lane = np.arange(size)
    row, column = lane & ~15, lane & 15
    for name, group in (("quad_perm", 4), ("dpp8", 8)):
        if name in d.modifiers:
            return lane - lane % group + np.array(d.integers(name, group, limit=group))[lane % group]
    for name, flipped in (("row_mirror", 15), ("row_half_mirror", 7)):
        if d.flag(name):
            return lane ^ flipped
    patterns = {
        "row_shl": lambda n: np.where(column + n < 16, lane + n, _NO_LANE),
        "row_shr": lambda n: np.where(column >= n, lane - n, _NO_LANE),
        "row_ror": lambda n: row + (column - n) % 16,
        "row_share": lambda n: row + n % 16,
        "row_newbcast": lambda n: row + n % 16,
        "row_xmask": lambda n: lane ^ (n % 16),
        "row_bcast": lambda n: np.where(lane > n, row - 1 if n == 15 else 31, _NO_LANE),
        "wave_shl": lambda n: np.where(lane + 1 < size, lane + 1, _NO_LANE),
        "wave_shr": lambda n: lane - 1,
        "wave_rol": lambda n: (lane + 1) % size,
        "wave_ror": lambda n: (lane - 1) % size,
    }
    for name, pattern in patterns.items():
        if name in d.modifiers:
            return pattern(d.integer(name) % 32)
    raise EmulatorError("unknown DPP control")


class Dpp:
    """A lane whose source lane is missing or inactive reads 0 under bound_ctrl, and otherwise keeps its old result."""

    def __init__(self, d: Decoder) -> None:
        self.reads_zero = "dpp8" in d.modifiers or d.flag("bound_ctrl")
        origin = _dpp_lanes(d)
        lane = np.arange(d.target.lanes)
        rows, banks = d.integer("row_mask", 15), d.integer("bank_mask", 15)
        self.enabled = ((rows >> (lane // 16)) & (banks >> (lane // 4 % 4)) & 1).astype(bool)[None, :]
        self.exists, self.origin = (origin != _NO_LANE)[None, :], np.maximum(origin, 0)
        self.reads_inactive = bool(d.integer("fi"))

    def apply(self, function: Function, sources: list[Reader], results: list[Writer]) -> Step:
        is_plain = self.exists.all() and self.enabled.all() and len(results) == 1

        def step(m: Machine) -> None:
            active, valid = m.active, self.exists
            if is_plain and active is None:
                moved = m.spread(sources[0](m)).take(self.origin, axis=1)
                results[0](m, function(moved, *[read(m) for read in sources[1:]]))
                return
            if active is not None and not self.reads_inactive:
                valid = valid & active[:, self.origin]
            first = m.spread(sources[0](m)).take(self.origin, axis=1)
            first = first if valid.all() else np.where(valid, first, 0)
            values = function(first, *[read(m) for read in sources[1:]])
            written = self.enabled if self.reads_zero else self.enabled & valid
            if not written.all():
                m.active = m.spread(written) if active is None else written & active
            for write, value in zip(results, values if len(results) > 1 else [values], strict=True):
                write(m, value)
            m.active = active

        return step


def _build_read_lane(d: Decoder) -> Step:
    result, source, *choice = d.expect(3 if d.name == "v_readlane_b32" else 2)
    index, read = d.register(result, 1, "s", write=True), d.source(source, "u32")
    read_lane = d.source(choice[0], "u32") if choice else None

    def step(m: Machine) -> None:
        lane = read_lane(m)[:, 0] % m.lanes if read_lane else 0 if m.active is None else m.active.argmax(axis=1)
        m.s[index, m.rows, 0] = m.spread(read(m))[np.arange(m.count), lane]

    return step


def _build_write_lane(d: Decoder) -> Step:
    result, source, choice = d.expect(3)
    index, read, read_lane = d.register(result, 1, "v", write=True), d.source(source, "u32"), d.source(choice, "u32")

    def step(m: Machine) -> None:
        m.v[index, m.waves, read_lane(m)[:, 0] % m.lanes] = read(m)[:, 0]

    return step


def _build_count_below(d: Decoder) -> Step:
    result, mask, start = d.expect(3)
    first = 32 if "hi" in d.name else 0
    below = np.array([[2 ** min(max(lane - first, 0), 32) - 1 for lane in range(d.target.lanes)]], U32)
    sources = [d.source(mask, "u32"), d.source(start, "u32")]
    d.register(result, 1, "v", write=True)
    return bind(lambda a, b: np.bitwise_count(a & below) + b, sources, [d.destination(result, "u32")])


def _build_swap(d: Decoder) -> Step:
    """Swaps two registers; the permlane forms swap the odd runs of 16 or 32 lanes of one with the other's even runs."""
    operands, kind = d.expect(2), "u" + d.name[-2:]
    for operand in operands:
        d.register(operand, 1, "v", half=operand.half)
    read_a, read_b = (d.source(operand, kind) for operand in operands)
    write_a, write_b = (d.destination(operand, kind) for operand in operands)
    run = int(d.name[10:12]) if "permlane" in d.name else 0
    if run >= d.target.lanes:
        raise EmulatorError("this target has no such instruction")
    lane = np.arange(d.target.lanes)
    partner, odd = lane ^ run, (lane & run != 0)[None, :]
    reads_inactive = bool(d.integer("fi"))
    d.flag("bound_ctrl")

    def step(m: Machine) -> None:
        a, b = read_a(m), read_b(m)
        from_a, from_b = a.take(partner, axis=1), b.take(partner, axis=1)
        if run:
            if m.active is not None and not reads_inactive and (m.active != m.active[:, partner]).any():
                row, place = first_lane(m.active & ~m.active[:, partner])
                raise Fault("swaps with an inactive lane", row=row, lane=place)
            from_b, from_a = select(odd, from_b, a), select(odd, b, from_a)
        write_a(m, from_b)
        write_b(m, from_a)

    return step


def _gather(values: Array, origin: Array) -> Array:
    """values[wave, origin[wave, lane]]"""
    if (origin == origin[0]).all():
        return values.take(origin[0], axis=1)
    return np.take_along_axis(values, origin.astype(np.intp), axis=1)


def _build_permute_rows(d: Decoder) -> Step:
    result, source, *choices = d.expect(3 if "var" in d.name else 4)
    index, read = d.register(result, 1, "v", write=True), d.source(source, "u32")
    selectors = [d.source(choice, "u32") for choice in choices]
    reads_inactive, reads_zero = d.integers("op_sel", 4)[:2]
    crossing = 16 * ("x16" in d.name)

    def step(m: Machine) -> None:
        column = selectors[0](m)
        if len(selectors) == 2:
            column = join_words(column, selectors[1](m)) >> (4 * (m.lane_ids & 15))
        origin = ((m.lane_ids & 48) ^ crossing) + (column & 15).astype(U32)
        values = _gather(m.spread(read(m)), origin)
        if m.active is None or reads_inactive:
            m.write(index, values)
        else:
            valid = _gather(m.active, origin)
            m.write(index, values * valid, None if reads_zero else valid)

    return step


def _swizzle_lanes(text: str, lanes: int) -> Array:
    lane = np.arange(lanes)
    found = re.fullmatch(r"swizzle\((\w+),(.*)\)", text)
    mode, fields = (found[1], [field.strip(' "') for field in found[2].split(",")]) if found else ("", [])
    if mode == "BITMASK_PERM" and re.fullmatch("[01pi]{5}", fields[0]):
        keep, force, flip = (int("".join("01"[c in on] for c in fields[0]), 2) for on in ("pi", "1", "i"))
        return ((lane & (keep | 32)) | force) ^ flip
    values = [parse_integer(field) % 64 for field in fields]
    if mode == "QUAD_PERM" and len(values) == 4:
        return (lane & ~3) + np.array(values)[lane & 3] % 4
    if mode in ("SWAP", "REVERSE") and len(values) == 1:
        return lane ^ (values[0] - (mode == "REVERSE")) % 32
    if mode == "BROADCAST" and len(values) == 2 and values[0] in (2, 4, 8, 16, 32):
        return lane - lane % values[0] + values[1] % values[0]
    raise EmulatorError(f"unknown swizzle '{text}'")


def _build_lds_crossbar(d: Decoder) -> Step:
    """These go through the LDS unit and its counter, but touch no LDS memory. Inactive lanes supply 0."""
    is_swizzle, pushes = d.name == "ds_swizzle_b32", d.name == "ds_permute_b32"
    result, *inputs = d.expect(2 if is_swizzle else 3)
    index, data = d.register(result, 1, "v", write=True), d.register(inputs[-1], 1, "v")
    address = d.register(inputs[0], 1, "v")
    fixed = _swizzle_lanes(d.modifiers.pop("offset", ""), d.target.lanes)[None, :] if is_swizzle else None
    offset = d.integer("offset") % 65536
    d.queue, entry = Queue.LDS, Entry(d.writes, d.instruction)

    def step(m: Machine) -> None:
        other = ((m.v[address, m.rows] + offset) >> 2) % m.lanes if fixed is None else fixed
        values = m.v[data, m.rows]
        if pushes:
            rows, columns = np.nonzero(np.ones(values.shape, bool) if m.active is None else m.active)
            moved = np.zeros_like(values)
            moved[rows, other[rows, columns]] = values[rows, columns]
        else:
            moved = _gather(values if m.active is None else values * m.active, other)
        m.write(index, moved)
        m.outstanding.issue(Queue.LDS, entry)

    return step


_BUILDERS = {
    name: build
    for build, names in (
        (_build_read_lane, "v_readlane_b32 v_readfirstlane_b32"),
        (_build_write_lane, "v_writelane_b32"),
        (_build_count_below, "v_mbcnt_lo_u32_b32 v_mbcnt_hi_u32_b32"),
        (_build_swap, "v_swap_b32 v_swap_b16 v_permlane16_swap_b32 v_permlane32_swap_b32"),
        (_build_permute_rows, "v_permlane16_b32 v_permlanex16_b32 v_permlane16_var_b32 v_permlanex16_var_b32"),
        (_build_lds_crossbar, "ds_swizzle_b32 ds_bpermute_b32 ds_permute_b32"),
    )
    for name in names.split()
}


def build_lane_move(d: Decoder) -> Step | None:
    return _BUILDERS[d.name](d) if d.name in _BUILDERS else None
