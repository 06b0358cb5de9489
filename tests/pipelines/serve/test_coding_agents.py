"""The real Claude Code and Codex, with the settings that docs/coding-agents.md gives."""

import json
import re
import shutil
import subprocess

import pytest

import pipelines
from tests.support import GRANITE, ROOT
from tests.support.namespace import isolated, isolated_bundle, run_isolated, skip_without_namespaces
from tests.support.packages import coding_agents
from tests.support.processes import serving

pytestmark = pytest.mark.slow
DOCS = (ROOT / "docs" / "coding-agents.md").read_text()
SECRETS = {"note.txt": "pelican", "other.txt": "walrus", "third.txt": "marmot"}


def documented(heading, server):
    """The first block of code under that heading, for this server."""
    block = DOCS.partition(f"## {heading}\n")[2].split("```")[1].partition("\n")[2]
    return block.replace("http://127.0.0.1:8000", server.url)


def program(name):
    return next(path for path in coding_agents().glob(f"node_modules/@*/*-linux-*/**/{name}") if path.is_file())


def run_agent(command, home, environment):
    settings = {"cwd": home / "project", "env": {"HOME": str(home), "PATH": "/usr/bin:/bin", **environment}}
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=1500, check=False, **settings
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def claude_code(server, home, task):
    environment = dict(re.findall(r"export (\w+)=(\S+)", documented("Claude Code", server)))
    command = [program("claude"), "--print", task, "--max-turns", "5", "--output-format", "json"]
    return json.loads(run_agent([*command, "--allowedTools", "Bash(cat:*)"], home, environment))["result"]


def codex(server, home, task):
    (home / ".codex").mkdir(exist_ok=True)
    (home / ".codex" / "config.toml").write_text(documented("Codex", server))
    return run_agent([program("codex"), "exec", "--skip-git-repo-check", task], home, {})


def requests_of(agent, server, home, file):
    """The prompt tokens of each request of one run, and those of them that were computed."""
    earlier = len(server.log)
    answer = agent(server, home, f"Run the shell command `cat {file}`, and tell me what it prints.")
    server.wait_until_idle()
    lines = re.findall(r"method=POST .* status=(\d+) prompt_tokens=(\d+) cached_tokens=(\d+)", server.log[earlier:])
    counts = [(int(prompt), int(prompt) - int(cached)) for _, prompt, cached in lines]
    print(agent.__name__, counts, repr(answer))
    assert {status for status, _, _ in lines} == {"200"}
    assert SECRETS[file] in answer
    assert len(counts) > 1
    assert all(computed < 0.05 * prompt for prompt, computed in counts[1:])
    return counts


@pytest.mark.parametrize("agent", ["claude_code", "codex"])
def test_in_a_network_of_its_own(tmp_path, agent):
    skip_without_namespaces()
    if not shutil.which("npm"):
        pytest.skip("needs npm")
    coding_agents()
    pipelines.export(GRANITE, tmp_path / "bundle")
    print(run_isolated(tmp_path / "bundle", __file__, "-s", "-m", "slow", "-k", f"isolated and {agent}", timeout=3600))


@isolated
@pytest.mark.parametrize("agent", [claude_code, codex])
def test_isolated_it_uses_a_tool_and_computes_each_token_once(tmp_path, agent):
    (tmp_path / "project").mkdir()
    for name, secret in SECRETS.items():
        (tmp_path / "project" / name).write_text(f"{secret}\n")
    flags = "--model-name", "local", "--disk-cache", tmp_path / "cache", "--default", "temperature=0"
    with serving(isolated_bundle(), *flags) as server:
        first, second = (requests_of(agent, server, tmp_path, file) for file in ("note.txt", "other.txt"))
    with serving(isolated_bundle(), *flags) as server:
        restarted = requests_of(agent, server, tmp_path, "third.txt")
    assert first[0][0] == first[0][1]
    assert all(computed <= 0.25 * prompt for prompt, computed in (second[0], restarted[0]))
