"""All that a recogniser is, apart from its weights. A run records it as `config.task`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from flax import nnx

from jaxtrain._base import InputError
from jaxtrain.ocr._codec import Codec
from jaxtrain.ocr._input._prepare import ImageSettings
from jaxtrain.ocr._text import TextSettings
from jaxtrain.zoo import (
    VGSL,
    ForecastNet,
    RecognizerSpec,
    find_network,
)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """`network` has either a VGSL `spec`, or `options` and the arguments of `find_network`."""

    network: dict[str, Any]
    codec: Codec
    classes: int  # An imported model can have more outputs than its codec needs.
    image: ImageSettings
    text: TextSettings

    def build(self, seed: int = 0) -> nnx.Module:
        spec = RecognizerSpec(self.image.height, self.image.channels, self.classes)
        if "spec" in self.network:
            return VGSL(spec, vgsl=self.network["spec"], rngs=nnx.Rngs(seed))
        network = find_recognizer(self.network["model"], self.network.get("path"))
        with nnx.use_eager_sharding(False):  # An annotated network also runs without its mesh.
            return network(spec, rngs=nnx.Rngs(seed), **self.network["options"])

    def trial(self, *, shard: bool) -> Callable[[], nnx.Module]:
        """Return what gives a trace the network. With `shard`, its weights are never computed."""
        return self.build if shard else functools.partial(nnx.clone, self.build())

    def to_config(self) -> dict[str, Any]:
        return vars(self) | {"codec": list(self.codec.labels.items())}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Recipe":
        image, text = ImageSettings(**config["image"]), TextSettings(**config["text"])
        return cls(config["network"], Codec(dict(config["codec"])), config["classes"], image, text)


def find_recognizer(model: str | type, path: str | None = None) -> Any:
    network = find_network(model, path)
    if issubclass(network, ForecastNet):
        raise InputError(f"{model} is a forecaster. Give a jt.zoo.RecognizerNet, or use --spec.")
    return network
