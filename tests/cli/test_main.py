import pytest
from click.testing import CliRunner

from histovote.cli.main import main


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("trian", "Did you mean 'train'?"),
        ("serve lab", "--model lab"),
        ("models promote lab 2", "models alias NAME default VERSION"),
        ("models rollback lab", "models alias NAME default VERSION"),
        ("models alias lab 2", "models alias NAME default VERSION"),
    ],
)
def test_a_wrong_guess_is_told_what_to_type(line, advice):
    done = CliRunner().invoke(main, line.split())
    assert done.exit_code == 2
    assert advice in done.stderr
