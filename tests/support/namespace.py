"""Runs tests where loopback is the whole network, for programs that would otherwise reach out."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.support import ROOT

_BUNDLE_VARIABLE = "PIPELINES_TEST_BUNDLE"
_ISOLATE = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
isolated = pytest.mark.skipif(_BUNDLE_VARIABLE not in os.environ, reason="runs inside a network of its own")


def skip_without_namespaces():
    if subprocess.run(["sh", "-c", '"$@"', "sh", *_ISOLATE, "true"], check=False).returncode:
        pytest.skip("needs unshare and ip, and leave to make a network namespace")


def run_isolated(bundle, *arguments, timeout=900):
    """Runs pytest there. Nothing can be downloaded, so its tests take their model from a bundle."""
    command = [*_ISOLATE, sys.executable, "-m", "pytest", "-q", *arguments]
    settings = {"env": os.environ | {_BUNDLE_VARIABLE: str(bundle)}, "cwd": ROOT, "timeout": timeout}
    done = subprocess.run(command, capture_output=True, text=True, check=False, **settings)
    assert (done.returncode, "skipped" in done.stdout) == (0, False), done.stdout[-8000:]
    return done.stdout


def isolated_bundle():
    assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]
    return os.environ[_BUNDLE_VARIABLE]
