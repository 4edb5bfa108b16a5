"""How large a program may be. Each limit is far above any real layer, and is reached in bounded time and memory."""

from fusedgnn.native import Unavailable
from fusedgnn.program.expr import Expr
from fusedgnn.program.form import Program

# A traced function beyond one of these is refused.
MAX_DEPTH = 200  # operations, each on the result of the one before
MAX_OPERATIONS = 2000  # in one program; also the pieces of a concatenation or a split
MAX_TRACED = 50_000  # operations in one call, whether or not a result needs them
MAX_ITEM_VALUES = 2**26  # in one edge's tensor
MAX_STEPS = 30_000  # expressions in a program that is lowered
MAX_UNROLLED = 20_000  # the same for one whose small axes are unrolled
MAX_UNROLLED_VALUES = 2**24  # in one edge's tensor of such a program
MAX_COMPONENTS = 512  # rows of channels in one of its results

# A program beyond one of these runs, but not as kernels.
MAX_KERNEL_DEPTH = 180  # the generators recurse, four frames to a level
MAX_KERNEL_WORK = 20_000  # steps times rounds: each round of dependent reductions may recompute every step


def check_differentiable(program: Program) -> None:
    """Each order of derivative is several times the size of the one before."""
    limit = 16 * MAX_UNROLLED if program.in_one_walk else MAX_STEPS
    if len(program.nodes) > limit:
        raise ValueError(
            f"{program.name} has {len(program.nodes)} steps, too many to differentiate; the limit is {limit}"
        )


def check_compilable(program: Program) -> None:
    """Raises `Unavailable` if generating and compiling kernels would take too long."""
    depths: dict[Expr, int] = {}
    rounds: dict[Expr, int] = {}
    for value in program.nodes:
        depths[value] = 1 + max((depths[arg] for arg in value.args), default=0)
        rounds[value] = max((rounds[arg] for arg in value.args), default=1) + (value.op in ("fold", "reduce"))
    depth, most = max(depths.values(), default=0), max(rounds.values(), default=0)
    if depth > MAX_KERNEL_DEPTH:
        raise Unavailable(
            f"{program.name} is too large for a kernel: {depth} steps deep, of {MAX_KERNEL_DEPTH} at most"
        )
    if len(rounds) * most > MAX_KERNEL_WORK:
        size = f"{len(rounds)} steps times {most} rounds of reductions, of {MAX_KERNEL_WORK} at most"
        raise Unavailable(f"{program.name} is too large for a kernel: {size}")
