"""`project`: what a run would take on other devices. Every figure is a workload's bytes and operations over a rate."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusedgnn.algorithms.arguments import check_counts
from fusedgnn.native import Unavailable
from fusedgnn.program.expr import Domain
from fusedgnn.sim.bandwidth import Traffic, roofline_seconds
from fusedgnn.sim.devices import A100, Device, Piuma, Xeon
from fusedgnn.sim.ipu import supersteps
from fusedgnn.sim.ipu.blocks import Loads
from fusedgnn.sim.ipu.counts import expected_loads
from fusedgnn.sim.ipu.device import Ipu
from fusedgnn.sim.ipu.fitting import MOST_IPUS, Setup, fewest, format_bytes
from fusedgnn.sim.profiling import sampler
from fusedgnn.sim.profiling.measuring import CATEGORIES, FORMAT_VERSION, describe
from fusedgnn.sim.profiling.reuse import hit_share, uniform_hit_share
from fusedgnn.sim.profiling.roofs import FRESH_BYTES, LINE_BYTES, Host
from fusedgnn.sim.profiling.running import Model
from fusedgnn.sim.profiling.workload import Operator, Pass, Workload, gcn_workload, recorded_workload
from fusedgnn.sim.work import Access

Devices = Iterable[str | Device] | str | Device
DEVICES = ("host", "xeon", "a100", "piuma", "ipu")

#: Nodes and edges of the graphs in Table I of Adiletta et al. (2023).
OGB_GRAPHS = {
    "ddi": (4_267, 1_334_889),
    "proteins": (132_534, 39_561_252),
    "arxiv": (169_343, 1_166_243),
    "collab": (235_868, 1_285_465),
    "ppa": (576_289, 30_326_273),
    "mag": (1_939_743, 21_111_007),
    "products": (2_449_029, 61_859_140),
    "citation2": (2_927_963, 30_561_187),
    "papers": (111_059_956, 1_615_685_872),
}


@dataclass(frozen=True)
class Projection:
    """A run's modelled time on one device.

    Attributes:
        device: The parameters that were used.
        breakdown: Seconds in each of a `Profile`'s categories; empty if the run does not fit.
        misfit: What it needs, and after a semicolon why, if it does not fit; else empty.
    """

    device: Device
    breakdown: dict[str, float] = field(default_factory=dict)
    misfit: str = ""

    @property
    def seconds(self) -> float | None:
        """The whole time; None if the run does not fit."""
        return None if self.misfit else sum(self.breakdown.values())

    def as_dict(self) -> dict[str, Any]:
        """Everything, ready for JSON."""
        times = {"seconds": self.seconds, "breakdown": self.breakdown, "misfit": self.misfit or None}
        return {"version": FORMAT_VERSION, "device": self.device.as_dict(), **times}

    def __str__(self) -> str:
        outcome = f"does not fit: {self.misfit}" if self.misfit else f"{describe(self.breakdown)}, modelled"
        return f"{self.device.name}: {outcome}"


def project(model: Model, *inputs: Any, devices: Devices = DEVICES, backward: bool = False) -> list[Projection]:
    """Record `model(*inputs)` on the CPU, and cost its operations on each device.

    Args:
        model: A module, of which a fused copy is recorded, or a function, which is recorded as it is.
        devices: Names ("host" is this machine, "xeon", "a100", "piuma", "ipu") or devices with parameters of your own.
        backward: Also cost the gradients.
    """
    chosen = resolve(devices)
    workload = recorded_workload(model, inputs, backward)
    return [cost(workload, device) for device in chosen]


def project_gcn(
    nodes: int, edges: int, widths: Sequence[int], *, devices: Devices = DEVICES, batch_size: int | None = None
) -> list[Projection]:
    """Cost a GCN's float32 inference from a graph's size alone, as if its edges were uniformly random.

    Args:
        widths: Of the input, the hidden layers and the output: (128, 256, 256, 40) is three layers.
        devices: As in `project`.
        batch_size: If the graph does not fit an A100, its host samples batches of this many nodes for each layer.
    """
    check_counts(1, nodes=nodes, batch_size=1 if batch_size is None else batch_size)
    check_counts(0, edges=edges)
    if not isinstance(widths, Sequence) or len(widths) < 2:
        raise ValueError(f"widths must list the input's width and that of at least one layer, not {widths!r}")
    for width in widths:
        check_counts(1, widths=width)
    workload = gcn_workload(int(nodes), int(edges), [int(width) for width in widths])

    def on(device: Device) -> Projection:
        whole = cost(workload, device)
        if not (whole.misfit and batch_size and isinstance(device, A100)):
            return whole
        rows = sampler.batch_sources(nodes, edges, batch_size) * min(batch_size / nodes, 1)
        if 4 * rows * max(widths) > device.memory_gb * 1e9:
            return Projection(device, misfit=f"needs a smaller batch; each has {rows:,.0f} rows")
        sampling, transfer = sampler.host_seconds(device, nodes, edges, widths, batch_size)
        return Projection(device, breakdown_on(workload, device) | {"sampling": sampling, "transfer": transfer})

    return [on(device) for device in resolve(devices)]


def resolve(devices: Devices) -> list[Device]:
    return [_device(each) for each in ([devices] if isinstance(devices, str | Device) else devices)]


def _device(given: str | Device) -> Device:
    if isinstance(given, Device):
        return given
    if given not in DEVICES:
        raise ValueError(f"unknown device {given!r}; choose from {', '.join(DEVICES)}")
    if given != Host.name:
        return next(kind() for kind in (Xeon, A100, Piuma, Ipu) if kind.name == given)
    try:
        return Host.measure()
    except Unavailable as error:
        raise ValueError(f"this machine cannot be measured ({error}); leave host out of the devices") from None


def cost(workload: Workload, device: Device) -> Projection:
    if isinstance(device, Ipu):
        return _on_ipu(workload, device)
    capacity = getattr(device, "memory_gb", float("inf")) * 1e9
    if workload.least_memory > capacity:
        need, room = (f"{size / 1e9:,.1f} GB" for size in (workload.least_memory, capacity))
        return Projection(device, misfit=f"needs {need}; that is a lower bound, and it has {room}")
    return Projection(device, breakdown_on(workload, device))


def breakdown_on(workload: Workload, device: Device) -> dict[str, float]:
    """For a device with one memory, however small it is."""
    seconds = dict.fromkeys(CATEGORIES, 0.0)
    steps: list[Pass | Operator] = [*workload.passes, *workload.operators]
    for step in steps:
        time = _host_seconds(device, step) if isinstance(device, Host) else roofline_seconds(device, step.traffic)
        seconds["sparse" if isinstance(step, Pass) else step.category] += time
    if isinstance(device, Host):
        seconds["glue"] += workload.compared / device.bandwidth
    if isinstance(device, A100):
        seconds["transfer"] = workload.offloaded / (device.link_gbps * 1e9)
    return seconds


def _host_seconds(host: Host, step: Pass | Operator) -> float:
    """The bandwidth model, with each gather served by the level that holds it, and with the cost of new pages."""
    traffic = step.traffic
    streamed, gathering = traffic.bytes, 0.0
    if isinstance(step, Pass):
        for access in (access for sweep in step.demand.work.sweeps for access in sweep.gathers):
            streamed -= step.edges * access.bytes
            gathering += step.edges * _gather_seconds(host, step, access)
    busy = streamed / host.bandwidth + gathering
    return max(busy, traffic.flops / host.flops) + _page_seconds(host, step, traffic)


def _gather_seconds(host: Host, step: Pass, access: Access) -> float:
    """A row's first cache line is a random access, and the others follow as a stream."""
    levels = (
        (host.l2_mb, host.l2_gather_ns, host.l2_gbps),
        (host.l3_mb, host.l3_gather_ns, host.l3_gbps),
        (None, host.memory_gather_ns, host.memory_gbps),
    )
    served = nanoseconds = 0.0
    for megabytes, first_ns, gbps in levels:
        share = max((1.0 if megabytes is None else _hits(step, access, megabytes * 1e6)) - served, 0.0)
        served += share
        nanoseconds += share * (first_ns + max(access.bytes - LINE_BYTES, 0) / gbps)
    return nanoseconds / 1e9


def _hits(step: Pass, access: Access, cache_bytes: float) -> float:
    if access.domain is Domain.TABLE:
        return float(step.demand.shared <= cache_bytes)
    # Wide rows crowd each other out. Narrow ones share their lines, and so come back sooner.
    cached_rows = cache_bytes / max(step.demand.column if access.wide else access.bytes, 1)
    if step.structure is None:
        return uniform_hit_share(step.columns, step.edges, cached_rows)
    return hit_share(step.structure, step.demand.side, cached_rows)


def _page_seconds(host: Host, step: Pass | Operator, traffic: Traffic) -> float:
    """What writing new memory takes beyond writing old memory. The kernel waits for it."""
    is_ours = isinstance(step, Pass) or step.category == "dense"
    if traffic.written < FRESH_BYTES or (isinstance(step, Operator) and not step.allocates):
        return 0.0
    rate = (host.huge_page_gbps if is_ours else host.page_gbps) * 1e9
    return traffic.written * max(1 / rate - 1 / host.bandwidth, 0.0)


def _on_ipu(workload: Workload, device: Ipu) -> Projection:
    setup = Setup(device, None, "csr")
    if misfit := _ipu_misfit(workload, setup):
        return Projection(device, misfit=misfit)
    seconds = dict.fromkeys(CATEGORIES, 0.0)
    for each in workload.passes:
        seconds["sparse"] += supersteps.pass_cycles(device, each.demand, _loads(setup, each), "csr").seconds(device)
    for operator in workload.operators:
        seconds[operator.category] += supersteps.dense_seconds(device, operator.traffic)
    seconds["transfer"] = workload.offloaded / (device.host_gbps * 1e9 * ((device.ipus + 1) // 2))
    return Projection(device, seconds)


def _loads(setup: Setup, step: Pass) -> Loads:
    structure, side = step.structure, step.demand.side
    if structure is None:
        return expected_loads(setup.device, step.rows, step.columns, step.edges)
    return structure.derived(("ipu loads", side, setup), lambda: setup.census(structure, side).loads)


def _ipu_misfit(workload: Workload, setup: Setup) -> str:
    """The cheap proofs come first, since partitioning a large graph takes long."""
    device = setup.device
    for step in workload.passes:
        if step.structure is not None and (row := setup.oversized_row(step.structure, step.demand)):
            return f"needs larger tiles; {row}, and a tile has {format_bytes(device.tile_bytes)}"
    least = int(-(-workload.least_memory // (device.tiles * device.tile_bytes)))

    def fullest(setup: Setup) -> int:
        return max((setup.tile_bytes(s.demand, _loads(setup, s)).max() for s in workload.passes), default=0)

    if least <= device.ipus and fullest(setup) <= device.tile_bytes:
        return ""
    first = max(least, device.ipus + 1)
    if least > MOST_IPUS or not workload.passes or any(step.structure is not None for step in workload.passes):
        return f"needs {first:,} IPUs or more; that is a lower bound"
    enough = fewest(lambda ipus: fullest(setup.on(ipus)) <= device.tile_bytes, first, MOST_IPUS)
    return f"needs {enough or f'over {MOST_IPUS}'} IPUs; that is for random edges, and with no halos it is {least}"
