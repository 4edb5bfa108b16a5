"""A pass and a variant in, a C translation unit out."""

from functools import cache, lru_cache

import jinja2

from fusedgnn.codegen.c.blocks import Term, plus
from fusedgnn.codegen.c.loops import NestWriter, packed_sizes, packing, summed_outputs
from fusedgnn.codegen.c.nests import Area, LoopOrder, Nest
from fusedgnn.codegen.c.values import size
from fusedgnn.codegen.c.variant import Variant
from fusedgnn.native import CSRC
from fusedgnn.program.expr import Axis, Domain, Expr
from fusedgnn.program.form import Program
from fusedgnn.program.products import with_products

_SHORT_NEST = 128  # lines. Such a loop is compiled twice, so that edges which are in order pay nothing for their ids


@cache
def template(name: str) -> jinja2.Template:
    loader = jinja2.FileSystemLoader(CSRC / "templates")
    options = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}
    return jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, **options).get_template(name)  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def loop_order(program: Program, side: Domain) -> LoopOrder:
    return LoopOrder(with_products(program), side)


def matmul_source() -> str:
    return (CSRC / "templates" / "matmul.c").read_text(encoding="utf-8")


def draws_source() -> str:
    return (CSRC / "templates" / "draws.c").read_text(encoding="utf-8")


def sparse_features_source(bits: int) -> str:
    return f"#define FG_REAL_BITS {bits}\n" + (CSRC / "templates" / "sparse_features.c").read_text(encoding="utf-8")


def kernel_source(program: Program, side: Domain, variant: Variant) -> str:
    """C for one pass. It holds no name or text from the program, only its structure and its constants."""
    order = loop_order(program, side)
    bodies: list[list[str]] = []
    fetched: set[Expr] = set()

    def write(nests: list[Nest]) -> list[int]:
        first = len(bodies)
        for nest in nests:
            bodies.append(NestWriter(nest, order, variant, frozenset(fetched)).write())
            fetched.update(order.reads(nest))
        return list(range(first, len(bodies)))

    sweeps = [write(nests) for nests in order.sweeps]
    row_steps = [write(nests) for nests in order.row_steps]
    extents: dict[Axis, Term] = {axis: f"call->extents[{i}]" for i, axis in enumerate(program.axes)}
    sizes = {area: [size(value.axes, extents) for value in values] for area, values in order.areas.items()}
    sweep_of = {value: k for k, nests in enumerate(order.sweeps) for nest in nests for value in nest.values}
    carried = [
        {
            "sweep": sweep_of[value],
            "kind": value.attr,
            "before": plus(*sizes[Area.CARRY][:i]),
            "size": sizes[Area.CARRY][i],
        }
        for i, value in enumerate(order.areas[Area.CARRY])
    ]
    return template("kernel.c.j2").render(
        bits=variant.bits,
        num_extents=0 if variant.extents and all(variant.extents) else len(program.axes),
        bodies=bodies,
        is_unswitched=lambda body: variant.extents and len(body) < _SHORT_NEST and "edge_ids" in "".join(body),
        sweeps=sweeps,
        row_steps=row_steps,
        areas={area.value: plus(*terms) for area, terms in sizes.items()}
        | {"packed": plus(*packed_sizes(order, extents))},
        packing=list(packing(order, variant, extents)),
        carried=carried,
        summed=[len(program.operands) + i for i in summed_outputs(order)],
    )
