"""A layout as the attributes of rock.view and rock.place."""

from __future__ import annotations

from torch_mlir import ir

from rockgen.core.views import Layout, Mode
from rockgen.dialect.errors import require


def layout_attributes(layout: Layout) -> dict[str, ir.Attribute]:
    def per_axis(field: str) -> ir.Attribute:
        arrays = [ir.DenseI64ArrayAttr.get([getattr(mode, field) for mode in axis]) for axis in layout.axes]
        return ir.ArrayAttr.get(arrays)

    attributes = {"sizes": per_axis("size"), "strides": per_axis("stride")}
    if layout.offset:
        attributes["offset"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), layout.offset)
    return attributes


def read_layout(attributes: ir.OpAttributeMap) -> Layout:
    def per_axis(name: str) -> list[list[int]]:
        arrays = list(attributes[name])
        require(
            all(isinstance(array, ir.DenseI64ArrayAttr) and len(array) for array in arrays),
            f"{name} must hold one non-empty array<i64> per axis",
        )
        return [list(array) for array in arrays]

    sizes, strides = per_axis("sizes"), per_axis("strides")
    require(list(map(len, sizes)) == list(map(len, strides)), "sizes and strides must have the same structure")
    axes = tuple(tuple(map(Mode, *pair)) for pair in zip(sizes, strides, strict=True))
    return Layout(axes, attributes["offset"].value if "offset" in attributes else 0)
