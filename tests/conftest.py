import os
import signal

os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("SVGENES_KEEP_GEOMETRY", "0")  # Or a test would get the geometry that an earlier one made.

import pytest
from hypothesis import HealthCheck, settings
from matplotlib import pyplot as plt

import tissues

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=600)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def toy():
    return tissues.toy()


@pytest.fixture
def tissue():
    return tissues.planted()


@pytest.fixture
def ctrl_c():
    """Let SIGINT raise KeyboardInterrupt, which a process started in the background does not."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
