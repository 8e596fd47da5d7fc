"""How `python -m benchmarks.gpu` keeps its deadlines. CI rehearses the steps themselves."""

import os
import sys
from argparse import Namespace

from benchmarks.gpu import __main__ as script
from benchmarks.gpu.runner import Step


def python(code):
    return [sys.executable, "-u", "-c", code]


def run(steps, folder, monkeypatch):
    monkeypatch.setattr(script, "COMMANDS", {"all": {"hangs": 1, "fails": 20, "passes": 20}})
    monkeypatch.setattr(script, "step_for", lambda name, _: steps[name])
    return script.run_command("all", Namespace(minutes=2, out=folder), dict(os.environ))


def test_a_step_survives_the_failure_of_another_and_keeps_what_it_wrote(tmp_path, monkeypatch):
    steps = {
        "build": Step([python("pass")]),
        "hangs": Step([python("import time; print('a first row'); time.sleep(999)")]),
        "fails": Step([python("exit(3)"), python("print('its twin')")], at_once=True),
        "passes": Step([python("print('done')")]),
    }
    assert run(steps, tmp_path, monkeypatch) == {
        "build": "passed",
        "hangs": "stopped at its deadline",
        "fails": "failed with status 3",
        "passes": "passed",
    }
    for name, text in (("hangs", "a first row"), ("fails", "its twin"), ("passes", "done")):
        assert text in (tmp_path / f"{name}.md").read_text()


def test_nothing_runs_after_a_failed_build(tmp_path, monkeypatch):
    steps = {"build": Step([["no-such-program"], python("print('built')")])}
    assert list(run(steps, tmp_path, monkeypatch)) == ["build"]
    assert "built" not in (tmp_path / "build.md").read_text()
