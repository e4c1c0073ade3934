"""Seeded mutations of valid inputs."""

import re
from random import Random

FLAGS = (
    "-t bf16 -g 2 -num_heads_q 4 --num_heads_kv=2 -seq_len_q 3 -seq_len_k 40 -head_dim_qk 16 -head_dim_v 16 -transK "
    "true -last_valid_kv_index 5,39 -sliding_window_look_back 7 -prefix_offset 1,-2 -scale 0.5 -with-attn-bias"
)
NUMBERS = [
    0,
    1,
    2,
    3,
    7,
    16,
    17,
    48,
    64,
    256,
    1000,
    65536,
    2**30,
    2**31 - 1,
    2**31,
    2**32,
    2**63 - 1,
    2**64,
    -1,
    -(2**31),
]
_ODD = [
    "",
    " ",
    "-",
    "--",
    "=",
    ",",
    ":",
    "'",
    '"',
    "\\",
    "\0",
    "\n",
    "é",
    "٣",
    "²",
    "nan",
    "1e999",
    "9" * 5000,
    "[",
    ")",
]
_TOKEN = re.compile(r"(\d+|[A-Za-z_]+|\s+|.)", re.DOTALL)


def mutated_text(random: Random, text: str) -> str:
    """One or two tokens dropped, repeated, swapped or replaced."""
    tokens = _TOKEN.findall(text)
    for _ in range(random.choice((1, 1, 2))):
        numbers = [at for at, token in enumerate(tokens) if token.isdigit()]
        at = random.randrange(len(tokens))
        if numbers and random.random() < 0.5:
            tokens[random.choice(numbers)] = str(random.choice(NUMBERS))
        else:
            tokens[at] = random.choice([random.choice(_ODD), random.choice(tokens), tokens[at] * 2, ""])
    return "".join(tokens)


def mutated_lines(random: Random, text: str, pattern: str) -> str:
    """Only in one of the lines that match."""
    lines = text.split("\n")
    at = random.choice([at for at, line in enumerate(lines) if re.search(pattern, line)])
    return "\n".join([*lines[:at], mutated_text(random, lines[at]), *lines[at + 1 :]])


def mutated_attribute(random: Random, text: str) -> str:
    """Mostly still parses: one `name = value` of a rock op is dropped, or gets another number, type or value."""
    found = [
        (line.start() + item.start(), line.start() + item.end(), item[1], item[2])
        for line in re.finditer(r'(?m)^.*("rock\.|^\s*\}\) [{<]).*$', text)
        for item in re.finditer(r'(\w+) = (array<[^>]*>|\[[^=]*\]|"[^"]*"|[^,{}\[]+)', line[0])
    ]
    start, end, name, value = random.choice(found)
    if (numbers := list(re.finditer(r"(?<![\w.])\d+", value))) and random.random() < 0.7:
        number = random.choice(numbers)
        value = f"{value[: number.start()]}{random.choice(NUMBERS)}{value[number.end() :]}"
    else:
        value = random.choice([random.choice(found)[3], "unit", "1.5", "[]", "{}", '""', "true", "f32", "1 : ui8"])
    other = random.choice([name] * 5 + ["splitKV", "causalLookBack", "slidingWindowLookBack", "scale", "splitLength"])
    return f"{text[:start]}{other} = {value}{text[end:]}"


def mutated_json(random: Random, value):
    """One node, anywhere in the tree, dropped or replaced."""
    places = []

    def visit(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            places.append((node, key))
            visit(node[key])

    visit(value)
    node, key = random.choice(places)
    other, other_key = random.choice(places)
    leaves = [None, True, 1.5, "", "x", [], {}, ["*", "x", 1], ["floordiv", 1, 0], {"json": 1}]
    if random.random() < 0.1:
        del node[key]
    elif isinstance(node[key], int) and random.random() < 0.7:
        node[key] = random.choice(NUMBERS)
    else:
        is_leaf = not isinstance(other[other_key], dict | list)
        node[key] = random.choice(leaves + [other[other_key]] * is_leaf)
    return value
