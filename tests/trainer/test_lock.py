import errno
import fcntl
import os
import re

import pytest

from igo_timm import IGOError
from igo_timm.trainer._folder import lock_folder


@pytest.mark.filterwarnings("ignore:.*flock")
def test_without_flock_the_error_says_how_to_clear_a_killed_runs_lock(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    file = tmp_path / ".lock"
    lock = lock_folder(tmp_path)
    left_behind = file.read_text()
    lock.release()
    file.write_text(left_behind)
    with pytest.raises(IGOError, match=f"without flock.* delete {re.escape(str(file))}$"):
        lock_folder(tmp_path)
    file.unlink()
    lock_folder(tmp_path).release()
