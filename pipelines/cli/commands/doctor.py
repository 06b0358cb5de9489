"""`pipelines doctor`"""

import click

from pipelines.cli.terminal import write
from pipelines.errors import PipelinesError

_NAME_WIDTH = 15


@click.command("doctor")
@click.option("--check", is_flag=True, help="Also run a random model against NumPy, and time 1, 2, 4 and more threads.")
def command(check: bool) -> None:
    """Says what this machine offers, and what is used. Paste it into a bug report.

    \b
    Examples:
      pipelines doctor
      pipelines doctor --check
    """
    from pipelines.doctor.facts import facts

    for name, text in facts().items():
        write(f"{name:<{_NAME_WIDTH}}{text}\n")
    if check:
        _check()


def _check() -> None:
    from pipelines.doctor.checks import run_checks
    from pipelines.doctor.random_llama import Sizes

    write("\n")
    failed = []
    for finding in run_checks(Sizes()):
        write(f"{finding.name:<{_NAME_WIDTH}}{'ok' if finding.passed else 'FAILED'}: {finding.text}\n")
        if not finding.passed:
            failed.append(finding.name)
    if failed:
        raise PipelinesError(f"these checks failed: {'; '.join(failed)}")
