"""All that a recogniser is, apart from its weights. A run records it as `config.task`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from flax import nnx

from jaxtrain._base import InputError
from jaxtrain.ocr._codec import Codec
from jaxtrain.ocr._input._prepare import ImageSettings
from jaxtrain.ocr._network_files import NetworkFiles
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
    files: NetworkFiles | None = None  # Those that the network's options name.
    given: type | None = None  # The network's class, if it was given. It may not be importable.

    @property
    def network_class(self) -> Any:
        if "spec" in self.network:
            return VGSL
        return self.given or find_recognizer(self.network["model"], self.network.get("path"))

    def build(self, seed: int = 0) -> nnx.Module:
        spec = RecognizerSpec(self.image.height, self.image.channels, self.classes)
        if "spec" in self.network:
            return VGSL(spec, vgsl=self.network["spec"], rngs=nnx.Rngs(seed))
        options = self.network["options"]
        if self.files is not None:
            options = self.files.given_to(options)
        with nnx.use_eager_sharding(False):  # An annotated network also runs without its mesh.
            return self.network_class(spec, rngs=nnx.Rngs(seed), **options)

    def trial(self, *, shard: bool) -> Callable[[], nnx.Module]:
        """Return what gives a trace the network. With `shard`, its weights are never computed."""
        return self.build if shard else functools.partial(nnx.clone, self.build())

    def to_config(self) -> dict[str, Any]:
        config = {name: x for name, x in vars(self).items() if name not in ("files", "given")}
        return config | {"codec": list(self.codec.labels.items())}

    @classmethod
    def from_config(cls, config: dict[str, Any], files: NetworkFiles | None = None) -> "Recipe":
        image, text = ImageSettings(**config["image"]), TextSettings(**config["text"])
        codec = Codec(dict(config["codec"]))
        return cls(config["network"], codec, config["classes"], image, text, files)


def find_recognizer(model: str | type, path: str | None = None) -> Any:
    network = find_network(model, path)
    if issubclass(network, ForecastNet):
        raise InputError(f"{model} is a forecaster. Give a jt.zoo.RecognizerNet, or use --spec.")
    return network
