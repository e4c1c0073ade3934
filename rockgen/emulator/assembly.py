"""Reads LLVM's assembly text into kernels: instructions, labels, descriptor and argument list."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property

from rockgen.emulator.faults import EmulatorError
from rockgen.emulator.high_registers import with_whole_numbers
from rockgen.emulator.targets import Target, find_target

_COMMENT = re.compile(r";|//")
_LABEL = re.compile(r'("[^"]+"|[\w.$]+):$')
_TARGET = re.compile(r'\.amdgcn_target\s+"[^"]*?(gfx[0-9a-f]+)([^"\n]*)')
_METADATA_FIELD = re.compile(r"( *)(- )?\.(\w+): *(.*)$")
_FAR_LABEL = re.compile(r"([\w.$]+)-\.Lpost_(?:getpc|addpc)\d+")
_DATA_DIRECTIVES = (".long", ".byte", ".short", ".quad", ".inst")


@dataclass(frozen=True)
class Instruction:
    line: int  # counted from 1 in the assembly text
    mnemonic: str
    operands: str

    @property
    def text(self) -> str:
        return f"{self.mnemonic} {self.operands}".rstrip()

    def __str__(self) -> str:
        return f"`{self.text[:200]}` (line {self.line})"


@dataclass(frozen=True)
class Argument:
    kind: str
    offset: int
    size: int


@dataclass
class KernelText:
    name: str
    target: Target
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    preload_entry: int = 0  # where firmware that preloads arguments enters, past the code that loads them
    directives: dict[str, str] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    arguments: list[Argument] = field(default_factory=list)

    @cached_property
    def vector_registers(self) -> int:
        return self.setting("next_free_vgpr") * (1 + self.target.has_own_accumulators)

    @cached_property
    def first_accumulator(self) -> int:
        """Where the emulator's one file of vector registers has a0."""
        return self.setting("next_free_vgpr" if self.target.has_own_accumulators else "accum_offset")

    def setting(self, name: str, default: int | None = None) -> int:
        """The value of `.amdhsa_<name>`."""
        if name not in self.directives and default is not None:
            return default
        return whole_number(self.directives.get(name), f".amdhsa_{name} of kernel {self.name}")


def whole_number(text: str | None, what: str) -> int:
    if text is None:
        raise EmulatorError(f"{what} is missing")
    if not re.fullmatch(r"[0-9]{1,10}", text):
        raise EmulatorError(f"{what} is '{text[:40]}', not a whole number")
    return int(text)


def parse_kernels(assembly: str, only: str | None = None) -> list[KernelText]:
    """With `only`, the other kernels' code is not read."""
    if not isinstance(assembly, str):
        raise EmulatorError(f"assembly must be text, not {type(assembly).__name__}")
    found = _TARGET.search(assembly)
    if not found:
        raise EmulatorError("the assembly has no .amdgcn_target directive")
    target = find_target(found[1])
    if "xnack-" in found[2]:
        target = replace(target, may_replay=False)
    lines = [_COMMENT.split(line, 1)[0].strip() for line in assembly.split("\n")]
    if target.addressable_registers > 256:
        lines = list(with_whole_numbers(lines))
    labels = {line[:-1].strip('"'): index for index, line in enumerate(lines) if _LABEL.match(line)}
    kernels = _read_descriptors(lines, target)
    if not kernels:
        raise EmulatorError("the assembly has no .amdhsa_kernel")
    for kernel in kernels.values():
        if kernel.name not in labels:
            raise EmulatorError(f"kernel {kernel.name} has a descriptor but no code")
        if only in (None, kernel.name):
            _read_code(kernel, lines, labels[kernel.name] + 1)
    _read_metadata(assembly, kernels)
    return list(kernels.values())


def parse_kernel(assembly: str, name: str | None) -> KernelText:
    kernels = parse_kernels(assembly, name)
    chosen = [kernel for kernel in kernels if name in (None, kernel.name)]
    if len(chosen) != 1:
        problem = "name one of the assembly's kernels" if name is None else f"no kernel is named {name}; there are"
        raise EmulatorError(f"{problem}: {', '.join(kernel.name for kernel in kernels)}")
    return chosen[0]


def _read_descriptors(lines: list[str], target: Target) -> dict[str, KernelText]:
    kernels: dict[str, KernelText] = {}
    kernel = None
    for line in lines:
        if line == ".end_amdhsa_kernel":
            kernel = None
        elif line.startswith(".amdhsa_"):
            key, value = _split_word(line.removeprefix(".amdhsa_"))
            if key == "kernel":
                kernel = kernels[value.strip('"')] = KernelText(value.strip('"'), target)
            elif kernel:
                kernel.directives[key] = value
    return kernels


def _split_word(line: str) -> tuple[str, str]:
    word, rest, *_ = (*line.split(None, 1), "", "")
    return word, rest


def _read_code(kernel: KernelText, lines: list[str], start: int) -> None:
    code = kernel.instructions
    for index in range(start, len(lines)):
        line = lines[index]
        if line.startswith((".Lfunc_end", ".section", ".amdhsa_kernel")):
            break
        if _LABEL.match(line):
            if line[:-1] in kernel.labels:
                raise EmulatorError(f"label {line[:-1]} is defined again on line {index + 1}")
            kernel.labels[line[:-1]] = len(code)
        elif line.split() == [".p2align", "8"]:
            kernel.preload_entry = kernel.preload_entry or len(code)
        elif line and (line[0] != "." or line.startswith(_DATA_DIRECTIVES)):
            code.append(Instruction(index + 1, *_split_word(line)))
            _fold_far_branch(code)
    if not code:
        raise EmulatorError(f"kernel {kernel.name} has no instructions")


def _fold_far_branch(code: list[Instruction]) -> None:
    """Turns LLVM's jump past the reach of s_branch (s_getpc, two adds of a label's distance, s_setpc) into one."""
    if code[-1].mnemonic == "s_add_pc_i64" and (near := _FAR_LABEL.search(code[-1].operands)):
        code[-1] = Instruction(code[-1].line, "s_branch", near[1])
    if code[-1].mnemonic not in ("s_setpc_b64", "s_set_pc_i64"):
        return
    recent = range(max(len(code) - 9, 0), len(code))
    starts = [index for index in recent if code[index].mnemonic in ("s_getpc_b64", "s_get_pc_i64")]
    label = starts and _FAR_LABEL.search(" ".join(step.operands for step in code[starts[-1] :]))
    if label:
        code[starts[-1] :] = [
            step if step.mnemonic.startswith("s_wait") else Instruction(step.line, "s_nop", "0")
            for step in code[starts[-1] :]
        ]
        code[-1] = Instruction(code[-1].line, "s_branch", label[1])


def _read_metadata(assembly: str, kernels: dict[str, KernelText]) -> None:
    """Reads the two levels of LLVM's YAML that a launch needs: each kernel's fields, and those of its arguments."""
    entries: list[tuple[dict[str, str], list[dict[str, str]]]] = []
    for line in assembly.partition(".amdgpu_metadata")[2].partition(".end_amdgpu_metadata")[0].split("\n"):
        found = _METADATA_FIELD.match(line)
        if not found:
            continue
        depth, value = len(found[1]) + len(found[2] or ""), found[4].strip().strip("'\"")
        if depth == 4:
            if found[2] or not entries:
                entries.append(({}, []))
            entries[-1][0][found[3]] = value
        elif depth == 8 and entries:
            arguments = entries[-1][1]
            if found[2] or not arguments:
                arguments.append({})
            arguments[-1][found[3]] = value
    for fields, arguments in entries:
        if kernel := kernels.get(fields.get("name", "")):
            kernel.metadata = fields
            kernel.arguments = [_argument(entry, kernel.name) for entry in arguments]


def _argument(entry: dict[str, str], kernel: str) -> Argument:
    offset, size = (whole_number(entry.get(key), f"an argument's .{key} in {kernel}") for key in ("offset", "size"))
    return Argument(entry.get("value_kind", ""), offset, size)
