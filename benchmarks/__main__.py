"""`python -m benchmarks [ROW]...`"""

import os

import click

from benchmarks import STORE, accuracy, limits, scaling
from benchmarks.race import race
from benchmarks.report import HEADER, OURS, draw_chart, results, spread
from benchmarks.rows import ROWS
from benchmarks.workloads import THREADS

_TABLES = {"scaling": scaling.report, "perplexity": accuracy.report}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*ROWS, *_TABLES]))
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="Turns for each engine.")
def main(names: tuple[str, ...], rounds: int) -> None:
    """Runs the named rows and tables, or all. Nothing else should be running."""
    STORE.mkdir(exist_ok=True)
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    names = names or (*ROWS, *_TABLES)
    if rows := [ROWS[name] for name in names if name in ROWS]:
        read, multiplied = map(spread, race({"read": limits.bandwidth, "multiply": limits.arithmetic}, rounds).values())
        print(
            f"Readings on {THREADS} threads: {read} GB/s read from memory, {multiplied} GFLOP/s in float32.\n\n{HEADER}"
        )
        found = []
        for row in rows:
            contenders = {OURS: row.ours, **{name: peer for goal in row.goals for name, peer in goal.peers.items()}}
            for result in results(row, race(contenders, 1 if row.cold else rounds, warm_up=not row.cold)):
                found.append(result)
                print(result, flush=True)
        draw_chart(found, STORE / "performance.png")
    for name in names:
        if name in _TABLES:
            print()
            _TABLES[name]()


if __name__ == "__main__":
    main()
