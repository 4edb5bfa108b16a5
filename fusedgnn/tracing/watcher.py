from fusedgnn.capture.options import Options

__all__ = ["Options"]
