"""Stand-ins for PyG's compiled companions: pyg-lib, torch-scatter, torch-cluster and parts of torch-sparse."""

from fusedgnn.companions.switch import disable, enable

__all__ = ["disable", "enable"]
