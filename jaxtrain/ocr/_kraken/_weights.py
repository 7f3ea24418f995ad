"""Converting one layer's weights between jaxtrain's layout and kraken's, which is PyTorch's."""

from collections.abc import Iterator, Mapping

import numpy as np

from jaxtrain.zoo import Block, Group, blocks

Weights = Mapping[str, np.ndarray]

# For each kind of layer: our name, kraken's name, and the order of our axes in kraken's array.
_PLAIN: dict[str, list[tuple[str, str, tuple[int, ...]]]] = {
    "C": [("kernel", "co.weight", (3, 2, 0, 1)), ("bias", "co.bias", (0,))],
    "O": [("kernel", "lin.weight", (1, 0)), ("bias", "lin.bias", (0,))],
    "Gn": [("norm/scale", "layer.weight", (0,)), ("norm/bias", "layer.bias", (0,))],
}
_MATRICES = {"cell/input_kernel": "layer.weight_ih_l0", "cell/hidden_kernel": "layer.weight_hh_l0"}


def paths(group: Group, prefix: str = "nn") -> Iterator[tuple[Block, str]]:
    """Yield each layer with its place in kraken's module. A group is named after all it holds."""
    for item in group.items:
        path = f"{prefix}.{' '.join(block.name for block in blocks(item))}"
        yield from paths(item, path) if isinstance(item, Group) else [(item, path)]


def directions(block: Block) -> tuple[str, ...]:
    return ("", "_reverse") if block.letters[0] == "b" else ("",)


def to_kraken(block: Block, ours: Weights) -> dict[str, np.ndarray]:
    if block.kind != "L":
        return {to: ours[name].transpose(axes) for name, to, axes in _PLAIN.get(block.kind, ())}
    theirs: dict[str, np.ndarray] = {}
    for index, ending in enumerate(directions(block)):
        theirs |= {to + ending: ours[name][index].T for name, to in _MATRICES.items()}
        theirs[f"layer.bias_ih_l0{ending}"] = ours["cell/bias"][index]
        theirs[f"layer.bias_hh_l0{ending}"] = np.zeros_like(ours["cell/bias"][index])
    return theirs


def from_kraken(block: Block, theirs: Weights) -> dict[str, np.ndarray]:
    if block.kind == "L":
        endings = directions(block)
        ours = {
            name: np.stack([theirs[x + end].T for end in endings]) for name, x in _MATRICES.items()
        }
        biases = [theirs[f"layer.bias_ih_l0{x}"] + theirs[f"layer.bias_hh_l0{x}"] for x in endings]
        return ours | {"cell/bias": np.stack(biases)}
    plain = _PLAIN.get(block.kind, ())
    ours = {name: theirs[source].transpose(np.argsort(axes)) for name, source, axes in plain}
    if block.kind == "O" and "a" in block.arguments:
        # Such a layer puts a 1 before its input, which is a second bias.
        return {"kernel": ours["kernel"][1:], "bias": ours["bias"] + ours["kernel"][0]}
    return ours
