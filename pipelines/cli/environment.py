"""Lets a flag come from the environment: `--max-queue` from `PIPELINES_MAX_QUEUE`. The command line wins."""

import shlex
from typing import Any

import click

from pipelines.cli.flags import Flag


class _EnvironmentOption(click.Option):
    def value_from_envvar(self, ctx: click.Context) -> Any:
        value = self.resolve_envvar_value(ctx)
        if value is None or (self.name == "port" and value.startswith("tcp://")):
            return None  # Kubernetes sets PIPELINES_PORT to the address of a service named pipelines.
        if not self.multiple:
            return super().value_from_envvar(ctx)
        if self.name == "api_key":  # A key may hold spaces and quotation marks, but no line break.
            return value.strip("\r\n").splitlines()
        try:
            return shlex.split(value)
        except ValueError as error:
            raise click.BadParameter(f"{self.envvar} is split as a shell would: {error}", ctx, self) from error

    def get_error_hint(self, ctx: click.Context | None) -> str:
        hint = super().get_error_hint(ctx)
        return f"{hint} (or {self.envvar})" if ctx and self.resolve_envvar_value(ctx) else hint


def from_environment(flag: Flag) -> Flag:
    names, settings = flag
    word = next(name for name in names.split() if name.startswith("--")).removeprefix("--")
    return names, {**settings, "cls": _EnvironmentOption, "envvar": f"PIPELINES_{word.upper().replace('-', '_')}"}
