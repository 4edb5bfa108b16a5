"""The default GCN's test accuracy, from our layers and from PyG's."""

import json

from common import command, located

from fusedgnn.bench.tables import table

rows = []
for title, name in (("Cora", "cora"), ("PubMed", "pubmed")):
    reports = [
        json.loads(command("train", located(name), "--runs", 5, "--no-baseline", "--json", *how))
        for how in ((), ("--stock",))
    ]
    cells = (f"{report['test']['accuracy']:.1%} +- {100 * report['test_std']['accuracy']:.1f}" for report in reports)
    rows.append((title, *cells))
print(table(("Data", "fusedgnn", "`--stock`"), rows))
