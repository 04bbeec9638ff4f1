"""Table 3.1 and the class maps of Figures 3.3 to 3.6 of Asadi (2022), on maps of our own."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import jaxstruct as js
from experiments.common import arguments, report
from jaxstruct._mdp.envs.grid import read_map, room_map
from jaxstruct._report.classes import draw_grid

OFFICES = """
    ###################
    #S....#.....#.....#
    #.....#.....#.....#
    #.................#
    #.....#.....#.....#
    ###.#####.#####.###
    #.................#
    #..##...###...##..#
    #..##...###...##..#
    #.................#
    #########.#########
    #................G#
    ###################
"""
MAZE = """
    ###################
    #S..#.......#.....#
    #...#.#####.#.###.#
    #...#.#...#...#...#
    #.###.#...#####.###
    #.....#.........#.#
    #####.####.####.#.#
    #...#....#....#...#
    #...####.####.###.#
    #...........#.....#
    #...#######.#.....#
    #...#.......#....G#
    ###################
"""
MAPS = {
    "two-room": room_map(9, four=False),
    "four-room": room_map(11, four=True),
    "offices": OFFICES,
    "maze": MAZE,
}


def draw(layout: Axes, colours: Axes, name: str, text: str) -> None:
    cells, classes = read_map(text), np.asarray(js.exact_classes(js.envs.grid_world(text)))
    draw_grid(layout, cells)
    draw_grid(colours, cells, classes)
    layout.set_title(name)
    colours.set_title(f"{classes.size} pairs, {classes.max() + 1} classes")


def main() -> None:
    args = arguments(__doc__)
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    panels = figure.subplots(2, len(MAPS), width_ratios=[1, 1, 1.46, 1.46])
    for (layout, colours), (name, text) in zip(panels.T, MAPS.items(), strict=True):
        draw(layout, colours, name, text)
    figure.savefig(args.out / "class-maps.png", dpi=100)

    sizes, rows = (5, 7, 9, 100), []
    for name, build in (("two-room", js.envs.two_room), ("four-room", js.envs.four_room)):
        classes = [js.exact_classes(build(size)) for size in sizes]
        rows.append([name, "pairs", *(f"{labels.size:,}" for labels in classes)])
        rows.append([name, "classes", *(str(labels.max() + 1) for labels in classes)])
    report(args.out / "table-3.1.md", rows, ["Environment", "", *(f"{n}×{n}" for n in sizes)])


if __name__ == "__main__":
    main()
