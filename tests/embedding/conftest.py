import pytest
from click.testing import CliRunner

from histovote.cli.main import main
from histovote.registry import Registry
from tests.registry.networks import add_transformer


@pytest.fixture
def models(tmp_path):
    """A registry with the encoder `tiny`."""
    add_transformer(registry := Registry(tmp_path / "registry"), tmp_path)
    return registry


@pytest.fixture
def embed(models):
    """Runs `histovote embed` with that encoder."""
    return lambda *words: CliRunner().invoke(
        main, ["embed", "--encoder", "tiny", "--registry", str(models.root), *map(str, words)]
    )
