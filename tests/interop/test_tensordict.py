import pytest
import torch
from hypothesis import given
from interop_batches import batches, rollout

from tailrace import Batch, InputError, Ragged
from tailrace.interop.tensordict import from_tensordict, to_tensordict

pytestmark = pytest.mark.usefixtures("td")


@given(batches())
def test_a_batch_comes_back_equal(batch):
    assert from_tensordict(to_tensordict(batch)).equals(batch)


def test_no_rows():
    batch = rollout()[:0]
    assert from_tensordict(to_tensordict(batch).clone()).equals(batch)


def test_jagged_columns_share_memory_and_combine():
    batch = rollout()
    data = to_tensordict(batch)
    assert data["logprobs"].values().data_ptr() == batch["logprobs"].values.data_ptr()
    masked = data["logprobs"] * data["response_mask"]
    assert [row.tolist() for row in masked.unbind()] == batch["logprobs"].tolist()


def test_gradients_pass_both_ways():
    values = torch.ones(3, requires_grad=True)
    back = from_tensordict(to_tensordict(Batch({"x": Ragged(values, [0, 1, 3])})))
    back["x"][1].sum().backward()
    assert values.grad.tolist() == [0, 1, 1]


def test_verls_operations_keep_rows_whole(verl):
    from verl.utils import tensordict_utils as tu

    batch = rollout()
    data = to_tensordict(batch)
    assert from_tensordict(tu.index_select_tensor_dict(data, [2, 0, 0])).equals(batch.take([2, 0, 0]))
    halves = tu.chunk_tensordict(data, 2)
    assert from_tensordict(halves[1]).equals(batch[2:])
    assert from_tensordict(tu.chunk_tensordict(data, 4)[3]).equals(batch[3:])
    assert from_tensordict(tu.concat_tensordict(halves)).equals(batch)


def test_verls_own_tensordict_comes_back(verl):
    from verl.utils import tensordict_utils as tu

    positions = [torch.arange(8).view(4, 2), torch.arange(12).view(4, 3)]
    data = tu.get_tensordict(
        {"position_ids": tu.nested_tensor_from_tensor_list(positions), "chat": [[{"a": 1}], [{"a": 2}]]},
        {"temperature": 0.5},
    )
    batch = from_tensordict(data)
    assert batch["position_ids"].lengths.tolist() == [2, 3]
    back = to_tensordict(batch)
    assert all(map(torch.equal, back["position_ids"].unbind(), positions))
    assert tu.get(back, "chat") == [[{"a": 1}], [{"a": 2}]] and tu.get(back, "temperature") == 0.5


def test_a_jagged_view_with_gaps(td):
    view = torch.nested.narrow(
        torch.arange(8).view(2, 4), 1, torch.tensor([1, 0]), torch.tensor([2, 3]), layout=torch.jagged
    )
    assert from_tensordict(td.TensorDict({"x": view}, [2]))["x"].tolist() == [[1, 2], [4, 5, 6]]


def test_bad_input_is_named(td):
    with pytest.raises(InputError, match=r"'inner'.*flatten_keys"):
        from_tensordict(td.TensorDict({"inner": {"x": torch.ones(2)}}, [2]))
    with pytest.raises(InputError, match="one dimension"):
        from_tensordict(td.TensorDict({"x": torch.ones(2)}))
    with pytest.raises(InputError, match="a TensorDict is needed"):
        from_tensordict({})
    with pytest.raises(InputError, match=r"tailrace\.id"):
        to_tensordict(Batch({"tailrace.id": [1]}))
