"""Turns a CSV file into a chart and a workbook: `python sales_report.py [ORDERS.csv]`.

It needs pandas, matplotlib and openpyxl. The sample orders are made up, and model-written.
"""

import sys
from pathlib import Path

from codemode import CodeMode

HERE = Path(__file__).parent

orders = Path(sys.argv[1]) if sys.argv[1:] else HERE / "orders.csv"
script = (HERE / "scripts" / "sales_report.py").read_text()  # A model would write this.

with CodeMode(policy="data") as cm:
    result = cm.run_sync(script, files={"orders.csv": orders})

print(result.text)
if not result.ok:
    sys.exit(1)
for name in ("sales.png", "sales.xlsx"):
    Path(name).write_bytes(result.files[name])
