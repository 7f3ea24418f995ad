"""Forecasts that add up over a hierarchy: beer sales by agency and product.

Each agency, each product and the total get a forecast of their own, so these disagree.
`hierarchicalforecast` reconciles them. It needs means, since medians don't add up.

    python scripts/get_data.py data series/stallion
    python examples/reconcile.py data/series/stallion/stallion.parquet
"""

import sys

import pandas as pd
from hierarchicalforecast.core import HierarchicalReconciliation
from hierarchicalforecast.methods import MinTrace
from hierarchicalforecast.utils import aggregate

import jaxtrain as jt

HORIZON = 6
LEVELS = [["all"], ["all", "agency"], ["all", "sku"], ["all", "agency", "sku"]]


def main(file: str, seed: int = 0) -> None:
    sales = pd.read_parquet(file).rename(columns={"date": "ds", "volume": "y"})
    sales = sales[["agency", "sku", "ds", "y"]].astype({"agency": str, "sku": str})
    series, summing, levels = aggregate(sales.assign(all="all"), LEVELS)
    history = series[series["ds"] < series["ds"].drop_duplicates().nlargest(HORIZON).min()]

    forecaster = jt.forecast.train(history, horizon=HORIZON, seed=seed, progress=False)
    means = forecaster.predict(history, mean=True)[["unique_id", "ds", "mean"]]

    reconciler = HierarchicalReconciliation([MinTrace(method="wls_struct")])
    frame = reconciler.reconcile(means, tags=levels, S_df=summing)
    frame.columns = ["unique_id", "ds", "as forecast", "reconciled"]
    frame = frame.merge(series, on=["unique_id", "ds"]).set_index("unique_id")

    for way in ("as forecast", "reconciled"):
        for level, names in levels.items():
            own = frame.loc[names]
            error = (own[way] - own["y"]).abs().sum() / own["y"].sum()
            print(f"{level}, {way}: the sum is {own[way].sum():.0f}, and the error {error:.1%}")


if __name__ == "__main__":
    main(sys.argv[1])
