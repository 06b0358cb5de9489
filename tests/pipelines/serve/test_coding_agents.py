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
SECRETS = {"first.txt": "pelican", "other.txt": "walrus", "third.txt": "marmot"}
TASKS = {  # So small a model needs the call spelled out.
    "claude_code": 'Call the function Bash with {"command": "cat FILE"}, and tell me the word that it returns.',
    "codex": 'Call exec_command with cmd "cat FILE", sandbox_permissions "use_default" and workdir ".". '
    "Then tell me the content of the file.",
}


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


def first_request(agent, server, home, file):
    """Its prompt tokens, and those of them that were computed. The model often declines, so it is asked again."""
    runs = []
    for _ in range(40):
        earlier = len(server.log)
        answer = agent(server, home, TASKS[agent.__name__].replace("FILE", file))
        server.wait_until_idle()
        lines = re.findall(r"POST .* status=(\d+) prompt_tokens=(\d+) cached_tokens=(\d+)", server.log[earlier:])
        runs.append([(int(prompt), int(prompt) - int(cached)) for _, prompt, cached in lines])
        print(agent.__name__, runs[-1], repr(answer))
        assert {status for status, _, _ in lines} == {"200"}
        assert all(computed < 0.05 * prompt for prompt, computed in runs[-1][1:])
        if SECRETS[file] in answer:
            return runs[0][0]
    pytest.fail(f"no answer had the word in {file}")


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
    flags = "--model-name", "local", "--disk-cache", tmp_path / "cache", "--default", "temperature=0.4"
    with serving(isolated_bundle(), *flags) as server:
        first, second = (first_request(agent, server, tmp_path, file) for file in ("first.txt", "other.txt"))
    with serving(isolated_bundle(), *flags) as server:
        restarted = first_request(agent, server, tmp_path, "third.txt")
    assert first[0] == first[1]
    assert all(computed <= 0.25 * prompt for prompt, computed in (second, restarted))
