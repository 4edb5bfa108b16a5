"""One graph across the processes of `torch.distributed`: each rank holds some nodes and the edges that end at them."""

from fusedgnn.distributed.graph import ShardGraph
from fusedgnn.distributed.joining import join
from fusedgnn.distributed.model import replicate, sum_gradients
from fusedgnn.distributed.ranks import RankError
from fusedgnn.distributed.shards import Shard, load_shard, write_shards

__all__ = ["RankError", "Shard", "ShardGraph", "join", "load_shard", "replicate", "sum_gradients", "write_shards"]
