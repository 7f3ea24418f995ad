"""GIFT-Eval's own download, and the results file that its board takes.

The horizons, windows, seasons and names follow the board's source, SalesforceAIResearch/gift-eval.
"""

import math
import re
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxtrain._base import InputError

TERMS = {"short": 1, "medium": 10, "long": 15}  # Times the usual horizon.
COLUMNS = {
    "MSE[mean]": "mse",  # For a forecast of quantiles, the board takes the median as the mean.
    "MSE[0.5]": "mse",
    "MAE[0.5]": "mae",
    "MASE[0.5]": "mase",
    "MAPE[0.5]": "mape",
    "sMAPE[0.5]": "smape",
    "MSIS": "msis",
    "RMSE[mean]": "rmse",
    "NRMSE[mean]": "nrmse",
    "ND[0.5]": "nd",
    "mean_weighted_sum_quantile_loss": "wql",
}

_HORIZONS = {"M": 12, "W": 8, "D": 30, "H": 48, "T": 48, "S": 60}
_M4_HORIZONS = {"A": 6, "Q": 8, "M": 18, "W": 13, "D": 14, "H": 48}
_CYCLES = {"S": 3600, "T": 1440, "H": 24, "M": 12, "Q": 4}
_OLDER_UNITS = {"s": "S", "min": "T", "h": "H", "ME": "M", "QE": "Q", "YE": "A", "Y": "A"}
_TEST_SHARE, _MOST_WINDOWS = 0.1, 20
_WITH_ALL_TERMS = """
    electricity/15T electricity/H solar/10T solar/H kdd_cup_2018/H loop_seattle/5T loop_seattle/H
    sz_taxi/15T m_dense/H ett1/15T ett1/H ett2/15T ett2/H jena_weather/10T jena_weather/H
    bitbrains_fast_storage/5T bitbrains_rnd/5T bizitobs_application/10S bizitobs_service/10S
    bizitobs_l2c/5T bizitobs_l2c/H
""".split()  # noqa: SIM905
# By the start of a set's name.
_DOMAINS = {
    "Econ/Fin": ("m4_",),
    "Energy": ("electricity", "ett", "solar"),
    "Healthcare": ("hospital", "covid_deaths", "us_births"),
    "Nature": ("saugeen", "temperature_rain", "kdd_cup", "jena_weather"),
    "Sales": ("car_parts", "restaurant", "hierarchical_sales"),
    "Transport": ("loop_seattle", "sz_taxi", "m_dense"),
    "Web/CloudOps": ("bitbrains", "bizitobs"),
}
_VARIATES = {"ett": 7, "jena_weather": 21, "bitbrains": 2, "bizitobs_l2c": 7, "bizitobs": 2}


def is_set(folder: Path) -> bool:
    """Whether the folder is a data set as Hugging Face's `save_to_disk` writes it."""
    return (folder / "state.json").is_file() and bool(files_in(folder))


def files_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("data-*-of-*.arrow"))


def read_set(folder: Path) -> pa.Table:
    """Return a row for each item, without the past covariates, which are optional on the board."""
    files = files_in(folder)
    try:
        if len(files) != (count := int(files[0].stem.rpartition("-")[2])):
            raise ValueError(f"it has {len(files)} of its {count} files")
        parts = [pa.ipc.open_stream(pa.memory_map(str(file))).read_all() for file in files]
        return pa.concat_tables(parts).select(["item_id", "start", "freq", "target"])
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"{folder} is not a whole set of GIFT-Eval ({error}). Download it again."
        ) from None


def terms_of(folder: Path) -> list[dict[str, Any]]:
    """Return the name, horizon, windows and season of each task that the board makes of a set."""
    table = read_set(folder)
    freq = table["freq"][0].as_py()
    count, unit = re.findall(r"^(\d*)([^-]*)", freq)[0]
    unit = _OLDER_UNITS.get(unit, unit)
    # A set with several frequencies has a folder for each.
    name = folder.parent.name if re.fullmatch(r"\d*[A-Z]", folder.name) else folder.name
    name = name.lower().removesuffix("_with_missing").replace("saugeenday", "saugeen")
    is_m4 = "m4" in name
    if (usual := (_M4_HORIZONS if is_m4 else _HORIZONS).get(unit)) is None:
        raise InputError(f"{folder}: GIFT-Eval has no horizon for its frequency, {freq}.")
    season, rest = divmod(_CYCLES.get(unit, 1), int(count or 1))
    series = table["target"]
    if pa.types.is_nested(series.type.value_type):
        series = pc.list_flatten(series)
    tested = _TEST_SHARE * pc.min(pc.list_value_length(series)).as_py()
    key = f"{name}/{count}{unit}"
    return [
        {
            "board_name": f"{key}/{term}",
            "horizon": times * usual,
            "windows": 1 if is_m4 else min(math.ceil(tested / (times * usual)), _MOST_WINDOWS),
            "season": 1 if rest else season,
        }
        for term, times in TERMS.items()
        if term == "short" or key in _WITH_ALL_TERMS
    ]


def results_file(model: str, scores: pd.DataFrame) -> pd.DataFrame:
    """Lay out `all_results.csv`. `scores` has a row for each task, under its name on the board."""
    columns: dict[str, Any] = {"dataset": scores.index, "model": model}
    columns |= {f"eval_metrics/{name}": scores[key].to_numpy() for name, key in COLUMNS.items()}
    columns["domain"] = [
        next((domain for domain, starts in _DOMAINS.items() if name.startswith(starts)), "")
        for name in scores.index
    ]
    columns["num_variates"] = [variates_of(name) for name in scores.index]
    return pd.DataFrame(columns)


def variates_of(name: str) -> int:
    """Return how many target columns each item has in the task that the board calls `name`."""
    return next((count for start, count in _VARIATES.items() if name.startswith(start)), 1)
