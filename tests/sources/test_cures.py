"""The cure that a refusal suggests works as it stands, from Python and pasted into the command."""

import ast
import re
import shlex
from pathlib import Path

import pytest

import offline_rl as orl
from offline_rl.cures import split_at_cures


def csv(header, *rows):
    return "\n".join([header, *rows]) + "\n"


def sessions(name):
    quoted = '"' + name.replace('"', '""') + '"'
    return csv(f"{quoted},obs,action,reward", *(f"{row // 3},{row}.5,{row % 2},1" for row in range(12)))


REFUSED = {
    "ambiguous dates": csv("episode,time,obs,action", "0,01/02/2024 10:00,1,0", "0,02/02/2024 10:00,2,1"),
    "dates as numbers": csv("episode,time,obs,action", "0,20240131,1,0", "0,20240201,2,1"),
    "days of a spreadsheet": csv("episode,time,obs,action", "0,45000,1,0", "0,45001,2,1"),
    "a decimal comma": csv("episode,obs,action", '0,"1,500",0', '0,"2,250",1'),
    "placeholders": csv("episode,obs,action", *(f"0,{-9999 if row == 9 else 20 + row / 7},1" for row in range(30))),
    "a missing value": csv("episode,obs,action", "0,1,0", "0,,1", "0,3,0"),
    "a missing step": csv("episode,step,obs,action", "0,0,1,0", "0,1,2,1", "0,5,3,0"),
    "steps that are times": csv("episode,step,obs,action", *(f"0,{step},1,0" for step in (0, 1, 2, 3, 3.5))),
    "a log without ends": csv("time,obs,action", "2024-01-01 10:00,1,0", "2024-01-01 10:10,2,1"),
    "a terminal without done": csv("obs,action,done,terminal", "1,0,0,0", "2,1,0,1", "3,0,0,1", "4,0,0,0"),
    "a probability of 0": csv("obs,action,reward,propensity", "1,0,1,0.5", "2,1,0,0"),
    "a forgotten group": csv(
        "pump no,obs,action,done", *(f"{row % 2},{row % 2 * 50 + row / 10},0,0" for row in range(40))
    ),
    "an unnamed episode column": sessions("session_id"),
    "a name with spaces": sessions("Test run no"),
    "a name with an apostrophe": sessions("driver's trip"),
    "a name with quotes": sessions('"best" run'),
    "a name with a comma": sessions("day, run"),
    "a name that a shell would expand": sessions("`a` $b [c]* run"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_every_complete_cure_makes_the_import_work(case, cli):
    Path("log.csv").write_text(REFUSED[case])
    with pytest.raises(orl.InputError) as refusal:
        orl.import_dataset("log.csv", name="data")
    printed = cli("datasets", "import", "log.csv", "--name=data").err

    # The prose is the same in both, so what lies between is what a user would copy.
    parts = split_at_cures(str(refusal.value))
    pattern = "".join(re.escape(part) if isinstance(part, str) else "(--.+?)" for part in parts)
    pasted = re.search(pattern + "$", printed).groups()
    complete = [(cure, flags) for cure, flags in zip(refusal.value.cures, pasted, strict=True) if cure.is_complete]
    assert complete
    for cure, flags in complete:
        dataset = orl.import_dataset("log.csv", name="data", **cure.options)
        summary = cli("datasets", "import", "log.csv", "--name=pasted", "--json", *shlex.split(flags)).json
        assert summary["fingerprint"] == dataset.fingerprint


def test_only_the_command_names_flags_in_its_messages():
    package = Path(orl.__file__).parent
    offenders = []
    for path in package.rglob("*.py"):
        source = path.read_text()
        if path.relative_to(package).parts[0] in ("cli", "cures.py") or "--" not in source:
            continue
        nodes = list(ast.walk(ast.parse(source)))
        docstrings = [node.value for node in nodes if isinstance(node, ast.Expr)]
        offenders += [
            f"{path.name}:{node.lineno}"
            for node in nodes
            if isinstance(node, ast.Constant)
            and node not in docstrings
            and re.search(r"(?<![\w-])--[a-z]", str(node.value))
        ]
    assert not offenders
