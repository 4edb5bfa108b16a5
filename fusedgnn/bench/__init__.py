"""What `fusedgnn bench` runs. The command and its JSON are the interface; nothing here is public."""

__all__: list[str] = []
