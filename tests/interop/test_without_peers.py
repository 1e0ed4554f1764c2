import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace import Batch, InputError, interop
from tailrace.interop.verl import get_seqlen_balanced_partitions


def test_the_public_names():
    assert {name: getattr(interop, name).__all__ for name in interop.__all__} == {
        "areal": ["MicroBatchSpec", "SequenceSample", "SequenceSplitSpec", "flat2d"],
        "nemo": ["gather_jagged_object_lists", "rebalance_nd_tensor"],
        "trl": ["rollout_func"],
        "tensordict": ["from_tensordict", "to_tensordict"],
        "verl": [
            "dataproto_to_meta",
            "dispatch_mode",
            "from_dataproto",
            "get_seqlen_balanced_partitions",
            "meta_to_dataproto",
            "through_store",
            "to_dataproto",
        ],
    }


def test_importing_the_adapters_loads_no_peer():
    code = (
        "import sys; from tailrace.interop import *; print({'verl', 'tensordict', 'ray'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(("name", "call"), [("verl", "to_dataproto"), ("tensordict", "to_tensordict")])
def test_a_missing_package_says_how_to_install_it(monkeypatch, name, call):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=f"pip install {name}"):
        getattr(getattr(interop, name), call)(Batch())


@given(st.lists(st.sampled_from([0, 0, 1, 7, 500]), min_size=1, max_size=16), st.data())
def test_partitions_keep_verls_contract(lengths, data):
    count = data.draw(st.integers(1, len(lengths)))
    equal = len(lengths) % count == 0 and data.draw(st.booleans())
    parts = get_seqlen_balanced_partitions(seqlen_list=lengths, k_partitions=count, equal_size=equal)
    assert len(parts) == count and all(part and part == sorted(part) for part in parts)
    assert sorted(row for part in parts for row in part) == list(range(len(lengths)))
    assert not equal or len(set(map(len, parts))) == 1


def test_impossible_partitions():
    with pytest.raises(InputError, match="2 rows cannot fill 3"):
        get_seqlen_balanced_partitions([1, 2], 3, False)
    with pytest.raises(InputError, match="equal size"):
        get_seqlen_balanced_partitions([1, 2, 3], 2, True)
