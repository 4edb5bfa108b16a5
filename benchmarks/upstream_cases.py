"""The models of `upstream.py`, at their packages' own widths, on synthetic inputs. The caller seeds torch."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

# A model, and a call of it that returns the tensors to train on.
Built = tuple[nn.Module, Callable[[], Iterable[Tensor]]]
CUTOFF = 5.0  # angstrom


@dataclass(frozen=True)
class Case:
    """`task` says what a step is. One that does not train computes energy and forces in eval mode."""

    model: str
    package: str
    task: str
    build: Callable[[], Built]
    trains: bool = True


def molecules(count: int) -> list[Any]:
    """Of the S22 set (Jurecka et al. 2006), which comes with ASE: 6 to 30 atoms each."""
    from ase.collections import s22

    return [s22[s22.names[i % len(s22)]] for i in torch.randperm(max(count, len(s22)))[:count].tolist()]


def copper(repeat: int) -> list[Any]:
    """One rattled, periodic crystal of 4 * repeat**3 atoms."""
    from ase.build import bulk

    atoms = bulk("Cu", cubic=True).repeat(repeat)
    atoms.rattle(0.1, seed=0)
    return [atoms]


def anew(batch: dict[str, Any]) -> dict[str, Any]:
    """Each step of training or of dynamics has a neighbour list of its own, so nothing may be kept from the last."""
    return {key: value.detach().clone() for key, value in batch.items() if isinstance(value, Tensor)}


def mace(make: Callable[[int], list[Any]], size: int) -> Built:
    import mace.modules as parts  # before e3nn, which cannot load its tables otherwise
    from e3nn.o3 import Irreps
    from mace import data, tools

    systems = make(size)
    elements = sorted({int(number) for atoms in systems for number in atoms.numbers})
    table = tools.AtomicNumberTable(elements)
    graphs = [data.AtomicData.from_config(data.config_from_atoms(atoms), table, CUTOFF) for atoms in systems]
    batch = tools.torch_geometric.Batch.from_data_list(graphs)
    model = parts.MACE(
        r_max=CUTOFF,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=3,
        interaction_cls=parts.RealAgnosticResidualInteractionBlock,
        interaction_cls_first=parts.RealAgnosticInteractionBlock,
        num_interactions=2,
        num_elements=len(elements),
        hidden_irreps=Irreps("128x0e + 128x1o"),
        MLP_irreps=Irreps("16x0e"),
        atomic_energies=torch.zeros(len(elements)).numpy(),
        avg_num_neighbors=batch.num_edges / batch.num_nodes,
        atomic_numbers=elements,
        correlation=3,
        gate=nn.functional.silu,
    )
    return model, lambda: map(model(anew(batch.to_dict()), training=model.training).get, ("energy", "forces"))


def schnetpack(name: str, blocks: int, make: Callable[[int], list[Any]], size: int) -> Built:
    vars(torch.utils.data.dataloader).setdefault("T_co", TypeVar("T_co"))  # its loader imports what torch has renamed
    import schnetpack as spk

    basis, cutoff = spk.nn.GaussianRBF(20, CUTOFF), spk.nn.CosineCutoff(CUTOFF)
    network = getattr(spk.representation, name)(128, blocks, basis, cutoff)
    heads = [spk.atomistic.Atomwise(128, output_key="energy"), spk.atomistic.Forces()]
    model = spk.model.NeuralNetworkPotential(network, [spk.atomistic.PairwiseDistances()], heads)
    batch = spk.interfaces.AtomsConverter(spk.transform.ASENeighborList(CUTOFF))(make(size))
    return model, lambda: map(model(anew(batch)).get, ("energy", "forces"))


def torchmd(make: Callable[[int], list[Any]], size: int) -> Built:
    """It searches for neighbours itself, so that is part of a step."""
    from torchmdnet.models.model import TorchMD_Net
    from torchmdnet.models.output_modules import EquivariantScalar
    from torchmdnet.models.torchmd_et import TorchMD_ET

    systems = make(size)
    box = torch.tensor(systems[0].cell.array).float() if systems[0].pbc.all() else None
    model = TorchMD_Net(TorchMD_ET(max_num_neighbors=64, box_vecs=box), EquivariantScalar(128), derivative=True)
    batch = {
        "z": torch.cat([torch.tensor(atoms.numbers) for atoms in systems]),
        "pos": torch.cat([torch.tensor(atoms.positions).float() for atoms in systems]),
        "batch": torch.repeat_interleave(torch.tensor([len(atoms) for atoms in systems])),
    }
    return model, lambda: model(**anew(batch))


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


def potential(name: str, model: str, package: str, build: Callable[..., Built], batch: int, repeat: int) -> dict:
    training, dynamics = f"Training on forces, {batch} molecules", f"Forces for MD, {4 * repeat**3} atoms"
    return {
        f"{name}-train": Case(model, package, training, partial(build, molecules, batch)),
        f"{name}-md": Case(model, package, dynamics, partial(build, copper, repeat), trains=False),
    }


CASES = {
    **potential("mace", "MACE", "mace-torch", mace, 5, 4),
    **potential("painn", "PaiNN", "schnetpack", partial(schnetpack, "PaiNN", 3), 10, 6),
    **potential("schnet", "SchNet", "schnetpack", partial(schnetpack, "SchNet", 6), 32, 6),
    **potential("torchmd", "TorchMD-ET", "torchmd-net", torchmd, 8, 4),
    "chgnet": Case("CHGNet", "chgnet", "Training on forces, 8 crystals of 4 atoms", chgnet),
    "m3gnet": Case("M3GNet", "matgl", "Training on forces, 32 crystals of 4 atoms", m3gnet),
    "orb": Case("Orb", "orb-models", "Training, 32 atoms", orb),
    "egnn": Case("EGNN", "egnn-pytorch", "Training, 1,024 residues", egnn),
    "compgcn": Case("CompGCN", "pykeen", "Training, 272,115 triples", compgcn),
    # Last, since other packages would find its stand-in for torch-scatter.
    "weather": Case("Weather forecaster", "graph-weather", "Training, 842 mesh nodes", weather),
}
