"""Table 3.1 and the class maps of Figures 3.3 to 3.6 of Asadi (2022), on maps of our own."""

from matplotlib.figure import Figure

import jaxstruct as js
from experiments.common import arguments, report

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
    args = arguments(__doc__)
    figure = Figure(figsize=(12, 3), layout="constrained")
    panels = figure.subplots(1, len(MAPS), width_ratios=[1, 1, 1.46, 1.46])
    for axes, (name, world) in zip(panels, MAPS.items(), strict=True):
        js.plots.classes(world, axes=axes)
        axes.set_title(axes.get_title().replace("true", name))
    figure.savefig(args.out / "class-maps.png", dpi=100)

    sizes, rows = (5, 7, 9, 100), []
    for name, build in (("two-room", js.envs.two_room), ("four-room", js.envs.four_room)):
        classes = [js.exact_classes(build(size)) for size in sizes]
        rows.append([name, "pairs", *(f"{labels.size:,}" for labels in classes)])
        rows.append([name, "classes", *(str(labels.max() + 1) for labels in classes)])
    report(args.out / "table-3.1.md", rows, ["Environment", "", *(f"{n}×{n}" for n in sizes)])


if __name__ == "__main__":
    main()
