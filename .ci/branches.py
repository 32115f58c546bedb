"""Reads coverage's JSON report, and fails if too few branches were taken.

Coverage's own percentage counts statements as well, which flatters it.
"""

import json
import sys

totals = json.load(sys.stdin)["totals"]
percent = 100 * totals["covered_branches"] / totals["num_branches"]
print(f"{totals['covered_branches']} of {totals['num_branches']} branches taken: {percent:.1f}%")
sys.exit(percent < float(sys.argv[1]))
