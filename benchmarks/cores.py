"""The command line on one core and on two, and its compilation time."""

import statistics

from benchmarks.common import command_line, show, start

JOBS = [
    ("learners", "regret ergodic-riverswim-25 ucrl2-l c-ucrl-known --horizon 2e5 --runs 600"),
    ("learners", "regret ergodic-riverswim-25 c-ucrl --horizon 2e5 --runs 200"),
    ("variants", "colme restricted --runs 40"),
]


def main() -> None:
    args, rows = start(__doc__), []
    for field, words in JOBS:
        rounds = [
            [command_line(*words.split(), cores=cores)[field] for cores in (1, 2)]
            for _ in range(args.repeats)
        ]
        for name in rounds[0][0]:
            ratio = statistics.median(a[name]["seconds"] / b[name]["seconds"] for a, b in rounds)
            compiling = (
                statistics.median(report[name]["compile_seconds"] for report in reports)
                for reports in zip(*rounds, strict=True)
            )
            rows.append([name, f"{ratio:.2f}", *(f"{time:.1f}" for time in compiling)])
    show(rows, ["", "Speed-up on 2 cores", "Compiling, 1 core (s)", "2 cores (s)"])


if __name__ == "__main__":
    main()
