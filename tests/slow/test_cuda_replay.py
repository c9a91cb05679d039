"""A loaded model's calls as CUDA graphs, on doubles/cuda_double.c, which runs only fills, copies and f32 matmuls."""

import pytest

SQUARE = "tensor<16x16xf32>"


def product(name, left, right):
    return f"""%zero_{name} = arith.constant dense<0.0> : {SQUARE}
      %{name} = linalg.matmul ins(%{left}, %{right} : {SQUARE}, {SQUARE}) outs(%zero_{name} : {SQUARE}) -> {SQUARE}"""


# The first product is scratch memory, and the three results are parts of one buffer.
CHAIN = f"""func.func @main(%x: {SQUARE}, %y: {SQUARE}) -> (tensor<32x16xf32>, tensor<9xi16>, tensor<5xf32>, i32) {{
  {product("first", "x", "y")}
  {product("second", "first", "y")}
  %kept = util.optimization_barrier %second : {SQUARE}
  %joined = tensor.concat dim(0) %kept, %x : ({SQUARE}, {SQUARE}) -> tensor<32x16xf32>
  %short = arith.constant 258 : i16
  %half = arith.constant 0.5 : f32
  %number = arith.constant 3 : i32
  %shorts = flow.tensor.splat %short : tensor<9xi16>
  %halves = flow.tensor.splat %half : tensor<5xf32>
  return %joined, %shorts, %halves, %number : tensor<32x16xf32>, tensor<9xi16>, tensor<5xf32>, i32
}}"""
CALLS_OF_CHAIN = """
random = np.random.default_rng(0)
inputs = [random.integers(-3, 3, (2, 16, 16)).astype(np.float32) for _ in range(8)]
results = [model(x, y) for x, y in inputs]
for (x, y), (joined, shorts, halves, number) in zip(inputs, results):
    np.testing.assert_array_equal(joined, np.concatenate([x @ y @ y, x]))
    assert (shorts.tolist(), halves.tolist(), number) == ([258] * 9, [0.5] * 5, 3)
"""
JOIN = """func.func @main(%x: tensor<?xi8>, %y: tensor<?xi8>) -> tensor<?xi8> {
  %z = tensor.concat dim(0) %x, %y : (tensor<?xi8>, tensor<?xi8>) -> tensor<?xi8>
  return %z : tensor<?xi8>
}"""
# Calls `main` on parts of the device's memory, and leaves its result there, as a user of PyTorch would.
ON_DEVICE = """
import iree.runtime as rt
from specmgr.devices.runtime import DeviceValue

runtime = model.main._exchange.runtime

def placed(values):
    buffer = runtime.upload(np.int8(values).view(np.uint8))
    start, view = runtime.gpu.address(buffer), rt.HalBufferView(buffer, [len(values)], rt.HalElementType.INT_8)
    return DeviceValue(len(values), (start, start + len(values)), lambda: view)

def called(*arguments):
    [result], wait = model.main._start(arguments)
    wait()
    return result

def read(result):
    return runtime.download(result).tolist()
"""


@pytest.mark.parametrize(
    "flags", [(), ("--iree-hal-indirect-command-buffers=false",)], ids=["reused", "one-shot"]
)
def test_calls_after_the_second_are_replayed_on_their_own_arguments(on_cuda, flags):
    on_cuda(
        CHAIN, CALLS_OF_CHAIN + 'assert (total("graph_count"), total("graph_launches")) == (1, 6)', *flags
    )


@pytest.mark.parametrize("refused", ["Instantiate", "GraphLaunch"])
def test_iree_makes_the_calls_whose_graph_cuda_refuses(on_cuda, monkeypatch, refused):
    monkeypatch.setenv("DOUBLE_REFUSE", refused)
    on_cuda(CHAIN, CALLS_OF_CHAIN + 'assert total("graph_launches") == 0')


def test_a_driver_for_an_older_cuda_leaves_every_call_to_iree(on_cuda, monkeypatch):
    monkeypatch.setenv("DOUBLE_CUDA", "12040")
    on_cuda(CHAIN, CALLS_OF_CHAIN + 'assert total("graph_count") == 0')


def test_results_that_are_kept_keep_their_values_and_only_moved_buffers_update_the_graph(on_cuda):
    script = """
inputs = [(placed([n, n + 1]), placed([2 * n, 0])) for n in range(6)]
results = [called(*pair) for pair in inputs]
assert list(map(read, results)) == [[n, n + 1, 2 * n, 0] for n in range(6)]
called(*inputs[0])
before = total("node_updates")
assert read(called(*inputs[0])) == [0, 1, 0, 0]
assert (total("graph_launches"), total("node_updates")) == (6, before)
"""
    on_cuda(JOIN, ON_DEVICE + script)


def test_a_call_with_one_tensor_in_two_places_is_not_replayed_for_two_tensors(on_cuda):
    script = """
x, y = placed([1, 2]), placed([3, 4])
for _ in range(3):
    assert read(called(x, x)) == [1, 2, 1, 2]
assert read(called(y, y)) == [3, 4, 3, 4]
assert total("graph_launches") == 2
for _ in range(4):
    assert read(called(x, y)) == [1, 2, 3, 4]
assert total("graph_launches") == 3
"""
    on_cuda(JOIN, ON_DEVICE + script)


def test_each_size_that_returns_gets_a_graph_and_ever_new_sizes_get_none(on_cuda):
    script = """
def check(size):
    x = np.arange(size).astype(np.int8)
    np.testing.assert_array_equal(model(x, -x), np.concatenate([x, -x]))

for size in range(100, 200):
    check(size)
assert total("graph_count") == 0
for size in [3, 4, 1000] * 6:
    check(size)
assert (total("graph_count"), total("graph_launches")) == (3, 4 + 3 + 2)
for _ in range(8):
    check(0)
"""
    on_cuda(JOIN, script)


def test_a_number_is_part_of_a_calls_form(on_cuda):
    text = """func.func @main(%value: f32) -> tensor<4xf32> {
      %y = flow.tensor.splat %value : tensor<4xf32>
      return %y : tensor<4xf32>
    }"""
    script = """
for value in [0.0] * 3 + [-0.0] * 4 + [2.5]:
    assert model(value).tobytes() == np.full(4, value, np.float32).tobytes()
assert total("graph_launches") == 2
"""
    on_cuda(text, script)


def test_state_that_is_updated_in_place_is_replayed_though_the_update_ends_after_the_call(on_cuda):
    text = """util.global private mutable @state = dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>
    func.func @put(%x: tensor<1xf32>) {
      %old = util.global.load @state : tensor<4xf32>
      %new = tensor.insert_slice %x into %old[1][1][1] : tensor<1xf32> into tensor<4xf32>
      util.global.store %new, @state : tensor<4xf32>
      return
    }
    func.func @get() -> tensor<4xf32> {
      %state = util.global.load @state : tensor<4xf32>
      return %state : tensor<4xf32>
    }"""
    script = """
for value in range(6):
    model.put(np.float32([value]))
    assert model.get().tolist() == [1, value, 3, 4]
assert total("graph_launches") == 8
"""
    on_cuda(text, script)


COUNTS = """util.global private mutable @count = 0 : i32
func.func @main(%x: tensor<i32>) -> tensor<2xi32> {
  %one = arith.constant 1 : i32
  %old = util.global.load @count : i32
  %new = arith.addi %old, %one : i32
  util.global.store %new, @count : i32
  %y = flow.tensor.splat %old : tensor<2xi32>
  return %y : tensor<2xi32>
}"""
READS = """func.func @main(%x: tensor<i32>) -> tensor<2xi32> {
  %value = tensor.extract %x[] : tensor<i32>
  %y = flow.tensor.splat %value : tensor<2xi32>
  return %y : tensor<2xi32>
}"""
DELAYS = """util.global private mutable @last = dense<0> : tensor<i32>
func.func @main(%x: tensor<i32>) -> tensor<i32> {
  %old = util.global.load @last : tensor<i32>
  util.global.store %x, @last : tensor<i32>
  return %old : tensor<i32>
}"""
RETURNS = """func.func @main(%x: tensor<i32>) -> (tensor<i32>, tensor<2xi32>) {
  %one = arith.constant 1 : i32
  %y = flow.tensor.splat %one : tensor<2xi32>
  return %x, %y : tensor<i32>, tensor<2xi32>
}"""


@pytest.mark.parametrize(
    ("text", "found", "expected"),
    [
        (COUNTS, "result[0]", "n"),
        (READS, "result[0]", "n"),
        (DELAYS, "result", "max(n - 1, 0)"),
        (RETURNS, "result[0]", "n"),
    ],
    ids=["counts on the host", "reads a tensor", "replaces its state", "returns its argument"],
)
def test_a_call_that_a_graph_would_get_wrong_is_left_to_iree(on_cuda, text, found, expected):
    script = f"""
for n in range(5):
    result = model(np.int32(n))
    assert {found} == {expected}
assert total("graph_launches") == 0
"""
    on_cuda(text, script)


def test_models_in_several_threads_record_only_their_own_work(on_cuda):
    script = """
from concurrent.futures import ThreadPoolExecutor

def use(number):
    own = load("model.vmfb")
    for n in range(30):
        x = np.full(50, number + n, np.int8)
        np.testing.assert_array_equal(own(x, -x), np.concatenate([x, -x]))

with ThreadPoolExecutor(4) as pool:
    list(pool.map(use, range(8)))
assert total("graph_launches") == 8 * 28
"""
    on_cuda(JOIN, script)


def test_a_model_that_is_loaded_again_and_again_takes_no_more_memory_or_threads(on_cuda):
    script = """
import psutil

def load_and_call():
    global model
    model = load("model.vmfb")
    for _ in range(3):
        model(*np.ones((2, 16, 16), np.float32))
    return psutil.Process().num_threads(), total("graph_count"), total("allocated_bytes")

[*_, (threads, graphs, size)] = [load_and_call() for _ in range(3)]
[*_, later] = [load_and_call() for _ in range(10)]
assert later[:2] == (threads, graphs)
assert later[2] - size < 1 << 16
"""
    on_cuda(CHAIN, script)


def test_models_share_scratch_memory_of_one_size(on_cuda):
    wide, tall = "tensor<1024x16xf32>", "tensor<16x1024xf32>"
    text = f"""func.func @main(%x: {wide}, %y: {tall}) -> {wide} {{
      %zero = arith.constant dense<0.0> : tensor<1024x1024xf32>
      %large = linalg.matmul ins(%x, %y : {wide}, {tall}) outs(%zero : tensor<1024x1024xf32>) -> tensor<1024x1024xf32>
      %none = arith.constant dense<0.0> : {wide}
      %z = linalg.matmul ins(%large, %x : tensor<1024x1024xf32>, {wide}) outs(%none : {wide}) -> {wide}
      return %z : {wide}
    }}"""
    script = """
x = np.ones((1024, 16), np.float32)
models = [load("model.vmfb") for _ in range(8)]
for one in models:  # Each has its own memory for arguments and for reading results.
    one(x, x.T)
before = total("allocated_bytes")
for one in models * 3:
    assert (one(x, x.T) == 16 * 1024).all()
assert total("graph_launches") == 16
assert total("allocated_bytes") - before < 3 * (4 << 20)
"""
    on_cuda(text, script)


def test_a_function_that_reads_a_tensor_leaves_the_others_their_graphs(on_cuda):
    script = """
for n in range(4):
    assert model.peek(np.int32(n)).tolist() == [n, n]
    assert model.main(np.int8([n]), np.int8([1])).tolist() == [n, 1]
assert total("graph_launches") == 2
"""
    on_cuda(JOIN + READS.replace("@main", "@peek"), script)


@pytest.mark.parametrize("earlier_calls", [0, 1, 2], ids=["in IREE", "recorded", "replayed"])
def test_ctrl_c_as_a_call_allocates_is_a_keyboard_interrupt_and_later_calls_are_right(on_cuda, earlier_calls):
    script = f"""
import signal
from unittest import mock
from specmgr.devices.cuda_sharing import RecordingAllocation, SharedGpu

x = np.ones((16, 16), np.float32)
for _ in range({earlier_calls}):
    model(x, x)
# A process that was started in the background would inherit an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
interrupt = mock.Mock(side_effect=lambda *_: signal.raise_signal(signal.SIGINT))
with mock.patch.object(RecordingAllocation, "allocate", interrupt), mock.patch.object(SharedGpu, "allocate", interrupt):
    np.testing.assert_raises(KeyboardInterrupt, model, x, x)
"""
    on_cuda(CHAIN, script + CALLS_OF_CHAIN + 'assert total("graph_launches") >= 7')


def test_graphs_can_be_turned_off(on_cuda):
    on_cuda(
        CHAIN,
        'model = load("model.vmfb", graphs=False)' + CALLS_OF_CHAIN + 'assert total("graph_count") == 0',
    )
