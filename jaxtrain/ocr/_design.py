"""Choosing the network, the codec and the first weights of a recogniser that is to be trained."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from flax import nnx

from jaxtrain._base import InputError, some
from jaxtrain._model import assign, stored
from jaxtrain._parallel import whole_array
from jaxtrain._run import Learnt
from jaxtrain.ocr._bidi import usual_direction
from jaxtrain.ocr._codec import Codec, extended, reduced
from jaxtrain.ocr._ensemble import Ensemble
from jaxtrain.ocr._input._line import Line
from jaxtrain.ocr._input._prepare import ImageSettings, dewarping_helps
from jaxtrain.ocr._options import OcrOptions
from jaxtrain.ocr._recipe import Recipe, find_recognizer
from jaxtrain.ocr._recognizer import Recognizer
from jaxtrain.ocr._saved import load
from jaxtrain.ocr._text import TextSettings, describe, usual_form
from jaxtrain.zoo import (
    VGSL,
    Group,
    RecognizerNet,
    Spec,
    blocks,
    check_network_options,
    identify_network,
    parse,
    parse_layers,
)

_USUAL_PRESET = "residual"


class Design:
    """What the options ask for. Making one checks all that does not depend on the lines."""

    def __init__(self, options: OcrOptions) -> None:
        self._options = options
        self._codec = _as_codec(options.codec, options.encoding)
        self.loaded: Recognizer | None = options.load
        if options.load is not None and not isinstance(options.load, Recognizer):
            self.loaded = load(options.load, devices=options.devices, shard=options.shard)
        if isinstance(self.loaded, Ensemble):
            self.loaded = self.loaded.members[self.loaded.best]
        self._kept_layers: list[str] = []
        self._network, image = self._choose_network()
        self._image = options.applied_to(image)

    @property
    def learnt(self) -> Learnt:
        """What the first weights were fitted to."""
        return Learnt() if self.loaded is None else self.loaded._learnt

    def as_options(self, recipe: Recipe) -> dict[str, Any]:
        """Return the options that give this recipe again, whatever the defaults are by then."""
        settings = vars(recipe.image) | vars(recipe.text)
        options = {name: x for name, x in settings.items() if hasattr(self._options, name)}
        if self._codec is not None:
            options["codec"] = self._codec.labels
        if self.loaded is None:
            options |= {name: x for name, x in recipe.network.items() if name in ("spec", "model")}
        return options

    def image_settings(self, lines: Sequence[Line]) -> ImageSettings:
        """Choose how to cut and level these training lines."""
        image = dataclasses.replace(self._image, clip_band=False)
        if 2 * sum(line.has_baseline for line in lines) > len(lines):
            on_pages = any(line.region and line.has_baseline for line in lines)
            # A loaded model that knows pages goes on as it was trained.
            band = image.band if image.black_surround else on_pages
            image = dataclasses.replace(image, black_surround=True, band=band)
        if self.loaded is None and self._options.dewarp is None:
            image = dataclasses.replace(image, dewarp=dewarping_helps(lines, image))
        return self._options.applied_to(image)

    def text_settings(self, texts: Sequence[str]) -> TextSettings:
        settings = self.loaded._recipe.text if self.loaded else TextSettings(usual_form(texts))
        usual = usual_direction(texts[:: len(texts) // 5000 + 1])
        return self._options.applied_to(dataclasses.replace(settings, usual_dir=usual))

    def recipe(self, texts: dict[Line, str], image: ImageSettings, text: TextSettings) -> Recipe:
        """Return the recipe with a codec for these training lines' displayed texts."""
        if self.loaded is None or self._options.append is not None:
            codec, outputs_kept = self._codec or Codec(sorted(set("".join(texts.values())))), 0
        else:
            codec = self._resized(self.loaded._recipe, texts)
            outputs_kept = 0 if self._options.resize == "both" else self.loaded._recipe.classes
        _check_alphabet(codec, texts, "Add them to the codec, or try --normalization.")
        classes = max(codec.classes, outputs_kept)
        return Recipe(_sized(self._network, classes), codec, classes, image, text)

    def _resized(self, before: Recipe, texts: dict[Line, str]) -> Codec:
        if self._options.resize in (None, "fail"):
            if self._codec not in (None, before.codec):
                raise InputError("--codec is not the loaded model's. Give --resize both to change.")
            mend = "Pass --resize add to extend it, or --resize both to fit it to these lines."
            _check_alphabet(before.codec, texts, mend)
        needed = {entry for text in texts.values() for entry in before.codec.split(text)}
        codec = extended(before.codec, needed, before.classes)
        return self._codec or (reduced(codec, needed) if self._options.resize == "both" else codec)

    def recognizer(self, recipe: Recipe, seed: int) -> Recognizer:
        """Build the network, with whatever weights it inherits."""
        devices, shard = self._options.devices, self._options.shard
        recognizer = Recognizer(recipe, seed=seed, devices=devices, shard=shard)
        if self.loaded is None:
            return recognizer
        old, arrays = (x.model.get_parameters(grad_only=False) for x in (self.loaded, recognizer))
        if self._options.append is not None:
            arrays |= {name: old[name] for name in self.backbone(recipe)}
        else:
            places, origins = _origins(recipe, self.loaded._recipe)
            fresh, arrays = arrays, dict(old)
            for name, axis in _class_axes(recipe, shard).items():
                by_class = np.moveaxis(whole_array(fresh[name]).copy(), axis, 0)
                by_class[places] = np.moveaxis(whole_array(old[name]), axis, 0)[origins]
                arrays[name] = np.moveaxis(by_class, 0, axis)
        assign(recognizer.model, arrays)
        return recognizer

    def backbone(self, recipe: Recipe) -> list[str]:
        """Return the variables of the layers before the appended ones, or before the output."""
        names = _shapes(recipe, self._options.shard)
        if self._options.append is not None:
            return [name for name in names if name.split("/")[1] in self._kept_layers]
        axes = _class_axes(recipe, self._options.shard)
        return [name for name in names if name not in axes]

    def _choose_network(self) -> tuple[dict[str, Any], ImageSettings]:
        options = self._options
        if options.model is not None:
            network, settings = find_recognizer(options.model), dict(options.model_options or {})
            check_network_options(network, settings)
            height, channels = (
                getattr(network, name, getattr(RecognizerNet, name))
                for name in ("height", "channels")
            )
            described = identify_network(options.model) | {"options": settings}
            return described, ImageSettings(height, 0, channels)
        if self.loaded is None:
            spec = parse(_USUAL_PRESET if options.spec is None else options.spec)
            image = ImageSettings(*spec.image)
        elif options.append is None:
            return self.loaded._recipe.network, self.loaded._recipe.image
        else:
            spec, image = self._appended(self.loaded), self.loaded._recipe.image
        nnx.eval_shape(lambda: VGSL(2, vgsl=spec, rngs=nnx.Rngs(0)))  # Checks the shapes.
        return {"spec": str(spec)}, image

    def _appended(self, loaded: Recognizer) -> Spec:
        if loaded.spec is None:
            raise InputError("--append needs a model that was built from a spec.")
        spec, count = parse(loaded.spec), self._options.append or 0
        layers = spec.body.items[:-1]
        if not 1 <= count <= len(layers):
            listing = "".join(f"\n  {number:2} {item}" for number, item in enumerate(layers, 1))
            raise InputError(f"--append must be the last layer to keep; got {count}.{listing}")
        shape, more = parse_layers(self._options.spec or "")
        if shape is not None and shape[1:] != spec.input[1:]:
            raise InputError("With --append, --spec has only the new layers, as in '[Lbx100 Do]'.")
        self._kept_layers = [block.name for block in blocks(Group(layers[:count]))]
        return Spec(spec.input, Group((*layers[:count], *more.items)))


def is_usual_network(recipe: Recipe) -> bool:
    """Whether it has the layers that a run gets without `--spec`, under any names."""

    def layers(spec: str) -> list[tuple[str, str, str]]:
        body = parse(spec).with_output(recipe.classes).body
        return [(block.kind, block.letters, block.arguments) for block in blocks(body)]

    return "spec" in recipe.network and layers(recipe.network["spec"]) == layers(_USUAL_PRESET)


def _as_codec(codec: Any, encoding: str | None) -> Codec | None:
    if codec is None or isinstance(codec, Codec):
        return codec
    if isinstance(codec, dict | list | tuple):
        return Codec(codec)
    return Codec.load(codec, encoding=encoding)


def _check_alphabet(codec: Codec, texts: dict[Line, str], mend: str) -> None:
    unknown: dict[str, str] = {}
    for line, text in texts.items():
        for entry in codec.split(text):
            if entry not in codec.labels:
                unknown.setdefault(entry, line.name)
    if unknown:
        items = (f"{describe(x)} (U+{ord(x):04X}) in {name}" for x, name in sorted(unknown.items()))
        listing = some(items, 200, "\n  ")
        raise InputError(f"The codec lacks these characters of the lines:\n  {listing}\n{mend}")


def _sized(network: dict[str, Any], classes: int) -> dict[str, Any]:
    return (
        {"spec": str(parse(network["spec"]).with_output(classes))} if "spec" in network else network
    )


def _shapes(recipe: Recipe, shard: bool) -> dict[str, tuple[int, ...]]:
    network = nnx.eval_shape(recipe.build) if shard else recipe.build()
    return {name: np.shape(variable.get_value()) for name, variable in stored(network).items()}


def _class_axes(recipe: Recipe, shard: bool) -> dict[str, int]:
    """Find the output layer of any network: the axes that grow with the number of classes."""
    larger = _shapes(dataclasses.replace(recipe, classes=recipe.classes + 1), shard)
    return {
        name: int(np.flatnonzero(np.subtract(larger[name], shape))[0])
        for name, shape in _shapes(recipe, shard).items()
        if shape != larger[name]
    }


def _origins(new: Recipe, old: Recipe) -> tuple[list[int], list[int]]:
    """Return the classes that go on, as their new numbers and their old ones."""
    unmoved = all(new.codec.labels.get(x) == labels for x, labels in old.codec.labels.items())
    pairs = {label: label for label in range(min(old.classes, new.classes) if unmoved else 1)}
    for entry, labels in new.codec.labels.items():
        if len(old.codec.labels.get(entry, ())) == len(labels):
            pairs |= dict(zip(labels, old.codec.labels[entry], strict=True))
    return list(pairs), list(pairs.values())
