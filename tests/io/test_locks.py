"""The exclusive lock on a workdir."""

import pytest

from nlg_jax.core.errors import InputError
from nlg_jax.io.locks import lock_directory


def test_directory_lock_is_exclusive_until_its_block_exits(tmp_path):
    def lock_workdir():
        return lock_directory(tmp_path / "new/workdir", lock_name=".lock", owner="trainer")

    with (
        lock_workdir(),
        pytest.raises(InputError, match=r"Another trainer is using .*workdir"),
        lock_workdir(),
    ):
        pass
    with lock_workdir():
        assert (tmp_path / "new/workdir").is_dir()
