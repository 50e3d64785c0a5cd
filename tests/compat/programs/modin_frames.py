"""Modin, on its Ray engine or on its serial one: `modin_frames.py ray|serial`."""

import os
import sys

os.environ |= {"MODIN_ENGINE": "ray" if sys.argv[1] == "ray" else "python", "MODIN_CPUS": "2"}

import modin.pandas as pd
import numpy as np

random = np.random.default_rng(7)
columns = {"shop": random.integers(9, size=50_000), "amount": random.integers(1000, size=50_000)}
pd.DataFrame(columns).to_csv("sales.csv", index=False)

sales = pd.read_csv("sales.csv")
shops = pd.DataFrame({"shop": range(9), "region": list("nnnssseew")})
joined = sales.merge(shops, on="shop")
joined["tax"] = joined["amount"].apply(lambda amount: amount // 5)
print("result:", joined.groupby("region")[["amount", "tax"]].sum().to_dict())
print("result:", joined.sort_values(["amount", "shop"]).tail(3).to_numpy().tolist())
print("result:", sales.describe().round(6).to_dict(), joined["region"].value_counts().to_dict())
print("elsewhere:", os.getpid() not in set(sales["shop"].apply(lambda _: os.getpid()).unique()))
