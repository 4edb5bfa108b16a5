"""Where a model's time goes, and where it would run best."""

from fusedgnn.sim.profiling.measuring import Profile, profile
from fusedgnn.sim.profiling.projecting import OGB_GRAPHS, Projection, project, project_gcn
from fusedgnn.sim.profiling.roofs import Host

__all__ = ["OGB_GRAPHS", "Host", "Profile", "Projection", "profile", "project", "project_gcn"]
