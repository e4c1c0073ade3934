"""The file format of saved programs and of cache entries.

    magic (8 bytes) | format (u32) | length of the header (u64) | header (JSON) | blobs | SHA-256 of all before it

Numbers are little-endian. The header is the plan: a record is {"Type": {field: value}}, and bytes and long text are
{"bytes": [start, length]} and {"text": [start, length]} within the blobs.
"""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from math import prod
from typing import Any

from rockgen.core.dtypes import DTYPES
from rockgen.core.extents import is_plain
from rockgen.errors import RockgenError
from rockgen.runtime.plan import SCALAR_FORMATS, Buffer, Copy, HostStep, Kernel, Launch, Plan, Scalar, TensorMap
from rockgen.version import __version__

FORMAT = 1
MAGIC = b"\x89rockgen"
_PREFIX = struct.Struct("<8sIQ")
_CHECKSUM_BYTES = 32
_LONG_TEXT = 256
_RECORDS = {record.__name__: record for record in (Buffer, Copy, HostStep, Kernel, Launch, Plan, Scalar, TensorMap)}


def encode(plan: Plan) -> bytes:
    blobs = bytearray()
    places: dict[bytes, list[int]] = {}

    def place(data: bytes) -> list[int]:
        if data not in places:
            places[data] = [len(blobs), len(data)]
            blobs.extend(data)
        return places[data]

    def to_json(value: Any) -> Any:
        if is_dataclass(value):
            return {type(value).__name__: {field.name: to_json(getattr(value, field.name)) for field in fields(value)}}
        if isinstance(value, tuple):
            return [to_json(item) for item in value]
        if isinstance(value, bytes):
            return {"bytes": place(value)}
        if isinstance(value, str) and len(value) > _LONG_TEXT:
            return {"text": place(value.encode())}
        return {"json": value} if isinstance(value, dict) else value

    header = json.dumps({"rockgen": __version__, "plan": to_json(plan)}).encode()
    body = _PREFIX.pack(MAGIC, FORMAT, len(header)) + header + blobs
    return body + hashlib.sha256(body).digest()


def decode(data: bytes, name: str) -> Plan:
    """`name` is the file's, for errors."""
    if not data or not data.startswith(MAGIC[: len(data)]):
        raise RockgenError(f"{name} is not a saved rockgen program")
    body, checksum = memoryview(data)[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    if len(body) < _PREFIX.size or hashlib.sha256(body).digest() != checksum:
        raise RockgenError(f"{name} is damaged: it is cut short, or its checksum does not match")
    _, version, header_bytes = _PREFIX.unpack_from(body)
    if version > FORMAT:
        raise RockgenError(f"{name} has format {version}, and rockgen {__version__} reads up to {FORMAT}: upgrade it")
    writer = __version__
    try:
        header_end = _PREFIX.size + header_bytes
        header = json.loads(bytes(body[_PREFIX.size : header_end]))
        writer = header.get("rockgen", writer)
        plan = _from_json(header["plan"], body[header_end:])
        _check(plan)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        # A later release may add a field and keep the format.
        if writer != __version__:
            raise RockgenError(f"{name} is from rockgen {writer}, and {__version__} cannot read it ({error})") from None
        raise RockgenError(f"{name} is damaged: it holds no valid program ({error})") from None
    return plan


def _from_json(value: Any, blobs: memoryview) -> Any:
    if isinstance(value, list):
        return tuple(_from_json(item, blobs) for item in value)
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "json":
        return content
    if kind in ("bytes", "text"):
        start, length = content
        _require(0 <= start <= start + length <= len(blobs), "a blob lies outside the file")
        data = bytes(blobs[start : start + length])
        return data if kind == "bytes" else data.decode()
    return _RECORDS[kind](**{field: _from_json(item, blobs) for field, item in content.items()})


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _all(kind: type, *values: object) -> bool:
    return all(isinstance(value, kind) for value in values)


def _positive(*values: object) -> bool:
    return all(isinstance(value, int) and value > 0 for value in values)


def _check(plan: Any) -> None:
    """All that the runtimes take for granted."""
    _require(isinstance(plan, Plan) and _all(str, plan.name, plan.arch) and _all(dict, plan.report), "bad header")
    _require(all(_all(str, scalar.name) and scalar.dtype in SCALAR_FORMATS for scalar in plan.scalars), "bad scalar")
    floats = {scalar.name for scalar in plan.scalars if scalar.dtype == "f32"}
    given = {scalar.name for scalar in plan.scalars if scalar.value is None} - floats
    _require(all(scalar.value is None or is_plain(scalar.value, given) for scalar in plan.scalars), "bad scalar")
    for low, high, factor in (scalar.limits for scalar in plan.scalars if scalar.limits):
        _require(_all(int, low, high, factor) and low <= high and factor > 0, "bad scalar")
    names = {scalar.name for scalar in plan.scalars} - floats

    def extents(values: Iterable[object]) -> bool:
        return all(is_plain(value, names) for value in values)

    def indices(*values: Any) -> bool:
        return _all(int, *values) and all(0 <= value < len(plan.buffers) for value in values)

    for number, low, high, complaint in plan.requirements:
        _require(extents([number]) and _all(int, low, high) and _all(str, complaint), "bad requirement")
    for buffer in plan.buffers:
        strides = buffer.shape if buffer.strides is None else buffer.strides
        _require(_all(str, buffer.name) and buffer.dtype in DTYPES and _positive(buffer.alignment), "bad buffer")
        _require(extents(buffer.shape + strides) and len(strides) == len(buffer.shape), "bad shape")
    _require(indices(*plan.arguments + plan.results) and _all(tuple, plan.results), "bad argument or result")
    places = {index for index in plan.workspaces if plan.buffers[index].lies_in is None}
    _require(all(buffer.lies_in in (None, *places) for buffer in plan.buffers), "bad workspace")
    for index, data in plan.constants:
        _require(indices(index) and _all(bytes, data), "bad constant")
        _require(len(data) == prod(plan.buffers[index].shape) * DTYPES[plan.buffers[index].dtype].size, "bad constant")
    for step in plan.steps:
        if isinstance(step, Copy):
            _require(indices(step.source, step.destination), "bad copy")
            continue
        _require(indices(*step.inputs + step.outputs) and _all(tuple, step.inputs), "a step names no buffer")
        if isinstance(step, HostStep):
            _require(_all(str, step.source), "bad host step")
            continue
        kernel = step.kernel
        _require(_all(str, kernel.name, kernel.assembly) and _all(bytes, kernel.binary), "bad kernel")
        _require(len(kernel.grid) == len(kernel.block) == 3 and extents(kernel.grid), "bad grid")
        _require(_positive(*kernel.block) and _all(int, kernel.lds_bytes, step.dynamic_lds_bytes), "bad launch")
        for dtype, value in step.scalars:
            _require(
                dtype in SCALAR_FORMATS and (extents([value]) or (dtype == "f32" and value in floats)), "bad scalar"
            )
        for map_ in step.tensor_maps:
            _require(indices(map_.buffer) and map_.dtype in DTYPES and _all(int, map_.swizzle), "bad map")
            _require(_positive(*map_.box) and extents([map_.offset, *map_.sizes, *map_.strides]), "bad map")
