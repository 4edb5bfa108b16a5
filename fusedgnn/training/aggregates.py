"""What an analyst would compute first: counts and statistics of each node's incoming and outgoing edges."""

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import scatter

from fusedgnn.training.placement import Placement


def aggregates(edges: Data, place: Placement, horizons: Tensor | None) -> Tensor:
    """For each direction: edges and partners; the sum, mean, least, greatest and spread of each column of edge data.

    Only the edges up to a node's horizon count. A statistic of no edges is NaN.
    """
    count, columns = len(place.own(torch.arange(edges.num_nodes))[0]), []
    data = [edges[name] for name in ("edge_weight", "edge_attr") if name in edges]
    all_values = torch.column_stack([torch.empty(edges.num_edges, 0), *data])
    for nodes, partners in (edges.edge_index.flip(0), edges.edge_index):
        kept = place.holds(nodes)
        if horizons is not None:
            kept &= edges.get("edge_time", horizons[partners]) <= horizons[nodes]
        rows, values = place.own(nodes[kept])[1], all_values[kept].double()
        distinct = (rows * edges.num_nodes + partners[kept]).unique() // edges.num_nodes
        degrees = rows.bincount(minlength=count)[:, None]
        sums, low, high = (scatter(values, rows, dim_size=count, reduce=how) for how in ("sum", "min", "max"))
        spread = scatter((values - (sums / degrees)[rows]).square(), rows, dim_size=count, reduce="mean").sqrt()
        statistics = torch.cat([sums / degrees, low, high, spread], dim=1).where(degrees > 0, torch.nan)
        columns += [degrees, distinct.bincount(minlength=count), sums, statistics]
    return torch.column_stack(columns)


def fit_scale(values: Tensor, place: Placement) -> list[Tensor]:
    """Each column's unit, then its mean and spread on the logarithmic scale."""

    def mean(rows: Tensor) -> Tensor:
        sums, counts = place.total(torch.stack([rows.nansum(0), (~rows.isnan()).sum(0)]))
        return sums / counts.clamp(min=1)

    unit = mean(values.abs().log().where(values != 0, torch.nan)).exp() / 2
    centre = mean(logs := (values / unit).asinh())
    spread = mean((logs - centre).square()).sqrt()
    return [unit, centre, spread.where(spread > 1e-6, torch.inf)]  # no weight is learned for a constant column


def scaled(values: Tensor, unit: Tensor, centre: Tensor, spread: Tensor) -> Tensor:
    """Counts and amounts have long tails, which a logarithm shortens. Unlike it, asinh takes any sign."""
    return (((values / unit).asinh() - centre) / spread).nan_to_num().float()
