import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """Return the folder of real scans, or skip where there is none."""
    folder = os.environ.get("DIPY_NLC_REAL_DATA")
    if not folder:
        pytest.skip("DIPY_NLC_REAL_DATA is not set")
    return Path(folder)
