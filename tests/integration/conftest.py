import pytest

from tests.support.recipes import recipe_command, write_recipe_dataset


@pytest.fixture(scope="session")
def run_recipe(cli, trained, tmp_path_factory):
    """Return a function that runs a shipped GPU config, by its name and with more flags, on a small model."""
    dataset = write_recipe_dataset(tmp_path_factory.mktemp("data") / "images")

    def run(name, *flags):
        return cli(*recipe_command(name, dataset, trained), *flags)

    return run


@pytest.fixture
def no_wait_for_locks(monkeypatch):
    """Make a job refuse a locked folder at once, and not wait for a killed job's workers to let go of it."""
    monkeypatch.setattr("vitpe.utils.run_folder._ORPHAN_SECONDS", 0)
