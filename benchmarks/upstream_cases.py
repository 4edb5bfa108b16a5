"""The models of `upstream.py`, at their packages' own widths, on synthetic inputs. The caller seeds torch."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

# A model, and a call of it that returns the tensors to train on.
Built = tuple[nn.Module, Callable[[], Iterable[Tensor]]]


@dataclass(frozen=True)
class Case:
    package: str
    size: str
    build: Callable[[], Built]


def alloys(count: int, repeat: int = 1) -> list[Any]:
    """Rattled face-centred cubic cells of 4 * repeat**3 atoms, as pymatgen structures."""
    from pymatgen.core import Lattice, Structure

    corners = torch.cartesian_prod(*[torch.arange(repeat)] * 3)
    basis = torch.tensor([[0, 0, 0], [0, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0]])
    sites = (corners[:, None] + basis).flatten(0, 1)
    return [
        Structure(
            Lattice.cubic(repeat * (3.8 + 0.4 * torch.rand(()).item())),
            torch.randint(22, 31, (len(sites),)).tolist(),
            ((sites + 0.02 * torch.randn_like(sites)) / repeat).tolist(),
        )
        for _ in range(count)
    ]


def chgnet() -> Built:
    from chgnet.model import CHGNet

    model = CHGNet()
    graphs = [model.graph_converter(structure) for structure in alloys(8)]  # its default of 32 needs 2.5 GB

    def run() -> Iterable[Tensor]:
        out = model(graphs, task="efsm")
        return out["e"], *(torch.cat(out[key]) for key in "fsm")

    return model, run


def m3gnet() -> Built:
    from matgl.apps.pes import Potential
    from matgl.ext.pymatgen import Structure2Graph
    from matgl.models import M3GNet
    from torch_geometric.data import Batch

    network = M3GNet(is_intensive=False)
    converter = Structure2Graph(network.element_types, network.cutoff)
    graphs, lattices, _ = zip(*map(converter.get_graph, alloys(32)), strict=True)
    model, batch, lattice = Potential(network), Batch.from_data_list(graphs), torch.cat(lattices)
    return model, lambda: model(batch.clone(), lattice)[:3]


def orb() -> Built:
    from orb_models.forcefield.atomic_system import SystemConfig, ase_atoms_to_atom_graphs
    from orb_models.forcefield.pretrained import orb_v3_direct_architecture

    config, cpu = SystemConfig(radius=6.0, max_num_neighbors=20), torch.device("cpu")
    model = orb_v3_direct_architecture(device=cpu, system_config=config)
    graph = ase_atoms_to_atom_graphs(alloys(1, repeat=2)[0].to_ase_atoms(), config, device=cpu)

    def run() -> Iterable[Tensor]:
        out = model(graph)
        return [out[head] for head in model.heads]

    return model, run


def egnn() -> Built:
    from egnn_pytorch import EGNN_Network

    model = EGNN_Network(
        num_tokens=21, num_positions=1024, dim=32, depth=3, num_nearest_neighbors=8, coor_weights_clamp_value=2.0
    )
    residues, positions = torch.randint(21, (1, 1024)), torch.randn(1, 1024, 3)
    return model, lambda: model(residues, positions, mask=torch.ones_like(residues, dtype=torch.bool))


def compgcn() -> Built:
    from pykeen.models import CompGCN
    from pykeen.triples import CoreTriplesFactory

    entities, relations = 14_505, 237  # the sizes of FB15k-237
    triples = torch.stack([torch.randint(count, (272_115,)) for count in (entities, relations, entities)], 1)
    factory = CoreTriplesFactory.create(triples, entities, relations, create_inverse_triples=True)
    model = CompGCN(triples_factory=factory, random_seed=0)

    def run() -> Iterable[Tensor]:
        model.post_parameter_update()  # drops the cached representations, as pykeen's training loop does
        return [model.score_hrt(triples[:256])]

    return model, run


def scatter_sum(source: Tensor, index: Tensor, dim: int, dim_size: int) -> Tensor:
    """The one function that graph-weather takes from torch-scatter, which needs a compiler. `index` is a vector."""
    shape, along = list(source.shape), [1] * source.dim()
    shape[dim], along[dim] = dim_size, -1
    return source.new_zeros(shape).scatter_add_(dim, index.view(along).expand_as(source), source)


def stand_in(name: str, **members: object) -> None:
    if name not in sys.modules:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members)


def weather() -> Built:
    stand_in("torch_scatter", scatter_sum=scatter_sum)
    # The package imports its data readers, which need dozens more packages. The model does not use them.
    stand_in("graph_weather.data.nnja_ai", SensorDataset=None)
    stand_in("graph_weather.data.weather_station_reader", WeatherStationReader=None)
    from graph_weather import GraphWeatherForecaster

    grid = [(latitude, longitude) for latitude in range(-90, 90, 10) for longitude in range(0, 360, 10)]
    # The default mesh, of resolution 2, has seven times the edges.
    model, features = GraphWeatherForecaster(grid, resolution=1), torch.randn(1, len(grid), 78 + 24)
    return model, lambda: [model(features)]


CASES = {
    "chgnet": Case("chgnet", "8 crystals of 4 atoms", chgnet),
    "m3gnet": Case("matgl", "32 crystals of 4 atoms", m3gnet),
    "orb": Case("orb-models", "32 atoms, 20 neighbours", orb),
    "egnn": Case("egnn-pytorch", "1,024 residues, 8 neighbours", egnn),
    "compgcn": Case("pykeen", "272,115 triples, batch 256", compgcn),
    "weather": Case("graph-weather", "648 grid points, 842 mesh nodes", weather),
}
