"""What follows from the tiling of one cooperative backward kernel: its sizes, and whether it fits.

A workgroup *holds* a tile of Q and dO and *streams* K and V past it, for dQ. For dK and dV it is the other way round.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from rockgen.core.backward_spec import BackwardSpec
from rockgen.core.dtypes import F16, F32, DType
from rockgen.core.extents import Extent, ceil_div, largest, power_factor, round_up, smallest
from rockgen.core.spec import HEAD, HEAD_DIM, POSITION
from rockgen.core.views import VECTOR_BYTES, View
from rockgen.errors import Unsupported
from rockgen.passes.bits import is_power
from rockgen.passes.planning.fit import MAX_MATRIX_STEPS, MAX_THREADS, require
from rockgen.passes.planning.kernel_plan import is_key_major
from rockgen.passes.planning.ping_pong_plan import is_amd_matrix
from rockgen.passes.planning.score_tiles import ScoreTiles
from rockgen.passes.targets import MatrixInstruction, Target
from rockgen.passes.targets.target import SIMDS, Backend, DirectCopy

# Where the two held operands wait between steps, by the name of that choice.
PLACES = {
    "registers": ("registers", "registers"),
    "half": ("registers", "lds"),
    "lds": ("lds", "lds"),
    "memory": ("memory", "memory"),
}
ROW_TERMS = 2  # The LSE and delta of each row come through LDS with its tile.
TURNED_BYTES = 64  # The most that a lane transposes at once.
_WORKING_REGISTERS = {Backend.AMDGPU: 28, Backend.NVPTX: 40}  # Mostly addresses.
_LDS_REACH = 1 << 16  # Of an instruction's offset on AMD. What lies beyond takes more addresses.
_LEAST_SPLIT_STEPS = 16
_SPLIT_ROUNDS = 2  # Of resident workgroups. With more than one, long ones and short ones even out.


@dataclass(frozen=True)
class LoopTiling:
    block_m: int  # Query rows of a tile.
    block_n: int  # Keys of a tile.
    waves: int
    matrix: str
    stages: int
    direct_to_lds: bool
    held: str  # One of PLACES.
    splits: int = 1  # The most workgroups that share one tile's steps.


def instructions_for(spec: BackwardSpec, target: Target) -> list[MatrixInstruction]:
    """All products have one type: that of the operands, or f32 where they differ or the chip lacks it."""
    attention = spec.attention
    dtypes = {view.dtype for view in (attention.queries, attention.keys, attention.values, spec.output_gradient)}
    dtype = dtypes.pop() if len(dtypes) == 1 else F32
    own, widened = ([own for own in target.matrix_instructions if own.dtype == kind] for kind in (dtype, F32))
    return own or widened


def needs_balance(spec: BackwardSpec) -> bool:
    """Whether row_balance.py first corrects the row terms. A narrower type rounds P and dS by far more."""
    return spec.query_gradient.dtype == F32


def shortest_step(instruction: MatrixInstruction) -> int:
    return max(16, instruction.columns, instruction.inner)


def _operands(spec: BackwardSpec, of_keys: bool) -> tuple[View, View]:
    attention = spec.attention
    return (attention.keys, attention.values) if of_keys else (attention.queries, spec.output_gradient)


def can_copy_directly(spec: BackwardSpec, target: Target, owns_keys: bool) -> bool:
    dtype = instructions_for(spec, target)[0].dtype
    return target.direct_copy is not None and all(
        view.dtype == dtype and view.vector_width(HEAD_DIM) * dtype.size == VECTOR_BYTES
        for view in _operands(spec, not owns_keys)
    )


@dataclass(frozen=True)
class GradientPlan:
    spec: BackwardSpec
    target: Target
    tiling: LoopTiling
    gradients: str  # "q", "kv", "k" or "v".

    @property
    def owns_keys(self) -> bool:
        return self.gradients != "q"

    @property
    def prefix(self) -> str:
        """Of the names of its tuning choices."""
        return "dkv" if self.owns_keys else "dq"

    @property
    def score_tiles(self) -> ScoreTiles:
        return ScoreTiles(self.tiling.block_m, self.tiling.block_n, self.owns_keys)

    @cached_property
    def instruction(self) -> MatrixInstruction:
        named = {instruction.name: instruction for instruction in instructions_for(self.spec, self.target)}
        if self.tiling.matrix not in named:
            raise Unsupported(f"{self.prefix}Matrix must be {' or '.join(named)}, got {self.tiling.matrix}")
        return named[self.tiling.matrix]

    @property
    def dtype(self) -> DType:
        return self.instruction.dtype

    @property
    def threads(self) -> int:
        return self.tiling.waves * self.target.wave_size

    @cached_property
    def streamed(self) -> tuple[View, View]:
        """The first gives the scores, and the second the weights' gradient."""
        return _operands(self.spec, not self.owns_keys)

    @cached_property
    def held(self) -> tuple[View, ...]:
        """Likewise. dV alone needs no more than the scores."""
        return _operands(self.spec, self.owns_keys)[: 1 if self.gradients == "v" else 2]

    @cached_property
    def results(self) -> dict[int, View]:
        """By the number of the streamed operand that each is a weighted sum of."""
        spec = self.spec
        sums = {"q": (0, spec.query_gradient), "k": (0, spec.key_gradient), "v": (1, spec.value_gradient)}
        return dict(sums[name] for name in self.gradients)

    @cached_property
    def places(self) -> tuple[str, ...]:
        return PLACES[self.tiling.held][: len(self.held)]

    @property
    def held_length(self) -> int:
        return self.tiling.block_n if self.owns_keys else self.tiling.block_m

    @property
    def step_length(self) -> int:
        return self.tiling.block_m if self.owns_keys else self.tiling.block_n

    @property
    def wave_rows(self) -> int:
        """A product's rows are those of the held operands."""
        return self.held_length // self.tiling.waves

    @cached_property
    def lane_rows(self) -> int:
        return self.wave_rows // self.instruction.rows * len(self.instruction.lane_rows)

    @property
    def heads(self) -> int:
        """Of the results."""
        return next(iter(self.results.values())).shape[HEAD]

    @property
    def group(self) -> int:
        """The query heads that a workgroup goes through."""
        return self.spec.attention.heads // self.heads

    @property
    def reads_transposed(self) -> bool:
        """Whether LDS turns a tile for the sums. Else each lane does, in its registers."""
        read = self.target.transposed_read
        if read is None or self.dtype.size != 2:
            return False
        return self.step_length % (self.instruction.inner_groups * read.elements) == 0

    @property
    def is_woven(self) -> bool:
        """Whether a step's instructions are put in an order of our own. That knows nothing of writes to memory."""
        adds = self.spec.input_gradients and not self.owns_keys
        return is_amd_matrix(self.instruction) and not adds

    @property
    def products_ahead(self) -> int:
        """Between a read of LDS and the product that takes it."""
        words = self.instruction.operand_words * (2 if "memory" in self.places else 1)
        return max(self.target.read_ahead_words // words, 1) * (self.wave_rows // self.instruction.rows)

    @cached_property
    def inners(self) -> list[int]:
        """The head dims of the streamed operands, as their products with the held ones pad them."""
        piece = self.instruction.inner_groups * VECTOR_BYTES // self.dtype.size  # LDS serves wide reads best.
        return [round_up(view.shape[HEAD_DIM], max(16, self.instruction.inner, piece)) for view in self.streamed]

    @cached_property
    def widths(self) -> dict[int, int]:
        """Likewise for those that are summed. A lane that transposes needs a whole word of columns."""
        columns = self.instruction.columns * (1 if self.reads_transposed else 4 // self.dtype.size)
        return {at: round_up(self.streamed[at].shape[HEAD_DIM], max(16, columns)) for at in self.results}

    @cached_property
    def line_lengths(self) -> list[int]:
        """Likewise in LDS."""
        return [round_up(max(inner, self.widths.get(at, 0)), 32) for at, inner in enumerate(self.inners)]

    def tile_bytes(self, operand: int) -> int:
        return self.step_length * self.line_lengths[operand] * self.dtype.size

    @property
    def terms_bytes(self) -> int:
        return self.owns_keys * ROW_TERMS * self.step_length * F32.size

    @property
    def parking_lanes(self) -> tuple[int, ...]:
        """The bits of the lane's number by which held operands differ. Lanes that agree share a place in LDS."""
        pairs = zip(self.instruction.row_lanes, self.instruction.inner_lanes, strict=True)
        return tuple(bit for bit, (row, group) in enumerate(pairs) if row or group)

    def held_words(self, operand: int) -> int:
        """Of one row of one lane."""
        return self.inners[operand] // self.instruction.inner * self.instruction.operand_words

    def parked_bytes(self, operand: int) -> int:
        if self.places[operand] != "lds":
            return 0
        words = self.lane_rows * self.held_words(operand)
        return 4 * words * (self.tiling.waves << len(self.parking_lanes))

    @property
    def staged_bytes(self) -> int:
        return self.tiling.stages * (self.tile_bytes(0) + self.tile_bytes(1) + self.terms_bytes)

    @cached_property
    def lds_bytes(self) -> int:
        return self.staged_bytes + sum(map(self.parked_bytes, range(len(self.held))))

    @property
    def copies_by_wave(self) -> bool:
        return self.tiling.direct_to_lds and self.target.direct_copy is DirectCopy.BY_WAVE

    @cached_property
    def unsplit_workgroups(self) -> Extent:
        return self.score_tiles.count(self.spec.attention) * self.heads

    @property
    def most_steps(self) -> Extent:
        """Of one workgroup, with no splits."""
        attention = self.spec.attention
        length = attention.rows if self.owns_keys else attention.key_count
        if (look_back := attention.masks.band) is not None:
            length = smallest(length, look_back + self.held_length)
        return self.group * ceil_div(length, self.step_length)

    @cached_property
    def splits(self) -> Extent:
        """As many as fill the chip, so their workspace does not grow with the problem."""
        if self.tiling.splits == 1:
            return 1
        resident = self.target.compute_units * max(int(min(self.waves_per_simd, 2) * SIMDS) // self.tiling.waves, 1)
        room = _SPLIT_ROUNDS * resident // largest(self.unsplit_workgroups, 1)
        return largest(smallest(room, self.most_steps // _LEAST_SPLIT_STEPS, self.tiling.splits), 1)

    @property
    def workgroups(self) -> Extent:
        return self.unsplit_workgroups * self.splits

    @property
    def register_limit(self) -> int:
        """LLVM cannot use all the registers of a lone wave that has two files."""
        usable = max(self.target.registers, self.target.max_registers * 7 // 8)
        return min(usable, self.target.register_file // ceil_div(self.tiling.waves, SIMDS))

    @cached_property
    def registers(self) -> int:
        """An estimate for a lane at the loop's fullest point, fitted to what LLVM and ptxas report."""
        instruction, attention, wave = self.instruction, self.spec.attention, self.target.wave_size
        sums = sum(self.wave_rows * self.widths[operand] // wave for operand in self.results)
        kept = sum(self.lane_rows * self.held_words(at) for at, place in enumerate(self.places) if place == "registers")
        scores = self.wave_rows * self.step_length // wave
        packed = self.lane_rows * self.step_length // instruction.inner * instruction.operand_words
        passing = max(len(self.held) * scores + self.owns_keys * scores // self.lane_rows, scores + packed)
        passing += scores * (bool(attention.score) + bool(attention.weight_factor) + bool(attention.score_inputs))
        operands = max(self.target.read_ahead_words, 8) + 2 * instruction.operand_words
        operands += 2 * self.lane_rows * max(instruction.operand_words, 4) * (self.tiling.held != "registers")
        if not self.reads_transposed:
            operands += min(4 * instruction.inner // instruction.inner_groups, TURNED_BYTES // 4)
        if self.target.backend is Backend.NVPTX and self.dtype == F32:
            operands = 3 * operands + packed  # They are split into tf32 parts.
        working = _WORKING_REGISTERS[self.target.backend] + self.lane_rows * (4 + (self.dtype == F16))
        working += 16 * (self.target.backend is Backend.AMDGPU and self.lds_bytes > _LDS_REACH)
        working += 8 * (self.dtype == F16 and self.owns_keys and self.is_woven)  # All of dS waits for its factor.
        return sums + kept + passing + operands + working + self.staging_registers

    @property
    def waves_per_simd(self) -> float:
        return self.target.waves_per_simd(self.tiling.waves, min(self.registers, self.register_limit), self.lds_bytes)

    @cached_property
    def staging_registers(self) -> int:
        """Each load's data and its offset. A size that is no power of two leaves threads idle."""
        count = 0
        for operand, view in enumerate(self.streamed):
            width = view.vector_width(POSITION if is_key_major(view) else HEAD_DIM)
            elements = self.step_length * self.line_lengths[operand]
            pieces = power_factor(elements * view.dtype.size // VECTOR_BYTES) // (1 + is_key_major(view))
            loads = elements // (min(self.threads, pieces) * width)
            count += loads * (1 if self.tiling.direct_to_lds else 1 + max(width * view.dtype.size // 4, 1))
        return count

    def check(self) -> None:
        """Refuses a plan that cannot be built, with the reason."""
        tiling, instruction, target, name = self.tiling, self.instruction, self.target, self.prefix
        require(is_power(tiling.waves), f"{name}Waves must be a power of two, got {tiling.waves}")
        require(self.threads <= MAX_THREADS, f"{name}Waves must not exceed {MAX_THREADS} threads")
        require(tiling.held in PLACES, f"{name}Held must be one of {', '.join(PLACES)}, got {tiling.held}")
        require(tiling.stages <= 2, f"{name}Stages must be 1 or 2, got {tiling.stages}")
        held, step = "NM" if self.owns_keys else "MN"
        for axis, size, unit in (
            (held, self.held_length, tiling.waves * instruction.rows),
            (step, self.step_length, shortest_step(instruction)),
        ):
            require(size % unit == 0, f"{name}Block{axis} must be a multiple of {unit} here, got {size}")
        require(not self.owns_keys or self.step_length <= self.threads, "dkvBlockM must not exceed the threads")
        require(
            not tiling.direct_to_lds or (can_copy_directly(self.spec, target, self.owns_keys) and tiling.stages == 2),
            f"{name}DirectToLds needs a chip that has it, two stages, and rows of whole, aligned 16-byte pieces",
        )
        require(
            self.lds_bytes <= target.lds_bytes,
            f"the tiling needs {self.lds_bytes} bytes of LDS, and {target.name} has {target.lds_bytes}",
        )
        # The smallest tile is right even where it spills, and some calls have no other.
        is_smallest = (self.wave_rows, self.step_length) == (instruction.rows, shortest_step(instruction))
        require(
            is_smallest or self.registers <= self.register_limit * 3 // 2,
            f"the tiling needs about {self.registers} registers per lane, and has {self.register_limit}",
        )
        count = self.products
        require(count <= MAX_MATRIX_STEPS, f"a wave's tile takes {count} instructions, past {MAX_MATRIX_STEPS}")

    @property
    def products(self) -> int:
        """The matrix instructions of a wave's step."""
        shape = self.instruction
        return self.wave_rows * self.step_length * self.depth // (shape.rows * shape.columns * shape.inner)

    @property
    def depth(self) -> int:
        """The multiplications for each score, in all products."""
        return sum(self.inners[: len(self.held)]) + sum(self.widths.values())
