"""As much of torch and of a GPU as rockgen.attention uses. Tensors hold no data, and launches are only recorded."""

import hashlib
import itertools
from collections import namedtuple
from contextlib import contextmanager
from math import prod
from types import SimpleNamespace

from rockgen.core.dtypes import DTYPES
from rockgen.core.views import row_major_strides
from rockgen.passes.targets import lookup
from rockgen.runtime.device import Device

SIZES = {dtype.array_name: dtype.size for dtype in DTYPES.values()}
Launched = namedtuple("Launched", "device binary grid stream parameters")


class Place(namedtuple("Place", "type index")):
    def __str__(self):
        return f"{self.type}:{self.index}"


class Tensor:
    is_nested, layout, _addresses = False, "torch.strided", itertools.count(1 << 50, 1 << 42)

    def __init__(self, *shape, dtype="bfloat16", strides=None, address=None, index=0, requires_grad=False):
        self.shape, self.dtype, self.device, self.requires_grad = shape, dtype, Place("cuda", index), requires_grad
        self.strides = row_major_strides(shape) if strides is None else strides
        self.address = next(self._addresses) if address is None else address

    def stride(self):
        return self.strides

    def data_ptr(self):
        return self.address

    def element_size(self):
        return SIZES[self.dtype]

    def but(self, shape=None, **changes):
        fields = {"dtype": self.dtype, "strides": self.strides, "address": self.address, "index": self.device.index}
        return Tensor(*shape or self.shape, **fields | changes)


class FakeTorch:
    """It has none of the private shortcuts. Each call of ours gets the same addresses, from `start`."""

    Tensor, version = Tensor, SimpleNamespace(hip=None)
    _C = SimpleNamespace(_are_functorch_transforms_active=bool, _dispatch_tls_is_dispatch_key_excluded=bool)
    _C.DispatchKey, _C._increment_version = SimpleNamespace(AutogradFunctionality=None), bool
    compiler = SimpleNamespace(is_compiling=bool, is_dynamo_compiling=bool, disable=lambda function: function)

    def __init__(self):
        self.__dict__.update({name: name for name in SIZES})
        self.cuda, self.has_grad, self.index, self.stream, self.is_capturing = self, True, 0, 7, False
        forward_ad = SimpleNamespace(_current_level=-1, unpack_dual=lambda tensor: SimpleNamespace(tangent=tensor))
        self.autograd = SimpleNamespace(forward_ad=forward_ad)
        self.start()

    def start(self):
        self.allocations, self.held, self.launches = [], set(), []

    def _allocate(self, nbytes, index):
        self.allocations += [(nbytes, index)] * bool(nbytes)
        return len(self.allocations) << 40 if nbytes else 0

    def empty(self, shape, dtype, device):
        shape = shape if isinstance(shape, tuple) else (shape,)
        index = self.index if device == "cuda" else device.index
        return Tensor(*shape, dtype=dtype, index=index, address=self._allocate(prod(shape) * SIZES[dtype], index))

    def empty_strided(self, shape, strides, dtype, device):
        return self.empty(shape, dtype, device).but(strides=strides)

    def from_numpy(self, array):
        return SimpleNamespace(to=lambda place: Tensor(*array.shape, address=4 * int(array.sum())))

    def caching_allocator_alloc(self, nbytes, device, stream):
        assert stream == self.stream + self.index
        self.held.add(address := self._allocate(nbytes, self.index))
        return address

    def caching_allocator_delete(self, address):
        self.held.remove(address)

    def is_grad_enabled(self):
        return self.has_grad

    def is_current_stream_capturing(self):
        return self.is_capturing

    def current_device(self):
        return self.index

    def current_stream(self, index):
        return SimpleNamespace(cuda_stream=self.stream + index)

    @contextmanager
    def device(self, index):
        before, self.index = self.index, index
        yield
        self.index = before


class RecordingDevice(Device):
    vendor, name, arch = "nvidia", "Recorder", "sm_90a"
    compute_units = lookup(arch).compute_units
    allocate = free = copy = synchronize = order = driver_version = None
    context_events = None  # A list, while the thread has no context of its own.
    _upload = staticmethod(len)

    def __init__(self, index, record):
        super().__init__()
        self.index, self._record = index, record

    def enter(self):
        if self.context_events == []:
            self.context_events.append("enter")
            return 0
        return None

    def leave(self, previous):
        self.context_events.append("leave")

    def load(self, launch):
        return lambda *rest: self._record(Launched(self.index, hash(launch.kernel.binary), *rest))

    def tensor_map_encoder(self, spec):
        return lambda address, numbers: hashlib.sha512(repr((spec.box, address, numbers)).encode()).digest()
