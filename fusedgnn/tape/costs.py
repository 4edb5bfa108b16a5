"""The cost model: every size at which a choice between a kernel and torch changes.

It reads sizes alone, so a call always gets the same answer. Each number says where it comes from: "timed" is a
comparison of whole steps on two x86 cores, and "reasoned" has not been timed.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedgnn.tape.form import ENDS, Node, walk
from fusedgnn.tape.known import contents

#: For tests: fuse whatever can be fused, however small.
IGNORES_SIZES = False

# Regions

PRODUCTS = frozenset({"linear", "matmul", "mm", "bmm", "einsum", "tensordot", "bilinear", "conv1d", "conv2d"})
NARROW = 4  # values per edge, such as a weight or an offset. Timed: a region that spares fewer never gains
UNKNOWN_SIZE = 1 << 20  # edges in compiled code, which serves every size. Reasoned: above every threshold
MOST_IDLE_CALLS = 256  # in a row, in one method. Timed: watching adds 45% to a call on tiny tensors
MOST_UNWATCHED_CALLS = 64  # of an idle model, in a row. Reasoned: the next one's watching then costs under 1%
_FEWEST_SELECTED = 1 << 16  # values. Timed: on fewer, the faster spelling of a gather does not repay the watching
_HASTENED_PER_CALL = 1 << 11  # values. Timed: each saves about 4 ns, and watching a call takes 8 us
_FEWEST_VALUES = 1 << 19  # spared. Timed: torch makes fewer in less time than recording and grouping the edges take
_FEWEST_FOR_A_NETWORK = 1 << 15  # gathered values. Reasoned: below it, the look takes a tenth of the gather's time
_PER_VALUE_MADE = 16  # multiplications that last as long as torch takes to make a value. Timed
_USUAL_WIDTH = 32  # that a narrow gather is taken to grow to. Reasoned: the smallest common hidden width
_WIDEST_STEP = 512  # values per edge. Timed on potentials: a wider row is cut into parts, and each is recorded
_LEAST_DEGREE = 1.5  # Timed: a product that the gradient repeats loses on rows that are picked once, as by experts
_MOST_INDICES = 3  # of a decoder. Timed: a network on more embeddings, as in click models, loses
_WIDE_SCATTER = 128  # values per edge. Timed: at this width a kernel is 1.4 to 2.9 times as fast as torch
_TABLE_COPIES = 8  # that a kernel sums a table's gradient in, and so has to clear and add up


def region_pays(edges: int, width: int, ignores_sizes: bool, is_recorded: bool = False) -> bool:
    """Whether sparing that many values for each edge repays the set-up, of which recording is half."""
    if IGNORES_SIZES or ignores_sizes:
        return edges * width > 0
    credit = width if is_recorded else min(width, _WIDEST_STEP + (width - _WIDEST_STEP) // 8)
    return width >= NARROW and edges * credit > _FEWEST_VALUES >> is_recorded


def spared_by_a_gather(edges: int, rows: int, width: int, is_constant: bool = False) -> int:
    """Less the copy of the table, or else the gather itself. One constant per node, such as a degree, does not grow."""
    spared = 2 * NARROW if is_constant and width == 1 else grown(width)
    return spared - spared * min(rows, edges) // (2 * max(edges, 1))


def respelling_pays(values: int) -> bool:
    return IGNORES_SIZES or values >= _FEWEST_SELECTED


def _repays(size: int, least: int, is_first: bool) -> bool:
    """Timed: until a call has deferred anything, a gain must be four times as large, to repay watching the rest."""
    return size >= (4 * least if is_first else least)


def watching_pays(hastened: int, calls: int) -> bool:
    """If all that it does is to draw or gather so many values faster."""
    return hastened >= max(calls * _HASTENED_PER_CALL, _FEWEST_DRAWS)


def is_another_piece(edges: int, lost: int) -> bool:
    """Whether a gather will end in torch, as the last from its table did: a loop over types. Reasoned."""
    return edges <= 4 * lost and not IGNORES_SIZES


def too_few(edges: int, detail: str = "") -> str:
    return f'torch is faster on {edges} edges{detail}; prefer="memory" fuses them too'


def may_start_a_network(edges: int, width: int) -> bool:
    """Whether a gather that is too small by itself is worth a look at the weights beside it."""
    return width > NARROW and edges * width >= _FEWEST_FOR_A_NETWORK


def spared_by_splitting(width: int, shapes: Iterable[Sequence[int]]) -> int:
    """By a gather of this width, in a module with such weights. One for over two rows is taken to join both ends."""
    return sum(width * rows for rows, columns in shapes if 2 * width < columns <= 8 * width) // _PER_VALUE_MADE


def spared_by_a_scatter(width: int) -> int:
    """For `scatter_reduce` on the CPU, even of stored values. Timed: a kernel does not beat a lone `index_add`."""
    return width if width >= _WIDE_SCATTER or IGNORES_SIZES else 0


def grown(width: int) -> int:
    """What a region that starts at a gather of this width is taken to spare: it, and one value made from it."""
    return 2 * max(width, _USUAL_WIDTH)


def spared_by_a_network(outputs: int, inputs: int, learns: bool) -> int:
    """The same for one that starts at a Linear on the edges. A wide input costs more to copy than that."""
    if learns and outputs >= 4 * inputs:  # a radial filter, of which forces and their gradient make several more
        return 2 * outputs
    widened = min(outputs, 2 * _USUAL_WIDTH) if outputs >= 2 * inputs else 0
    return max(outputs // 8 + NARROW, widened) if inputs <= 2 * outputs else 0


def copying_the_table_pays(edges: int, rows: int) -> bool:
    """Otherwise torch gathers, and the region starts behind that."""
    return rows <= edges or IGNORES_SIZES


def adding_to_a_sum_pays(edges: int, rows: int) -> bool:
    """Torch adds edges in place, where a kernel's result takes two more passes over all rows."""
    return rows * _LEAST_DEGREE <= edges or IGNORES_SIZES


def look_up_pays(edges: int, rows: int) -> bool:
    return rows * _TABLE_COPIES <= edges


def repeating_products_pays(edges: int, rows: Sequence[int], indices: int) -> bool:
    return IGNORES_SIZES or (any(count * _LEAST_DEGREE <= edges for count in rows) and indices <= _MOST_INDICES)


# TorchScript

_FEWEST_IDS = 1 << 12  # in one tensor. Reasoned: no region of up to 128 features starts on fewer edges than half of it
_FEWEST_POINTS = 1 << 7  # Reasoned: as many edges, if a search finds 16 neighbours for each


def following_pays(ids: int, points: int) -> bool:
    """For a script that gathers, and is given so many ids, or finds its own among so many points."""
    return IGNORES_SIZES or ids >= _FEWEST_IDS or points >= _FEWEST_POINTS


# Layers

_TOY_EDGES = 1 << 10  # Reasoned: a smaller graph in a small model is a test, which should take the path of real ones
LARGE_MODEL = 1 << 17  # weights beside a layer's own. Reasoned: three layers of width 128 have fewer
_BATCH_EDGES = 1 << 13  # Timed: on more, the lightest message gains
_FEWEST_STEPS = 1 << 21  # values that torch would make. Timed on batches of molecules
_STEPS_PER_VALUE = 3  # that a message makes of each gathered one. Counted in PyG's convolutions


def layer_always_pays(edges: int) -> bool:
    return IGNORES_SIZES or edges > _BATCH_EDGES


def weighted_sum_pays(edges: int, width: int) -> bool:
    """For a message that needs no recording. Timed: on fewer values, torch is done before a new graph is grouped."""
    return layer_always_pays(edges) or edges <= _TOY_EDGES or edges * width >= 1 << 17


def layer_pays(edges: int, gathered: Sequence[int], weights: int, in_a_large_model: bool) -> bool:
    """For a smaller batch, whose message gathers tensors of those widths and multiplies by so many weights.

    Timed on published models: there it must also repay watching the rest, and recording grows with the tensors.
    """
    steps, products = _STEPS_PER_VALUE * sum(gathered), weights // _PER_VALUE_MADE
    if in_a_large_model:
        return edges * (steps + products // 2) >= _FEWEST_STEPS * max(len(gathered), 2)
    return edges <= _TOY_EDGES or edges * (steps + products) >= _FEWEST_STEPS


def narrowing_first_pays_on_a_gpu(edges: int, width: int) -> bool:
    """In training, where it takes ten more launches to mask the rows that no edge reads. Reasoned."""
    return edges * width >= 1 << 22


# Sparse matrices

_FEWEST_SPARSE_STEPS = 1 << 19  # Timed on steps of a small GCN
_STEPS_PER_ENTRY = 64  # beside one for each column. Timed: torch spends as long on finding an entry's rows
_WIDE_FOR_CSR, _FEWEST_FOR_CSR = 128, 1 << 21  # Timed: on a smaller result, MKL alone beats grouping a new matrix
_FEWEST_SPREAD = 1 << 20  # values of a product. Timed: with fewer, deferring it loses unless a Linear follows
_PER_VALUE, _PER_TYPE = 32, 1 << 22  # multiplications that last as long as a stored value, or a type's calls. Reasoned


def csr_forward_pays(rows: int, width: int) -> bool:
    return IGNORES_SIZES or (width >= _WIDE_FOR_CSR and rows * width >= _FEWEST_FOR_CSR)


def sparse_product_pays(entries: int, width: int) -> bool:
    return entries * (width + _STEPS_PER_ENTRY) >= (1 if IGNORES_SIZES else _FEWEST_SPARSE_STEPS)


def steps_of_a_dense_gradient(cells: int) -> int:
    """In entries. Torch forms every cell of a COO matrix's gradient before it picks the entries. Timed."""
    return cells // 64


def compact_rows_pay(entries: int, rows: int, width: int) -> bool:
    return 0 < 2 * entries <= rows and (IGNORES_SIZES or rows * width >= _FEWEST_SPREAD)


def copying_the_weights_pays(weights: int, spread: int) -> bool:
    return IGNORES_SIZES or 2 * weights <= spread


def work_by_type_pays(rows: int, types: int, weights: int, steps: int, width: int, spread: int, work: int) -> bool:
    """Each row takes so many steps to a result of that width. Otherwise torch does `work`, on `spread` values."""
    ours = rows * (steps + 3 * _PER_VALUE * width) + types * (_PER_TYPE + _PER_VALUE * weights)
    return IGNORES_SIZES or ours <= work + 2 * _PER_VALUE * spread


# Work per node

#: Timed: each of these is worth a kernel and the copy of its input. An activation is not, but joins a chain.
CHAIN_STARTS = frozenset({"batch_norm", "layer_norm", "rms_norm", "dropout"})
FEWEST_PER_NODE = 1 << 19  # values. Timed: smaller tensors stay in the cache, where torch's passes cost little
_FEWEST_DRAWS = 1 << 15  # Timed: torch draws about ten times as slowly as it adds
_FEWEST_FOR_A_NORM = 1 << 21  # Timed: with no draws to join it, it gains only where torch would take fresh pages
_FEWEST_FOR_RELU = 1 << 22  # Timed: the same


def factoring_pays(values: int) -> bool:
    """For an outer product of that many."""
    return IGNORES_SIZES or values >= FEWEST_PER_NODE


def is_worth_watching(values: int) -> bool:
    """For a built-in layer whose largest input has that many. It is taken to widen them up to four times."""
    return IGNORES_SIZES or 4 * values >= FEWEST_PER_NODE


def work_per_node_pays(name: str, values: int, kernels_draw: bool) -> bool:
    for_a_norm = FEWEST_PER_NODE if kernels_draw else _FEWEST_FOR_A_NORM
    fewest = {"dropout": _FEWEST_DRAWS, "relu": _FEWEST_FOR_RELU, "linear": FEWEST_PER_NODE}.get(name, for_a_norm)
    return values >= (1 if IGNORES_SIZES else fewest)


def own_product_pays(multiplications: int, is_first: bool) -> bool:
    """For a Linear that the watcher meets, on a processor where our product is the faster. Timed."""
    return _repays(multiplications, 1 << 24, is_first)


def keeps_torchs_bits(values: int) -> bool:
    """For a Linear's input. In a small batch, a value that rounding moves across ReLU's zero shows in the gradient."""
    return values < FEWEST_PER_NODE


def stored_work_per_node_pays(rows: int, width: int) -> bool:
    """For a product or a ReLU in an exported graph, which calls Python for it at every size. Reasoned."""
    return width >= _USUAL_WIDTH and rows * width >= FEWEST_PER_NODE


# Small axes and sparse constants

_FEWEST_SPREAD_OUT = 1 << 17  # values of a contraction's result. Timed: torch makes fewer faster than it is deferred
_WIDE_ROW = 256  # values. Reasoned: 16 channels of 16 components
_MOST_RECOMPUTED = 72  # inputs: the usual radial bases have up to 64 functions, and a cutoff
_MOST_DENSE = 1 << 14  # values per edge, of a product with a constant that is not folded. Reasoned: they stay in L2
_MOST_UNROLLED_ON_A_GPU = 500  # steps. Reasoned: the second derivative is ten times as long, and has to be one kernel


def is_sparse(tensor: Tensor) -> bool:
    """Whether it is a constant whose contents are compiled in. A matrix may be data that changes, such as a cell."""
    if (
        tensor.dim() < 3
        or tensor.requires_grad
        or not tensor.is_cpu
        or tensor.dtype not in (torch.float32, torch.float64)
    ):
        return False
    return (values := contents(tensor)) is not None and 0 < 2 * int(np.count_nonzero(values != 0)) <= values.size


def may_spread(values: int) -> bool:
    """For a script with contractions that is given a tensor of that size."""
    return IGNORES_SIZES or values >= _FEWEST_SPREAD_OUT


def spreading_pays(shape: Sequence[int], largest: int, is_first: bool) -> bool:
    """For a contraction with a result of that shape, and that many values in its largest operand."""
    size = math.prod(shape)
    spreads = size >= max(4 * largest, _WIDE_ROW * shape[0]) and _repays(size, _FEWEST_SPREAD_OUT, is_first)
    return size > largest if IGNORES_SIZES else spreads


def keeping_a_table_pays(shape: Sequence[int], weights: int) -> bool:
    """For its product with so many weights, which each node would go on to multiply by in full."""
    return math.prod(shape) >= max(4 * weights, _FEWEST_SPREAD_OUT // 4)


@lru_cache(maxsize=1024)
def unrolling_pays(outputs: tuple[Node, ...], learning: tuple[bool, ...]) -> bool:
    """On the CPU, for a tape without constants. `learning` tells which of its inputs need a gradient.

    Timed: one walk gains most on second derivatives, and a gradient for positions or edges suggests forces. The
    rewrites do more for a product of gathered features.
    """
    every = walk(outputs)
    products = [each for each in every if each.op == "linear"]
    features = {each for each in every if each.domain in ENDS and math.prod(each.shape) > NARROW}
    if any(each.domain != "row" for each in outputs) or features.intersection(walk(products)):
        return False
    geometry = [each for each in every if each.op == "input" and each.domain != "param" and each not in features]
    has_forces = any(learning[each.attr] for each in geometry)
    cutting = ("cat", "slice", "fold") if has_forces else ("cat", "slice")
    has_blocks = any(each.op in cutting and math.prod(each.shape) > NARROW_INPUT for each in every)
    return bool(products) + has_forces + has_blocks > 1


def recomputing_pays(inputs: int, width: int) -> bool:
    """For the result of one product of so many inputs per edge. Timed: a kernel makes it as fast as it reads it."""
    return 0 < inputs <= _MOST_RECOMPUTED and (width >= 4 * inputs or IGNORES_SIZES)


def may_stay_dense(outputs: Sequence[Node]) -> bool:
    return all(math.prod(each.shape) <= _MOST_DENSE for each in walk(outputs) if each.domain != "param")


def unrolling_pays_on_a_gpu(steps: int) -> bool:
    return steps <= _MOST_UNROLLED_ON_A_GPU


def chain_pays_on_a_gpu(name: str, values: int) -> bool:
    """Reasoned: a pass over fewer takes the device less time than recording takes the host."""
    return name in CHAIN_STARTS and (IGNORES_SIZES or values >= 1 << 26)


# Products per edge

_MOST_WEIGHTS = 384 * 384  # Timed: beyond this, storing a product beats computing it again for the gradient
_MOST_WEIGHTS_IN_ROWS, _MOST_WEIGHTS_IN_TILES = 1024, 128 * 128  # Reasoned from the registers that Triton reports
_WORTH_STORING = 1024  # weights. Timed: with fewer, the second pass repeats its products faster than it reads them
NARROW_INPUT = 16  # columns. Timed: a product with no more costs less per edge than two per node and their check
_MOST_SAVED_BYTES = 1 << 25  # of products, by one layer. Reasoned: on more edges, memory is what runs out
_EDGES_PER_ROW = 2  # Reasoned: with fewer, a product per node or per type saves less than its extra pass costs
MOST_MAPPED_INPUTS = 32  # that move out of attention. Reasoned: each costs a value per node and head
FEWEST_PER_HEAD = 4  # channels. Reasoned: the multiplications per edge fall by this factor
MOST_OF_A_GPU = 1 / 8  # of its memory, that one layer may store of its edges. Reasoned: room for a few layers


def storing_a_projection_pays(edges: int, inputs: int, row_bytes: int, heads_of_all_nodes: int | None) -> bool:
    """For a built-in layer's edge features, which a kernel would project again in every sweep. Timed.

    If they can be projected per node instead, each head of each node takes two products as large as an edge's.
    """
    if heads_of_all_nodes is None:
        return inputs > NARROW_INPUT and edges * row_bytes <= _MOST_SAVED_BYTES
    return edges * (inputs + _PER_VALUE) < 2 * heads_of_all_nodes * inputs


class Setting(NamedTuple):
    """All that a plan depends on beside its tape."""

    on_cpu: bool
    saves_memory: bool  # rather than time
    may_look: bool  # at the data, which compiled code cannot, nor a rank that sees only its part
    has_few_edges: bool = False  # so that a value for each may be kept until the backward pass
    has_few_nodes: bool = True  # for its edges, which is not so if one end's rows are edges themselves
    has_small_tables: bool = False
    has_forces: bool = False
    has_tiles: bool = False  # of edges, on a GPU: a schedule whose sums are atomic
    autocast: Any = None  # the half type in which a GPU's tiles multiply


def with_tiles(setting: Setting, has_tiles: bool, autocast: Any) -> Setting:
    return setting._replace(has_tiles=has_tiles, autocast=autocast)


def sized(setting: Setting, outputs: tuple[Node, ...], edges: int, nodes: int, inputs: Sequence[Tensor]) -> Setting:
    """`nodes` counts the rows of the larger end."""
    return setting._replace(
        has_few_edges=0 < edges * _product_bytes(outputs) <= _MOST_SAVED_BYTES,
        has_few_nodes=IGNORES_SIZES or nodes * _EDGES_PER_ROW <= edges,
        has_small_tables=IGNORES_SIZES or all(len(inputs[slot]) * _EDGES_PER_ROW <= edges for slot in _tables(outputs)),
        has_forces=setting.on_cpu and any(inputs[slot].requires_grad for slot in _geometry(outputs)),
    )


@lru_cache(maxsize=1024)
def _product_bytes(outputs: tuple[Node, ...]) -> int:
    products = [each for each in walk(outputs) if (each.op, each.domain) == ("linear", "edge")]
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in products)


@lru_cache(maxsize=1024)
def _tables(outputs: tuple[Node, ...]) -> list[int]:
    return [each.attr for each in walk(outputs) if (each.op, each.domain) == ("input", "table")]


def exported(setting: Setting, outputs: tuple[Node, ...], inputs: Sequence[Tensor]) -> Setting:
    """One plan serves every size, so a table is small if its size is fixed."""
    return setting._replace(
        has_small_tables=all(type(inputs[slot].shape[0]) is int for slot in _tables(outputs)),
        has_forces=setting.on_cpu and any(inputs[slot].requires_grad for slot in _geometry(outputs)),
    )


@lru_cache(maxsize=1024)
def _geometry(outputs: tuple[Node, ...]) -> list[int]:
    """A region with a product and with a gradient for a length or a direction is taken to be a potential's."""
    narrow = [each for each in walk(outputs) if each.op == "input" and math.prod(each.shape) <= NARROW]
    return [each.attr for each in narrow if each.domain in ("edge", *ENDS) and weights_per_edge(outputs)]


def saves_products(region: Sequence[Node], setting: Setting) -> bool:
    """Whether the forward pass keeps its products, which spares the backward pass a third of its multiplications."""
    is_deep = any(each.op == "product" and each.args[0].shape[-1] > NARROW_INPUT for each in region)
    return is_deep and may_save_products(setting)


def may_save_products(setting: Setting) -> bool:
    return setting.on_cpu and setting.has_few_edges and not setting.saves_memory


def multiplies_in_kernel(outputs: Sequence[Node], setting: Setting) -> bool:
    """A kernel computes a product again for the gradient, which beats storing it only while the weights are small.

    A GPU's row schedule nests each product in the loop of the next, so it gets one small one at most. What its tiles
    cannot take goes to its library: over all edges at once, or over chunks of them to save memory.
    """
    if setting.on_cpu:
        return setting.saves_memory or max(weights_per_edge(outputs), default=0) <= _MOST_WEIGHTS
    fits_tiles = setting.has_tiles and max(weights_per_edge(outputs), default=0) <= _MOST_WEIGHTS_IN_TILES
    return setting.saves_memory or fits_tiles or not outgrows_rows(outputs, setting)


def outgrows_rows(outputs: Sequence[Node], setting: Setting) -> bool:
    sizes = weights_per_edge(outputs)
    return not setting.on_cpu and (len(sizes) > 1 or sum(sizes) > _MOST_WEIGHTS_IN_ROWS)


@lru_cache(maxsize=1024)
def stored_bytes(outputs: tuple[Node, ...]) -> int:
    """For each edge, about what one layer holds if its products are left to torch: their inputs and results, twice."""
    products = [each for each in walk(outputs) if (each.op, each.domain) == ("linear", "edge")]
    return sum(2 * (math.prod(p.shape) + math.prod(p.args[0].shape)) * p.dtype.itemsize for p in products)


def stores_terms(outputs: Sequence[Node], setting: Setting) -> bool:
    """Whether one transient tensor per edge should spare the gradient's second pass its products."""
    return not setting.saves_memory and sum(weights_per_edge(outputs)) >= _WORTH_STORING


def weights_per_edge(outputs: Sequence[Node]) -> list[int]:
    products = [each for each in walk(outputs) if each.op in ("linear", "product") and each.domain == "edge"]
    return [math.prod(each.args[1].shape) for each in products]
