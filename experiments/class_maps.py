"""Table 3.1 and the class maps of Figures 3.3 to 3.6 of Asadi (2022), on maps of our own.

class-counts.csv has the state-action pairs and the exact classes of square grids of growing side.
Pairs count free cells only. A dead end adds a seventh class to the 5×5 two-room, and the 5×5
four-room is a ring with no open floor. The picture has one triangle for each action.
"""

from matplotlib.figure import Figure

import jaxstruct as js
from experiments.common import parse_out, write_figure, write_table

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
    "two-room": "two-room-9",
    "four-room": "four-room-11",
    "offices": OFFICES,
    "maze": MAZE,
}


def main() -> None:
    parse_out(__doc__)
    figure = Figure(figsize=(12, 3), layout="constrained")
    panels = figure.subplots(1, len(MAPS), width_ratios=[1, 1, 1.46, 1.46])
    for axes, (name, world) in zip(panels, MAPS.items(), strict=True):
        js.plots.classes(world, axes=axes)
        axes.set_title(axes.get_title().replace("true", name))
    write_figure("class-maps", figure)

    rows = []
    for name, build in (("two-room", js.envs.two_room), ("four-room", js.envs.four_room)):
        for side in (5, 7, 9, 100):
            labels = js.exact_classes(build(side))
            n_classes = int(labels.max()) + 1
            rows.append({"env": name, "side": side, "pairs": labels.size, "classes": n_classes})
    write_table("class-counts", rows)


if __name__ == "__main__":
    main()
