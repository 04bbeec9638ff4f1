"""The settings and helpers that the experiments share."""

import argparse
from pathlib import Path

import numpy as np
import xarray
from jax.typing import ArrayLike
from tabulate import tabulate

import jaxstruct as js

# The four environments of Section 3.6.3 of Asadi (2022), with their horizons.
SETTINGS = {
    "ergodic-riverswim-25": (js.envs.river_swim(25, ergodic=True), 200_000),
    "ergodic-riverswim-50": (js.envs.river_swim(50, ergodic=True), 500_000),
    "riverswim-25": (js.envs.river_swim(25), 500_000),
    "four-room": (js.envs.four_room(), 500_000),
}


def arguments(description: str | None, runs: int | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("results/experiments"))
    if runs is not None:
        parser.add_argument("--runs", type=int, default=runs)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    return args


def mean_and_error(values: ArrayLike) -> tuple[float, float]:
    values = np.asarray(values, float)
    return values.mean(), values.std(ddof=1) / np.sqrt(values.size)


def curves(by_name: dict[str, ArrayLike], times: ArrayLike) -> xarray.DataArray:
    stacked = np.stack([np.asarray(values) for values in by_name.values()])
    labels = {"name": list(by_name), "time": np.asarray(times)}
    return xarray.DataArray(stacked, labels, ("name", "run", "time"))


def report(path: Path, rows: list[list[str]], headers: list[str]) -> None:
    table = tabulate(rows, headers, tablefmt="github", disable_numparse=True)
    path.write_text(table + "\n", encoding="utf-8")
    print(table)
