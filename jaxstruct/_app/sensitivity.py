"""The `sensitivity` command."""

import argparse
import itertools
import json
from typing import Any

import jax
import numpy as np
from tabulate import tabulate
from tqdm import tqdm

from jaxstruct._app import gradients, options, store
from jaxstruct._gradients.expected import sensitivity

FIGURES = options.figures("sensitivity.png", "plots:sensitivity_figure")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "sensitivity",
        help="how a result depends on delta and alpha",
        description="An expected result and its derivatives, with standard errors, over a grid.",
    )
    gradients.add_subject(parser)
    add = parser.add_argument
    add("--delta", help="a list (default 0.005,0.05,0.3; for colme 0.0001,0.001,0.01)")
    add("--alpha", help="a list (default 1.5,2,4,8,16; for colme 0,1,4)")
    parser.set_defaults(command=run)


def run(args: argparse.Namespace) -> None:
    subject = gradients.read_subject(args)
    deltas, alphas = (
        ("0.0001,0.001,0.01", "0,1,4") if subject.is_colme else ("0.005,0.05,0.3", "1.5,2,4,8,16")
    )
    grid = {"delta": sorted(set(options.numbers("--delta", args.delta or deltas)))}
    if subject.has_alpha:
        grid["alpha"] = sorted(set(options.numbers("--alpha", args.alpha or alphas)))
    learners = [
        subject.build(*cell) for cell in itertools.product(grid["delta"], grid.get("alpha", [None]))
    ]
    study = {"command": "sensitivity", **subject.study, **grid}
    folder = options.open_folder(args, study, FIGURES)

    cells = []
    with tqdm(total=len(learners), unit="setting", disable=args.json, delay=1e-3) as bar:
        for learner in learners:
            found = sensitivity(
                jax.random.key(args.seed), subject.env, learner, wrt=list(grid), **subject.call
            )
            cells.append({"value": found.value, "se": found.value_se})
            for name in grid:
                cells[-1] |= {
                    f"d_{name}": found.derivative[name],
                    f"d_{name}_se": found.derivative_se[name],
                }
            bar.update()
    shape = [len(values) for values in grid.values()]
    variables = {
        field: (list(grid), np.reshape([float(cell[field]) for cell in cells], shape))
        for field in cells[0]
    }
    data = store.labelled(variables, grid, study)
    summary = data.to_dataframe()
    rows = summary.reset_index().to_dict("records")
    print(
        json.dumps({"measure": study["measure"], "grid": rows})
        if args.json
        else _as_text(rows, grid, study),
        flush=True,
    )
    options.save(args, folder, data, summary)


def _as_text(rows: list[dict], grid: dict, study: dict[str, Any]) -> str:
    pairs = [("value", "se"), *((f"d_{name}", f"d_{name}_se") for name in grid)]
    table = [
        [
            *(f"{row[name]:g}" for name in grid),
            *(options.with_error(row[x], row[se]) for x, se in pairs),
        ]
        for row in rows
    ]
    headers = [*grid, study["measure"], *(f"d / d {name}" for name in grid)]
    text = tabulate(table, headers, disable_numparse=True, stralign="right")
    return (
        f"{gradients.heading(study)}\n\n{text}\n\n"
        f"± is one standard error over {study['runs']:,} runs. A derivative is the mean slope over "
        f"± {study['width']:g} on the parameter's logarithmic scale."
    )
