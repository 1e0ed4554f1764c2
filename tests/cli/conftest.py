import sys

import pytest

from tailrace import cli


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tailrace", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            cli.main()
        return (exited.value.code or 0, *capsys.readouterr())

    return run
