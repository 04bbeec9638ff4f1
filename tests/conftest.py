import jax
import pytest

from jaxstruct._app.cli import run


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def cli(capsys):
    """Run the command line, and return what it printed."""

    def call(*words):
        run(list(map(str, words)))
        return capsys.readouterr()

    return call


@pytest.fixture
def refusal(cli, capsys):
    """Run a command that must be refused, and return its one line."""

    def call(*words):
        with pytest.raises(SystemExit) as exit_:
            cli(*words)
        printed = capsys.readouterr()
        assert (exit_.value.code, printed.out, printed.err.count("\n")) == (2, "", 1)
        return printed.err

    return call
