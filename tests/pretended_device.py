"""A pretended accelerator, which counts the host's waits and the collectives, and refuses misplaced tensors.

Its tensors really are on the CPU. Their storage carries a mark, which operations pass on to their results, and they
claim the device "cpu:1" and deny `is_cpu`. So the code that is written for a GPU runs, with true values.
"""

import traceback
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE, HOST = torch.device("cpu", 1), torch.device("cpu")
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
# On a GPU, these wait although torch does not tag them as depending on the data.
UNTAGGED_WAITS = ("isin", "unique_consecutive", "masked_scatter_")


def is_on_device(tensor):
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "is_pretended")


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class PretendedDevice(TorchDispatchMode):
    """`waits` and `collectives` list what has happened since they were last cleared."""

    def __init__(self):
        super().__init__()
        self.waits, self.collectives, self._target = [], [], None
        self._marks_floats = False

    @contextmanager
    def allocating_floats(self):
        """Put new float tensors on the device. C++ code, such as DDP's, cannot see where a parameter pretends to be."""
        self._marks_floats = True
        yield
        self._marks_floats = False

    def _wait(self, cause):
        frames = [frame for frame in traceback.extract_stack() if "/topk_train/" in frame.filename]
        self.waits.append(f"{cause} in {frames[-1].name}, line {frames[-1].lineno}" if frames else cause)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        inputs = _tensors((args, kwargs))
        uses_device = any(map(is_on_device, inputs))
        if function.namespace == "c10d":
            self.collectives.append(name)
            return function(*args, **kwargs)
        if name == "copy_" and is_on_device(args[0]) != is_on_device(args[1]) and args[1].ndim:
            if not (len(args) > 2 and args[2]):
                self._wait("a blocking copy")
        elif uses_device and self._target is None:
            # A GPU takes single numbers from the host, and nothing else.
            misplaced = [tuple(tensor.shape) for tensor in inputs if tensor.ndim and not is_on_device(tensor)]
            assert not misplaced, f"{function} mixes the device's tensors with the host's, of shapes {misplaced}"
            if self._needs_the_data(function, name, args, kwargs):
                self._wait(name)
        result = function(*args, **kwargs)
        is_placed = self._target == DEVICE if self._target else uses_device or kwargs.get("device") == DEVICE
        for tensor in _tensors(result):
            is_new = not any(tensor is given for given in inputs)
            if is_new and (is_placed or (self._marks_floats and tensor.is_floating_point())):
                tensor.untyped_storage().is_pretended = True
        return result

    @staticmethod
    def _needs_the_data(function, name, args, kwargs):
        if name in INDEXING:
            return any(index is not None and index.dtype == torch.bool for index in args[1])
        if kwargs.get("output_size") is not None:
            return False
        tags = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)
        return name in UNTAGGED_WAITS or any(tag in function.tags for tag in tags)

    def _move(self, tensor, device, dtype=None, non_blocking=False):
        if device == HOST or not non_blocking:
            self._wait("a copy to the host" if device == HOST else "a blocking copy to the device")
        self._target = device
        try:
            return torch._C.TensorBase.to(tensor, dtype or tensor.dtype, copy=True)
        finally:
            self._target = None

    def _replacements(self):
        """Methods that the dispatcher never hears of, since nothing has to move between two parts of the CPU."""
        plain = torch._C.TensorBase

        def to(tensor, *args, **kwargs):
            if args and isinstance(args[0], Tensor):
                args = (args[0].device, args[0].dtype, *args[1:])
            options = {key: value for key, value in kwargs.items() if key != "copy"}
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **options)
            if device is not None and device != tensor.device:
                return self._move(tensor, device, dtype, non_blocking)
            return plain.to(tensor, dtype or tensor.dtype, copy=kwargs.get("copy", False))

        def numpy(tensor, **options):
            assert not is_on_device(tensor), "a tensor on the device has no NumPy array"
            return plain.numpy(tensor, **options)

        return {
            "device": property(lambda tensor: DEVICE if is_on_device(tensor) else HOST),
            "is_cpu": property(lambda tensor: not is_on_device(tensor)),
            "to": to,
            "cpu": lambda tensor: tensor.to(HOST),
            "numpy": numpy,
            "tolist": lambda tensor: plain.tolist(tensor.to(HOST)),
            "new_tensor": lambda tensor, data, dtype=None: torch.tensor(data, dtype=dtype or tensor.dtype).to(
                tensor.device
            ),
        }


@contextmanager
def pretended_device():
    """Make DEVICE behave as an accelerator inside the block, and yield its `PretendedDevice`."""
    pretended = PretendedDevice()

    def on_host_first(make):
        def made(*args, device=None, **options):
            return make(*args, **options) if device is None else make(*args, **options).to(device)

        return made

    with ExitStack() as stack:
        for name, replacement in pretended._replacements().items():
            stack.enter_context(patch.object(Tensor, name, replacement, create=True))
        for name in ("tensor", "as_tensor"):
            stack.enter_context(patch.object(torch, name, on_host_first(getattr(torch, name))))
        yield stack.enter_context(pretended)
