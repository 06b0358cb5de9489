"""`python -m benchmarks [ROW]...`"""

import os
from pathlib import Path

import click

from benchmarks import STORE, accuracy, balance, encodings, limits, neighbours, scaling, waiting
from benchmarks.avx2 import limit_to_avx2
from benchmarks.race import race
from benchmarks.report import HEADER, OURS, draw_chart, results, spread
from benchmarks.rows import LLAMA_CPP, all_rows
from benchmarks.workloads import THREADS

_TABLES = {
    "balance": balance.report,
    "neighbours": neighbours.report,
    "waiting": waiting.report,
    "scaling": scaling.report,
    "errors": encodings.report,
    "perplexity": accuracy.report,
    "cache-perplexity": accuracy.report_caches,
}


def _named_programs(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> dict[str, Path]:
    programs: dict[str, Path] = {}
    for value in values:
        name, _equals, path = value.rpartition("=")
        program = Path(path).expanduser().absolute()
        if not program.is_file() or not os.access(program, os.X_OK):
            raise click.BadParameter(f"{path} is not a program")
        if name in (LLAMA_CPP, OURS, *programs):
            raise click.BadParameter(f"the name {name} is taken")
        programs[name or path] = program
    return programs


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*all_rows({}), *_TABLES]))
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="Turns for each engine.")
@click.option(
    "--peer",
    "forks",
    multiple=True,
    metavar="[NAME=]PATH",
    callback=_named_programs,
    help="A further llama-bench program. The fastest peer counts.",
)
@click.option("--avx2", is_flag=True, help="Hold the engines to AVX2. Each --peer must have been built for it.")
def main(names: tuple[str, ...], rounds: int, forks: dict[str, Path], avx2: bool) -> None:
    """Runs the named rows and tables, or all. Nothing else should be running."""
    STORE.mkdir(exist_ok=True)
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    if avx2:
        limit_to_avx2()
    known = all_rows(forks)
    names = names or (*known, *_TABLES)
    if rows := [known[name] for name in names if name in known]:
        readings = race({"read": limits.bandwidth, "multiply": limits.arithmetic}, rounds)
        read, multiplied = (spread(each.figures) for each in readings.values())
        print(
            f"Readings on {THREADS} threads: {read} GB/s read from memory, {multiplied} GFLOP/s in float32.\n\n{HEADER}"
        )
        found = []
        for row in rows:
            contenders = {OURS: row.ours, **{name: peer for goal in row.goals for name, peer in goal.peers.items()}}
            for result in results(row, race(contenders, row.rounds(rounds), warm_up=not row.cold)):
                found.append(result)
                print(result, flush=True)
        draw_chart(found, STORE / "performance.png")
    for name in names:
        if name in _TABLES:
            print()
            _TABLES[name]()


if __name__ == "__main__":
    main()
