"""Functions, basic blocks and loops of textual LLVM IR.

llvmlite can read a module but not edit it, so ortlab's passes work on text. Their input is always
LLVM's own output after the instruction namer, so its syntax is regular.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

_NAME = r'(?:"[^"]*"|[-\w.$]+)'
LOCAL = rf"%{_NAME}"
VALUE = rf"(?:{LOCAL}|[-+\w.]+)"  # A local, or a scalar constant.

# Predicates of icmp with its operands swapped, and with its result inverted.
SWAPPED_PREDICATES = {"eq": "eq", "ne": "ne"} | {
    sign + a + end: sign + b + end for sign in "su" for a, b in ("gl", "lg") for end in "te"
}
INVERSE_PREDICATES = {"eq": "ne", "ne": "eq"} | {
    sign + a + c: sign + b + d for sign in "su" for a, b in ("gl", "lg") for c, d in ("te", "et")
}

_LOCAL = re.compile(LOCAL)
_DEFINITION = re.compile(r"^(define [^\n]*\n)(.*?)^}$", re.MULTILINE | re.DOTALL)
_LOOP_METADATA = r"(?<=, !llvm\.loop )(!\{.*\})(?:, (!\d+))?"  # Hints, then the ID they replace.
_LOOP_ID = re.compile(r"(?m)^(!\d+) = distinct !\{\1, (.*)\}")
_PARALLEL_HINT = re.compile(r'(?m)^(!\d+) = .*"llvm\.loop\.parallel_accesses"')
_SCALAR_HINT = re.compile(r'(?m)^(!\d+) = .*"llvm\.loop\.vectorize\.enable", i1 false')
_LABEL = re.compile(rf"({_NAME}):")
_INSTRUCTION = re.compile(rf"(?:({LOCAL}) = )?(?:(?:no|must)?tail )?(.*)")


@dataclass(eq=False)
class Instruction:
    """One instruction. `result` is empty if it produces no value."""

    result: str
    text: str

    @property
    def opcode(self) -> str:
        return self.text.partition(" ")[0]

    @property
    def operands(self) -> list[str]:
        """The local names in the instruction, including labels."""
        return _LOCAL.findall(self.text)

    @property
    def incoming(self) -> dict[str, str]:
        """The incoming values of a phi, by predecessor label."""
        pairs = re.findall(rf"\[ (.+?), ({LOCAL}) \]", self.text)
        return {block: value for value, block in pairs}

    @property
    def selected_values(self) -> tuple[str, ...]:
        """The incoming values of a phi, or both arms of a floating-point select."""
        if self.opcode == "phi":
            return tuple(self.incoming.values())
        return self.match_pattern(r"select i1 {}, (?:float|double) {}, (?:float|double) {}")[1:]

    def add_incoming(self, value: str, label: str) -> None:
        self.text = self.text.replace("[ ", f"[ {value}, {label} ], [ ", 1)

    def match_pattern(self, pattern: str) -> tuple[str, ...]:
        """Return the groups of `pattern`, in which `{}` captures a value, or () on a mismatch."""
        match = re.match(pattern.replace("{}", f"({VALUE})"), self.text)
        return match.groups() if match else ()

    def rename_locals(self, names: Mapping[str, str]) -> Instruction:
        text = _LOCAL.sub(lambda local: names.get(local[0], local[0]), self.text)
        return Instruction(names.get(self.result, self.result), text)

    def __str__(self) -> str:
        return f"  {self.result} = {self.text}" if self.result else f"  {self.text}"


@dataclass(eq=False)
class Block:
    label: str
    instructions: list[Instruction]

    @property
    def phis(self) -> list[Instruction]:
        return [instruction for instruction in self.instructions if instruction.opcode == "phi"]

    @property
    def successors(self) -> list[str]:
        return re.findall(rf"label ({LOCAL})", self.instructions[-1].text)

    def replace(self, old: Instruction, code: Sequence[Instruction]) -> None:
        """Replace `old` with `code`, whose last instruction takes over the result name of `old`."""
        index = self.instructions.index(old)
        self.instructions[index:index] = code[:-1]
        old.text = code[-1].text

    def insert_after(self, anchor: Instruction, instruction: Instruction) -> None:
        """Insert `instruction` after `anchor`, or after the last phi if `anchor` is a phi."""
        index = max(self.instructions.index(anchor) + 1, len(self.phis))
        self.instructions.insert(index, instruction)

    def __str__(self) -> str:
        return "\n".join([f"{self.label[1:]}:", *map(str, self.instructions), ""])


@dataclass
class Loop:
    """A natural loop with one preheader and one latch. `blocks[0]` is its header."""

    preheader: Block
    latch: Block
    blocks: list[Block]

    @property
    def header(self) -> Block:
        return self.blocks[0]

    @functools.cached_property
    def labels(self) -> set[str]:
        return {block.label for block in self.blocks}

    @property
    def instructions(self) -> list[Instruction]:
        return [instruction for block in self.blocks for instruction in block.instructions]

    @property
    def definitions(self) -> dict[str, Instruction]:
        return {instruction.result: instruction for instruction in self.instructions}

    @property
    def metadata_id(self) -> str | None:
        """The loop's ID in the input module, unless a pass has set its hints."""
        match = re.search(r", !llvm\.loop (!\d+)", self.latch.instructions[-1].text)
        return match[1] if match else None

    @property
    def has_metadata(self) -> bool:
        return bool(re.search(_LOOP_METADATA, self.latch.instructions[-1].text))

    def set_metadata(self, hints: Mapping[str, str]) -> None:
        """Replace the loop's hints with `llvm.loop.<name>` for each name in `hints`.

        A loop that the front end marked as parallel stays so.
        """
        branch = self.latch.instructions[-1]
        loop_ids = re.findall(r", !llvm\.loop (?:!\{.*\}, )?(!\d+)", branch.text)
        branch.text = re.sub(r", !llvm\.loop (?:!\{.*\}(?:, !\d+)?|!\d+)", "", branch.text)
        nodes = (f'!{{!"llvm.loop.{name}", {value}}}' for name, value in hints.items())
        branch.text += f", !llvm.loop {', '.join([*nodes, *loop_ids])}"


class Function:
    def __init__(self, header: str, body: str) -> None:
        self.header = header
        self.blocks: dict[str, Block] = {}
        used_numbers = map(int, re.findall(r"ortlab\.(\d+)", body))
        self._names = (f"%ortlab.{n}" for n in itertools.count(max(used_numbers, default=0) + 1))
        instructions: list[Instruction] = []
        for line in body.splitlines():
            if label := _LABEL.match(line):
                instructions = []
                self.blocks[f"%{label[1]}"] = Block(f"%{label[1]}", instructions)
            elif line.startswith(("   ", "  ]")):  # A switch case, or a debug record.
                if not line.lstrip().startswith("#dbg"):
                    instructions[-1].text += line
            elif line and (parts := _INSTRUCTION.match(line, 2)):
                instructions.append(Instruction(parts[1] or "", parts[2]))

    def make_name(self) -> str:
        """Return an unused local name."""
        return next(self._names)

    def add_block(self) -> Block:
        label = self.make_name()
        self.blocks[label] = Block(label, [])
        return self.blocks[label]

    def insert_preheader(self, loop: Loop) -> Block:
        """Give `loop` a new preheader, which only branches to its header."""
        preheader, branch = self.add_block(), loop.preheader.instructions[-1]
        branch.text = branch.rename_locals({loop.header.label: preheader.label}).text
        for phi in loop.header.phis:
            phi.text = phi.rename_locals({loop.preheader.label: preheader.label}).text
        preheader.instructions.append(Instruction("", f"br label {loop.header.label}"))
        loop.preheader = preheader
        return preheader

    def clone_loop(self, loop: Loop) -> Loop:
        """Add an unreachable clone of `loop`, which must be in LCSSA form."""
        names = [*(block.label for block in loop.blocks), *(i.result for i in loop.instructions)]
        copies = {name: self.make_name() for name in names if name}
        for block in loop.blocks:
            label = copies[block.label]
            self.blocks[label] = Block(label, [i.rename_locals(copies) for i in block.instructions])
            for successor in block.successors:
                for phi in () if successor in loop.labels else self.blocks[successor].phis:
                    value = phi.incoming[block.label]
                    phi.add_incoming(copies.get(value, value), label)
        latch, *blocks = (self.blocks[copies[block.label]] for block in (loop.latch, *loop.blocks))
        return Loop(loop.preheader, latch, blocks)

    def leads_to_unreachable(self, label: str) -> bool:
        """Whether unconditional branches lead from the block `label` to `unreachable`."""
        for _ in self.blocks:
            block = self.blocks[label]
            if len(block.successors) != 1:
                return block.instructions[-1].opcode == "unreachable"
            [label] = block.successors
        return False

    def find_loops(self, *, innermost: bool = False) -> list[Loop]:
        """Return the loops, and the blocks of each, in reverse postorder."""
        order = {label: index for index, label in enumerate(self.compute_reverse_postorder())}
        predecessors = defaultdict(list)
        for label in order:
            for successor in self.blocks[label].successors:
                predecessors[successor].append(label)
        headers = {h for h in order if any(order[source] >= order[h] for source in predecessors[h])}
        loops = []
        for header in sorted(headers, key=order.__getitem__):
            preheader, *latches = predecessors[header]
            body, worklist = {header}, list(latches)
            while worklist:
                if (label := worklist.pop()) not in body:
                    body.add(label)
                    worklist += predecessors[label]
            is_selected = not innermost or body & headers == {header}
            if len(latches) == 1 and preheader not in body and is_selected:
                blocks = [self.blocks[label] for label in sorted(body, key=order.__getitem__)]
                loops.append(Loop(self.blocks[preheader], self.blocks[latches[0]], blocks))
        return loops

    def compute_reverse_postorder(self) -> Iterator[str]:
        entry = self.entry_block.label
        postorder, visited, stack = [], {entry}, [entry]
        while stack:
            successors = self.blocks[stack[-1]].successors
            if successor := next((label for label in successors if label not in visited), None):
                visited.add(successor)
                stack.append(successor)
            else:
                postorder.append(stack.pop())
        return reversed(postorder)

    @property
    def entry_block(self) -> Block:
        return next(iter(self.blocks.values()))

    def __str__(self) -> str:
        return "".join([self.header, *map(str, self.blocks.values()), "}"])


class InstructionList(list[Instruction]):
    """New instructions for a function, which the caller inserts into a block."""

    def __init__(self, function: Function) -> None:
        self._function = function

    def emit(self, text: str) -> str:
        """Append an instruction, and return the name of its result."""
        self.append(Instruction(self._function.make_name(), text))
        return self[-1].result

    def emit_select(self, condition: str, llvm_type: str, if_true: str, if_false: str) -> str:
        return self.emit(f"select i1 {condition}, {llvm_type} {if_true}, {llvm_type} {if_false}")


def find_matches(
    blocks: Iterable[Block], pattern: str
) -> list[tuple[Block, Instruction, tuple[str, ...]]]:
    """Return each instruction that matches `pattern`, with its block and the matched groups."""
    return [
        (block, instruction, groups)
        for block in blocks
        for instruction in block.instructions
        if (groups := instruction.match_pattern(pattern))
    ]


def substitute_outside_strings(
    pattern: str, replace: Callable[[re.Match[str]], str], module: str
) -> str:
    """Like `re.sub`, but skip string constants, which contain user text."""
    pattern += r'|(?P<string>\] c"[^"]*")'
    return re.sub(pattern, lambda match: match["string"] or replace(match), module)


def find_scalar_loop_ids(module: str) -> set[str]:
    """Return the metadata IDs of the loops whose vectorization is disabled."""
    hints = set(_SCALAR_HINT.findall(module))
    return {name for name, items in _LOOP_ID.findall(module) if hints & set(items.split(", "))}


def transform_functions(module: str, transform: Callable[[Function], None]) -> str:
    """Return `module` with `transform` applied to each function definition."""

    def transform_definition(definition: re.Match[str]) -> str:
        function = Function(definition[1], definition[2])
        transform(function)
        return str(function)

    nodes: list[str] = []
    loop_hints = {name: items.split(", ") for name, items in _LOOP_ID.findall(module)}
    parallel_hints = set(_PARALLEL_HINT.findall(module))

    def number_metadata(metadata: re.Match[str]) -> str:
        number = f"!{len(module) + len(nodes)}"  # Above the module's metadata numbers.
        kept = [hint for hint in loop_hints.get(metadata[2], ()) if hint in parallel_hints]
        nodes.append(f"{number} = distinct !{{{', '.join([number, metadata[1], *kept])}}}\n")
        return number

    transformed = _DEFINITION.sub(transform_definition, module)
    return substitute_outside_strings(_LOOP_METADATA, number_metadata, transformed) + "".join(nodes)
