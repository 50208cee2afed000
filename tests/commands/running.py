"""Running the `fastsde` command within a test."""

import shlex

from fastsde.cli import main

# For the forecaster and the imputer.
TINY = "--hidden-channels 4 --window-length 8 --max-epochs 1 --batch-size 512 --quiet"


def runner(tmp_path, monkeypatch, capsys):
    """Runs a command in `tmp_path`, checks its status, and returns its two outputs."""
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        capsys.readouterr()
        try:
            actual = main(shlex.split(command))
        except SystemExit as stop:
            actual = stop.code
        outputs = capsys.readouterr()
        assert actual == status, outputs.err
        return outputs

    return run
