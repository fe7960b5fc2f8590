"""Runs in the sandbox. It reads orders.csv, and leaves a chart and a workbook."""

import pandas as pd
from matplotlib.figure import Figure

orders = pd.read_csv("orders.csv", parse_dates=["date"])
orders["month"] = orders["date"].dt.strftime("%Y-%m")
monthly = orders.pivot_table("total", index="month", columns="region", aggfunc="sum", fill_value=0)

figure = Figure(layout="constrained")
monthly.plot.bar(ax=figure.subplots(), title="Sales by month", rot=0)
figure.savefig("sales.png")

with pd.ExcelWriter("sales.xlsx") as workbook:
    monthly.to_excel(workbook, sheet_name="By month")
    orders.to_excel(workbook, sheet_name="Orders", index=False)

print(f"{len(orders)} orders came to {orders['total'].sum():,.2f}.")
