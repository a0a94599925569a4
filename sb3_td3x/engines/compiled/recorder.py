"""Records a procedure as one program for the kernels, or says why it cannot.

The procedure runs once, under a dispatch mode that sees every operation, those of its backward passes included. That
run changes no network and draws no random number, so every update that counts is made by the same arithmetic.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, override

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_td3x.engines import Distribution, Procedure, UnsupportedError, Values
from sb3_td3x.engines.compiled.kernels.arithmetic import Function, Indexing, Reduction
from sb3_td3x.engines.compiled.kernels.memory import FLOAT
from sb3_td3x.engines.compiled.kernels.records import Op
from sb3_td3x.engines.compiled.lowering import LOWERINGS, aten
from sb3_td3x.engines.compiled.program import Instruction, Program
from sb3_td3x.engines.compiled.support import require
from sb3_td3x.engines.compiled.tape import Tape, View
from sb3_td3x.engines.ownership import Lease

_SAME_NAME = ("abs", "clamp", "cos", "exp", "expm1", "floor", "log", "log1p", "maximum", "minimum", "round", "sin")
FUNCTIONS = {getattr(aten, name): Function[name.upper()] for name in (*_SAME_NAME, "add", "sqrt", "tanh", "where")} | {
    aten.sub: Function.SUBTRACT,
    aten.mul: Function.MULTIPLY,
    aten.div: Function.DIVIDE,
    aten.pow: Function.POWER,
    aten.clamp_min: Function.MAXIMUM,
    aten.clamp_max: Function.MINIMUM,
    aten.lt: Function.LESS,
    aten.le: Function.AT_MOST,
    aten.eq: Function.EQUAL,
}
REDUCTIONS = {aten.sum: Reduction.SUM, aten.amax: Reduction.MAXIMUM, aten.amin: Reduction.MINIMUM}
INDEXINGS = {aten.gather: Indexing.GATHER, aten.scatter: Indexing.SCATTER, aten.scatter_add: Indexing.SCATTER_ADD}
BLANKS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
CONSTANTS = {aten.arange, aten.eye, aten.linspace, aten.scalar_tensor}
CONSTANTS |= {getattr(aten, form % name) for name in ("zeros", "ones", "full") for form in ("%s", "%s_like", "new_%s")}
DTYPES = (torch.float32, torch.bool, torch.int64, torch.int32)  # The kernels hold them all as float32.
READS_VALUE = "it reads a tensor's value in Python"


class Draw(NamedTuple):
    rng: np.random.Generator
    distribution: Distribution
    values: np.ndarray


class Recording(NamedTuple):
    """To replay it: fill ``inputs`` and ``draws``, and run ``stages``. It is void once ``outside`` has moved."""

    stages: list[Program | Callable[[], None]]
    inputs: list[np.ndarray]
    draws: list[Draw]
    outputs: dict[str, np.ndarray]
    outside: Lease  # The tensors that the procedure reads and did not make, such as its settings.
    written: list[Tensor]  # The networks' and optimisers' tensors that it changes.
    held: list[object]


class _NoPeeking(TorchFunctionMode):
    """Catches the ways to read a tensor that do not go through the dispatcher."""

    PEEKS = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)

    def __init__(self, refuse: Callable[[str], None]) -> None:
        super().__init__()
        self.refuse = refuse

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.PEEKS:
            self.refuse(READS_VALUE)
        return func(*args, **(kwargs or {}))


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Recorder(TorchDispatchMode):
    """Follows memory, and not tensors, so views and in-place operations need no special care."""

    def __init__(self) -> None:
        super().__init__()
        self._tape = Tape()
        self._bases: dict[int, int] = {}  # For each storage that may be written to, its address on the tape.
        self._frozen: dict[int, int] = {}  # The same, for constants that are not float32.
        self._storages: list[object] = []  # While they live, no other can have their addresses.
        self._outside: dict[Tensor, int] = {}  # With their addresses when they were read.
        self._draws: list[Draw] = []
        self._refusal: str | None = None
        self.written: list[Tensor] = []
        self.reached: list[Any] | None = None  # During a descent: the extractions that its backward pass has reached.

    def record(self, procedure: Procedure, inputs: Sequence[Values]) -> Recording:
        arrays = [self._tape.hold(np.asarray(values))[0] for values in inputs]
        self.adopt(tensors := [*map(torch.from_numpy, arrays)], None)
        with _NoPeeking(self.refuse), self:
            results = procedure(tensors)
        require(self._refusal is None, str(self._refusal))  # The procedure may have caught the error.
        outputs, wanted = {}, []
        for name, result in results.items():
            outputs[name], view = self._tape.hold(np.zeros(result.shape))
            self._tape.copy(view, self._view(result))
            wanted.append(view.base)
        outside = Lease(list(self._outside))
        if outside.addresses != list(self._outside.values()):  # Another thread has moved one meanwhile.
            outside.addresses = []
        return Recording(self._tape.link(wanted), arrays, self._draws, outputs, outside, self.written, self._tape.held)

    # For the engine

    def adopt(self, tensors: Sequence[Tensor], owner: object) -> None:
        """Let the procedure write to some of the engine's own memory, which ``owner`` keeps alive."""
        self._bases |= {_storage(tensor): _storage(tensor) for tensor in tensors}
        self._tape.held.append(owner)

    def note(self, instructions: Sequence[Instruction]) -> list[Instruction]:
        """Put the networks' instructions on the tape, and return those that can run now, since they change none."""
        for instruction in instructions:
            self._tape.add(instruction)
        return [instruction for instruction in instructions if instruction.writes]

    def call(self, function: Callable[[], None], reads: Sequence[Tensor] = ()) -> None:
        """Have each replay call a function here. What it ``reads`` must be ``lasting``."""
        self._tape.add(Instruction(Op.CALL, (), reads=tuple(map(_storage, reads)), call=function))

    def blank(self, shape: Sequence[int]) -> Tensor:
        """A tensor whose memory is the same in the recording and in its replays."""
        self.adopt([tensor := torch.from_numpy(self._tape.hold(np.full(tuple(shape), 0.5))[0])], None)
        return tensor

    def lasting(self, tensor: Tensor) -> Tensor:
        """The same values, in such memory."""
        key = _storage(tensor)
        return tensor if self._bases.get(key) == key else self.blank(tensor.shape).copy_(tensor)

    def draw(self, rng: np.random.Generator, distribution: Distribution, shape: Sequence[int]) -> Tensor:
        values, _ = self._tape.hold(np.full(tuple(shape), 0.5))
        self._draws.append(Draw(rng, distribution, values))
        self.adopt([tensor := torch.from_numpy(values)], None)
        return tensor

    # Memory

    def refuse(self, reason: str) -> None:
        self._refusal = self._refusal or reason
        raise UnsupportedError(reason)

    def _view(self, tensor: Tensor) -> View:
        key = _storage(tensor)
        base = self._bases.get(key) or self._frozen.get(key)
        if base is None:
            require(tensor.dtype == torch.float32, f"it reads a {tensor.dtype} tensor that it did not make")
            base = key
            self._outside.setdefault(tensor, tensor.data_ptr())
        strides = tuple(FLOAT * stride for stride in tensor.stride())
        return View(base, base + FLOAT * int(tensor.storage_offset()), tuple(tensor.shape), strides)

    def _new(self, result: Tensor) -> View:
        """Give a temporary to an operation's result."""
        require(result.dtype in DTYPES and result.is_cpu, f"it computes in {result.dtype} on {result.device}")
        storage = result.untyped_storage()
        self._storages.append(storage)
        self._bases[_storage(result)] = self._tape.temporary([storage.nbytes() // result.element_size()]).base
        return self._view(result)

    def _values(self, tensor: Tensor) -> View:
        """A copy of a tensor's present values."""
        return self._tape.hold(np.array(tensor.tolist(), np.float32).reshape(tensor.shape))[1]

    # Operations

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            with torch._C.DisableTorchFunction():
                return self._dispatch(func, args, kwargs or {})
        except UnsupportedError as error:
            self.refuse(str(error))

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        op = func.overloadpacket
        require(op not in (aten._local_scalar_dense, aten.equal, aten.allclose), READS_VALUE)
        require(torch.Tag.nondeterministic_seeded not in func.tags, f"it draws from torch's generator, in {op}")
        tensors = [one for one in (*args, *kwargs.values()) if isinstance(one, Tensor)]
        for tensor in tensors:
            is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
            require(is_plain and tensor.is_cpu, "it reads a tensor that is not a plain one on the CPU")
        if op is aten.lift_fresh:  # As torch.tensor() gives.
            if args[0].dtype != torch.float32:
                self._storages.append(args[0].untyped_storage())
                require(args[0].is_contiguous(), "it reads a strided array that is not float32")
                self._frozen[_storage(args[0])] = self._values(args[0]).base
            return args[0]
        with self:  # The simpler operations come back here.
            result = func.decompose(*args, **kwargs)
            if result is NotImplemented and op in LOWERINGS and not func._schema.is_mutable:
                result = LOWERINGS[op](*args, **kwargs)
        if result is not NotImplemented:
            return result
        if func.is_view or op is aten._unsafe_view:
            require(func is not aten.view.dtype, f"the kernels lack {func}")
            self._view(args[0])
            return func(*args, **kwargs)
        return self._write(func, args, kwargs) if func._schema.is_mutable else self._compute(func, args, kwargs)

    def _write(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        name, (target, *rest) = func.overloadpacket.__name__, args
        require(name.endswith("_") and isinstance(target, Tensor), f"the kernels lack {func}")
        require(_storage(target) in self._bases, "it changes a tensor that it did not make")
        if torch.Tag.inplace_view in func.tags:
            require(name in ("squeeze_", "unsqueeze_", "t_", "transpose_", "detach_"), f"the kernels lack {func}")
            return func(*args, **kwargs)
        with self:
            values = rest[0] if name == "copy_" else getattr(aten, name[:-1])(*args, **kwargs)
            values = torch.as_tensor(values).to(target.dtype)
        self._tape.copy(self._view(target), self._view(values))
        return target.copy_(values)

    def _compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        op, tape, lacking = func.overloadpacket, self._tape, f"the kernels lack {func}"
        if op in BLANKS or op in CONSTANTS:
            require(
                op in BLANKS or not any(isinstance(one, Tensor) for one in args[op is not aten.linspace :]), lacking
            )
            result = func(*args, **kwargs)
            if result.numel():
                out = self._new(result)
                if op in CONSTANTS:
                    is_uniform = op not in (aten.arange, aten.eye, aten.linspace)
                    tape.copy(out, self._values(result[(0,) * result.ndim] if is_uniform else result))
            return result
        require(op in FUNCTIONS or op in REDUCTIONS or op in INDEXINGS or op in (aten.clone, aten._to_copy), lacking)
        require(all(one.numel() for one in args if isinstance(one, Tensor)), "it computes with an empty tensor")
        if op is aten._to_copy and args[0].dtype not in (torch.bool, dtype := kwargs.get("dtype") or args[0].dtype):
            with self:  # Once the values are whole, or 0 and 1, the change of type is a copy.
                whole = args[0].trunc() if args[0].is_floating_point() and not dtype.is_floating_point else args[0]
                args = (args[0] != 0 if dtype == torch.bool else whole,)
        result = func(*args, **kwargs).contiguous()
        out, operands = self._new(result), [self._view(one) if isinstance(one, Tensor) else one for one in args]
        if op in FUNCTIONS:
            is_logic = result.dtype == torch.bool and op is aten.add
            require(not is_logic and not any(kwargs.get(key) for key in ("rounding_mode", "decimals")), lacking)
            tape.map(FUNCTIONS[op], out, *operands)
        elif op in REDUCTIONS:
            require(kwargs.get("dtype") in (None, torch.float32), lacking)
            axes = args[1] if len(args) > 1 and args[1] and args[0].ndim else range(args[0].ndim)
            tape.reduce(REDUCTIONS[op], out, operands[0], sorted(axis % args[0].ndim for axis in axes))
        elif op in INDEXINGS:
            require(not kwargs.get("reduce") and args[0].ndim and args[2].ndim, lacking)
            self._index(INDEXINGS[op], out, operands[0], args[1], *operands[2:4])
        else:
            tape.copy(out, operands[0])
        return result

    def _index(self, indexing: Indexing, out: View, table: View, axis: int, indices: View, listed: Any = None) -> None:
        """The kernel works along the last axis."""
        tape, axis = self._tape, axis % len(table.shape)
        order = [*(other for other in range(len(table.shape)) if other != axis), axis]
        table, indices, out = table.permute(order), indices.permute(order), out.permute(order)
        require(table.shape[:-1] == indices.shape[:-1], "it gathers from, or scatters to, only some of the rows")
        if indexing == Indexing.GATHER:
            listed = result = tape.temporary(indices.shape)
        else:
            listed = listed.permute(order) if isinstance(listed, View) else tape.hold(np.full(indices.shape, listed))[1]
            table = result = tape.copied(table)
        tape.index(indexing, table, listed._replace(shape=indices.shape), indices)
        tape.copy(out, result)
