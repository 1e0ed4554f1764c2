import psutil
import pytest


@pytest.fixture(autouse=True)
def nothing_breaks_and_no_process_is_left(caplog):
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]
