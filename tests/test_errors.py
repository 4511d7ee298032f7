import errno
import resource
import signal

import numpy as np
import pytest
from safetensors import SafetensorError
from safetensors.numpy import save_file

from rlx.errors import RunError, failed_write, is_disk_full


def error_of_saving(path):
    with pytest.raises(SafetensorError) as raised:
        save_file({"weight": np.zeros(2**20)}, path)
    return failed_write(raised.value)


def test_a_write_beyond_the_limit_counts_as_a_full_disk():
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        error = error_of_saving("model.safetensors")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (error.errno, is_disk_full(error)) == (errno.EFBIG, True)


def test_any_other_failed_write_keeps_its_cause():
    error = error_of_saving("missing/model.safetensors")
    assert isinstance(error, RunError)
    assert "No such file or directory" in str(error)
