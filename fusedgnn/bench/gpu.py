"""`python -m fusedgnn.bench.gpu [DATA]` is `fusedgnn bench --device cuda` for a checkout with torch alone."""

import sys

from fusedgnn.bench import report, suite

if __name__ == "__main__":
    result = suite.run_on_device("cuda", next(iter(sys.argv[1:]), None))
    print(report.markdown(result))
    sys.exit(any("error" in row for row in result["cases"]))
