"""The models and loops behind `fusedgnn train`."""

from fusedgnn.training.loop import train

__all__ = ["train"]
