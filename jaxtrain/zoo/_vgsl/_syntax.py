"""Reading and writing VGSL text."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator

from jaxtrain._base import InputError, suggest

_RESIDUAL_BLOCK = "(I [Cr1,5,128 Do0.1]) A3,128 Gn1"
_SMALL = (
    "[1,48,0,1 Cr3,3,16 Mp2,2 Gn4 Cr3,3,32 Mp2,2 Gn8 Cr3,3,64 Mp2,1 Gn8 S1(1x0)1,3 Lbx128 Do0.2]"
)
PRESETS = {
    "residual": (
        "[1,48,0,1 Cr4,4,24,2,2 Mp2,1 Gn4 Cr3,3,48 Mp1,2 Gn8 Cr3,3,64 Mp2,1 Gn8 Cr3,3,96 Mp2,1 Gn8 "
        f"S1(1x0)1,3 Cl1,1,128 {_RESIDUAL_BLOCK} {_RESIDUAL_BLOCK} Lbx128 Do0.2]"
    ),
    "small": _SMALL,
    "default": _SMALL,  # Of `VGSL`. Parameters that were saved from that need these layers.
    "kraken": (
        "[1,120,0,1 Cr3,13,32 Do0.1,2 Mp2,2 Cr3,13,32 Do0.1,2 Mp2,2 Cr3,9,64 Do0.1,2 Mp2,2 "
        "Cr3,9,64 Do0.1,2 S1(1x0)1,3 Lbx200 Do0.1,2 Lbx200 Do0.1,2 Lbx200 Do]"
    ),
}

_PAIR = r"(?:,\d+,\d+)"
# For each kind of layer: the patterns of its letters and its numbers, and how it is written.
_GRAMMAR = {
    "C": (
        "lr|[strlm]",
        rf"\d+,\d+,\d+{_PAIR}{{0,2}}",
        "C(s|t|r|l|lr|m)y,x,channels[,stride_y,stride_x[,dilation_y,dilation_x]]",
    ),
    "Do": ("", r"(?:\d+\.?\d*|\.\d+)?(?:,\d+)?", "Do[rate[,1|2]]"),
    "Mp": ("", rf"\d+,\d+{_PAIR}?", "Mpy,x[,stride_y,stride_x]"),
    "Gn": ("", r"\d+", "Gngroups"),
    "L": ("[frb][xy]s?", r"\d+", "L(f|r|b)(x|y)[s]units"),
    "G": ("[frb][xy]s?", r"\d+", "G(f|r|b)(x|y)[s]units"),
    "S": ("", r"\d+\(\d+x\d+\)\d+,\d+", "Saxis(AxB)axis_of_A,axis_of_B"),
    "A": ("", r"\d+,\d+", "Aaxis,size"),
    "I": ("", "", "I"),
    "O": ("", r"\d[lsc]a?\d+", "O1cclasses"),
}
_TOKEN = re.compile(r"[][()]|(?:\(\d+x\d+\)|[^][()\s])+")
_CLOSING = {"[": "]", "(": ")"}
_MOST_CHARACTERS, _MOST_CHARACTERS_A_BLOCK, _MOST_LAYERS, _MOST_DEPTH = 50_000, 200, 500, 32
_MOST_HEIGHT, _MOST_WIDTH = 1024, 16_384
_SHOWN = 160  # Characters on each side of a mistake.


@dataclasses.dataclass(frozen=True)
class Block:
    """One layer. `Cr{first}3,3,32` has kind `C`, letters `r` and arguments `3,3,32`."""

    kind: str
    letters: str
    arguments: str
    name: str = ""
    # The text that it was read from and its place there, for messages.
    source: tuple[str, int, int] = dataclasses.field(default=("", 0, 0), compare=False)

    @property
    def numbers(self) -> list[int]:
        return [int(digits) for digits in re.findall(r"\d+", self.arguments)]

    def error(self, reason: str) -> InputError:
        return _error(*(self.source if self.source[0] else (str(self), 0, len(str(self)))), reason)

    def __str__(self) -> str:
        return f"{self.kind}{self.letters}{{{self.name}}}{self.arguments}".replace("{}", "")


@dataclasses.dataclass(frozen=True)
class Group:
    """Layers in series, `[...]`, or side by side, `(...)`."""

    items: tuple["Block | Group", ...]
    parallel: bool = False

    def map(self, change: Callable[[Block], Block]) -> "Group":
        items = (x.map(change) if isinstance(x, Group) else change(x) for x in self.items)
        return Group(tuple(items), self.parallel)

    def __str__(self) -> str:
        return ("({})" if self.parallel else "[{}]").format(" ".join(map(str, self.items)))


def blocks(item: Block | Group) -> Iterator[Block]:
    if isinstance(item, Block):
        yield item
    else:
        for inner in item.items:
            yield from blocks(inner)


@dataclasses.dataclass(frozen=True)
class Spec:
    """A whole network: the input's batch, height, width and channels, and the layers."""

    input: tuple[int, int, int, int]
    body: Group

    @property
    def image(self) -> tuple[int, int, int]:
        """The lines' height, width and channels. `1,1,0,48` gives each column as channels."""
        _, height, width, channels = self.input
        return (channels, width, 1) if height == 1 and channels > 3 else (height, width, channels)

    def with_output(self, classes: int) -> "Spec":
        """End in a CTC output layer of this size, and give each layer a name, as kraken does."""
        *items, last = self.body.items
        if not (isinstance(last, Block) and last.kind == "O" and last.arguments.startswith("1c")):
            items, last = [*items, last], Block("O", "", "")
        body = Group((*items, dataclasses.replace(last, arguments=f"1c{classes}")))
        given = [block.name for block in blocks(body)]
        names: list[str] = []

        def name(block: Block) -> Block:
            if block.name in names:
                raise block.error(f"another layer is already named {block.name}")
            chosen = block.name or f"{block.kind}_{len(names)}"
            while not block.name and chosen in given:
                chosen += "_"
            names.append(chosen)
            return dataclasses.replace(block, name=chosen)

        return Spec(self.input, body.map(name))

    def __str__(self) -> str:
        return f"[{','.join(map(str, self.input))} {str(self.body)[1:]}"


def parse(text: str) -> Spec:
    """Read a whole spec, or a preset's name.

    Raises:
        ValueError: Points at the block that is wrong.
    """
    shape, body = parse_layers(text)
    if shape is None:
        raise next(blocks(body)).error("a spec starts with the input's shape, such as [1,48,0,1")
    return Spec(shape, body)


def parse_layers(text: str) -> tuple[tuple[int, int, int, int] | None, Group]:
    """Read a spec that need not start with the input's shape."""
    text = " ".join(str(text).split())
    text = PRESETS.get(text, text)
    if len(text) > _MOST_CHARACTERS:
        raise InputError(
            f"The spec {text:.40}... is over the limit of {_MOST_CHARACTERS:,} characters."
        )
    tokens = list(_TOKEN.finditer(text))
    for token in tokens:
        if len(token[0]) > _MOST_CHARACTERS_A_BLOCK:
            raise _error(text, *token.span(), f"it is over {_MOST_CHARACTERS_A_BLOCK} characters")
    if not text.startswith("["):
        raise InputError(
            f"A spec is VGSL in square brackets, or one of {', '.join(PRESETS)}; got {text!r}."
            f"{suggest(text, PRESETS)} Put quotes round it in a shell."
        )
    shape = None
    if len(tokens) > 1 and tokens[1][0][0].isdigit():
        shape = _input(tokens.pop(1))
    rest = iter(tokens)
    body = _group(next(rest), rest)
    for token in rest:
        raise _error(text, *token.span(), "it comes after the closing bracket")
    for block in itertools.islice(blocks(body), _MOST_LAYERS, None):
        if block.kind != "O" or block is not body.items[-1]:  # The output is added, and so is free.
            raise block.error(f"a network may have at most {_MOST_LAYERS} layers")
    return shape, body


def _input(token: re.Match) -> tuple[int, int, int, int]:
    if not re.fullmatch(r"\d+(,\d+){3}", token[0]):
        problem = "the input is written batch,height,width,channels, such as 1,48,0,1"
    else:
        batch, height, width, channels = map(int, token[0].split(","))
        if not height:
            problem = "lines are scaled to one height, so give one, such as 48"
        elif max(height, channels) > _MOST_HEIGHT or width > _MOST_WIDTH:
            problem = f"lines are at most {_MOST_HEIGHT:,} pixels high and {_MOST_WIDTH:,} wide"
        elif channels in (1, 3) or (height == 1 and channels > 3):
            return batch, height, width, channels
        else:
            problem = "an image has 1 channel, or 3 for colour"
    raise _error(token.string, *token.span(), problem)


def _group(opening: re.Match, tokens: Iterator[re.Match], depth: int = 1) -> Group:
    if depth > _MOST_DEPTH:
        raise _error(opening.string, *opening.span(), f"brackets nest at most {_MOST_DEPTH} deep")
    items: list[Block | Group] = []
    closing = _CLOSING[opening[0]]
    for token in tokens:
        if token[0] == closing and items:
            return Group(tuple(items), closing == ")")
        if token[0] in "])":
            problem = f"{closing} was expected here" if items else "there is no layer before it"
            raise _error(token.string, *token.span(), problem)
        items.append(_group(token, tokens, depth + 1) if token[0] in _CLOSING else _block(token))
    raise _error(opening.string, *opening.span(), f"it is never closed with {closing}")


def _block(token: re.Match) -> Block:
    source = (token.string, *token.span())
    named = re.search(r"\{(\w+)\}", token[0])
    text = token[0].replace(named[0], "", 1) if named else token[0]
    kind = next((kind for kind in _GRAMMAR if text.startswith(kind)), None)
    if kind is None:
        raise _error(*source, f"there is no such layer. The layers are {', '.join(_GRAMMAR)}")
    letters, arguments, form = _GRAMMAR[kind]
    found = re.match(f"{kind}({letters})({arguments})", text)
    if found is None or found.end() < len(text):
        junk = f"{text[found.end() :]!r} is left over after {found[0]}; " if found else ""
        raise _error(*source, f"{junk}this layer is written {form}")
    return Block(kind, found[1], found[2], named[1] if named else "", source)


def _error(text: str, start: int, end: int, reason: str) -> InputError:
    end, first = min(end, start + _SHOWN), max(start - _SHOWN, 0)
    return InputError(
        f"The spec is wrong at {text[start:end]}: {reason}.\n"
        f"  {text[first : end + _SHOWN]}\n  {' ' * (start - first)}{'^' * (end - start)}"
    )
