"""Tables of edges, features and labels: from text and objects to cells, and from cells to tensors."""
