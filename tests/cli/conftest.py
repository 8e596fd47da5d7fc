import signal
from pathlib import Path

import pytest
from PIL import Image

from jaxops.cli import _main, main
from tests.cli.tracking import FRAMES


@pytest.fixture
def track(video_checkpoint, tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds `frames`, and gives its status and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_main, "_cache_compilations", lambda: None)  # It is global.
    Path("frames").mkdir()
    for index, frame in enumerate(FRAMES):
        Image.fromarray(frame).save(f"frames/f_{4 * index}.png")
    Path("model").symlink_to(video_checkpoint)

    def run(command):
        try:
            status = main(["track", "--model", "model", *command.split()])
        except SystemExit as exit_:
            status = exit_.code
        return status, capsys.readouterr().err

    # A background job, or one under `nohup`, starts with these ignored.
    before = {
        n: signal.signal(n, signal.default_int_handler) for n in (signal.SIGINT, signal.SIGHUP)
    }
    yield run
    for number, handler in before.items():
        signal.signal(number, handler)
