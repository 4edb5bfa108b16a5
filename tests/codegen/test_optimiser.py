"""Programs that a C compiler has translated wrongly."""

import torch

import fusedgnn as fg


def test_a_nest_whose_stores_have_no_base_address_is_not_dropped(monkeypatch):
    monkeypatch.setattr("fusedgnn.backends.cpu.schedule._WORTH_COMPILING", 0)
    torch.manual_seed(0)
    x, edges, centres = torch.randn(70, 3), torch.randint(70, (2, 500)), torch.linspace(0, 3, 8)

    def basis(x_i, x_j):
        return torch.exp(-(((x_i - x_j + 0.1).norm(dim=-1, keepdim=True) - centres) ** 2))

    with fg.explain() as log:
        result = fg.propagate(fg.Graph.from_edge_index(edges, 70), basis, reduce="none", x=x)
    assert [entry.tier for entry in log] == ["jit"]
    torch.testing.assert_close(result, basis(*x.double()[edges.flip(0)]).float())
