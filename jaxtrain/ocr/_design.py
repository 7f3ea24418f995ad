"""Choosing the network, the codec and the first weights of a recogniser that is to be trained."""

import copy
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
from jaxtrain.ocr._codec import Codec, extended, reduced, respelt
from jaxtrain.ocr._ensemble import Ensemble
from jaxtrain.ocr._input._find import find_lines
from jaxtrain.ocr._input._line import Line, Prepared, without_skipped
from jaxtrain.ocr._input._prepare import ImageSettings, dewarping_helps, prepared
from jaxtrain.ocr._input._transcriptions import with_texts
from jaxtrain.ocr._learnt import are_learnt
from jaxtrain.ocr._network_files import NetworkFiles
from jaxtrain.ocr._options import LineOptions, OcrOptions
from jaxtrain.ocr._recipe import Recipe, find_recognizer
from jaxtrain.ocr._recognizer import Recognizer
from jaxtrain.ocr._resuming import Request
from jaxtrain.ocr._saved import load
from jaxtrain.ocr._text import TextSettings, describe, usual_form
from jaxtrain.zoo import (
    VGSL,
    Group,
    PPOCRv6,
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
    """What the options ask for. Making one checks all that does not depend on the lines.

    Args:
        options: Those of the training.
        resumed: What a run that goes on has kept.

    Attributes:
        loaded: The model to start from, if any.
        learnt: What the first weights were fitted to.
    """

    def __init__(self, options: OcrOptions, resumed: Request | None = None) -> None:
        self._options = options
        self._codec = as_codec(options.codec, options.encoding)
        self.loaded: Recognizer | None = options.load
        if options.load is not None and not isinstance(options.load, Recognizer):
            self.loaded = load(options.load, devices=options.devices, shard=options.shard)
        if isinstance(self.loaded, Ensemble):
            self.loaded = self.loaded.members[self.loaded.best]
        if self.loaded is not None and self.loaded._is_base:
            self._options = dataclasses.replace(options, resize=options.resize or "add")
            self.loaded = _in_form(self.loaded, options.normalization)
        self._kept_layers: list[str] = []
        self._network, image = self._choose_network()
        self._image = options.applied_to(image)
        self._files, self.learnt = None, Learnt()
        if self.loaded is not None:
            self._files, self.learnt = self.loaded._recipe.files, self.loaded._learnt
        elif "path" in self._network:  # It is the user's own.
            settings = self._network["options"]
            self._files = resumed.files if resumed else NetworkFiles.of(settings)
            if self._files is not None:
                self.learnt = self._files.learnt(settings)

    def as_options(self, recipe: Recipe) -> dict[str, Any]:
        """Return the options that give this recipe again, whatever the defaults are by then."""
        settings = vars(recipe.image) | vars(recipe.text)
        options = {name: x for name, x in settings.items() if hasattr(self._options, name)}
        options["resize"] = self._options.resize
        if self._codec is not None:
            options["codec"] = self._codec.labels
        if self.loaded is None:
            options |= {name: x for name, x in recipe.network.items() if name in ("spec", "model")}
        return options

    def image_settings(self, lines: Sequence[Line]) -> ImageSettings:
        """Choose how to cut and level these training lines."""
        return choose_image_settings(self._image, lines, self._options, is_new=self.loaded is None)

    def text_settings(self, texts: Sequence[str]) -> TextSettings:
        before = None if self.loaded is None else self.loaded._recipe.text
        return choose_text_settings(before, texts, self._options)

    def recipe(
        self, texts: dict[Prepared, str], image: ImageSettings, text: TextSettings
    ) -> Recipe:
        """Return the recipe with a codec for these training lines' displayed texts."""
        if self.loaded is None or self._options.append is not None:
            codec, outputs_kept = codec_for(texts, self._codec), 0
        else:
            codec = codec_for(texts, self._resized(self.loaded._recipe, texts))
            outputs_kept = 0 if self._options.resize == "both" else self.loaded._recipe.classes
        classes = max(codec.classes, outputs_kept)
        given = self.loaded._recipe.given if self.loaded else None
        if isinstance(self._options.model, type):
            given = self._options.model
        network = _sized(self._network, classes)
        return Recipe(network, codec, classes, image, text, self._files, given)

    def _resized(self, before: Recipe, texts: dict[Prepared, str]) -> Codec:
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
            fresh, arrays = arrays, dict(old)
            for name, growth in _growth(recipe, shard).items():
                pair = whole_array(fresh[name]), whole_array(old[name])
                arrays[name] = _inherited(name, *pair, growth, recipe, self.loaded._recipe)
        assign(recognizer.model, arrays)
        return recognizer

    def backbone(self, recipe: Recipe) -> list[str]:
        """Return the variables of the layers before the appended ones, or before the output."""
        names = _shapes(recipe, self._options.shard)
        if self._options.append is not None:
            return [name for name in names if name.split("/")[1] in self._kept_layers]
        growing = _growth(recipe, self._options.shard)
        return [name for name in names if name not in growing]

    def _choose_network(self) -> tuple[dict[str, Any], ImageSettings]:
        options = self._options
        if options.model is not None:
            network, settings = find_recognizer(options.model), dict(options.model_options or {})
            check_network_options(network, settings)
            height, channels = (
                getattr(network, name, getattr(RecognizerNet, name))
                for name in ("height", "channels")
            )
            if network is PPOCRv6:
                height = settings.get("height", height)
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


def count_learnt(inputs: Any, options: OcrOptions) -> int:
    """Return how many of these lines a training would start out having learnt."""
    design = Design(options)
    if not design.learnt.lines:
        return 0
    notation = options.gt_suffix, options.encoding
    lines = prepared(with_texts(find_lines(inputs, *notation), *notation), design._image)
    return sum(are_learnt(without_skipped(lines), design.learnt))


def choose_image_settings(
    image: ImageSettings, lines: Sequence[Line], options: LineOptions, *, is_new: bool
) -> ImageSettings:
    """Choose how to cut and level these training lines, for a model that wants `image` so far."""
    image = dataclasses.replace(options.applied_to(image), clip_band=False)
    if 2 * sum(line.has_baseline for line in lines) > len(lines):
        on_pages = any(line.region and line.has_baseline for line in lines)
        # A loaded model that knows pages goes on as it was trained.
        band = image.band if image.black_surround else on_pages
        image = dataclasses.replace(image, black_surround=True, band=band)
    if is_new and options.dewarp is None:
        image = dataclasses.replace(image, dewarp=dewarping_helps(lines, image))
    return options.applied_to(image)


def choose_text_settings(
    before: TextSettings | None, texts: Sequence[str], options: LineOptions
) -> TextSettings:
    """Choose the form and direction of these training texts. A loaded model has some `before`."""
    settings = before or TextSettings(usual_form(texts))
    usual = usual_direction(texts[:: len(texts) // 5000 + 1])
    return options.applied_to(dataclasses.replace(settings, usual_dir=usual))


def codec_for(texts: dict[Prepared, str], given: Codec | None) -> Codec:
    """Return the codec of these displayed texts. Raises if a `given` one lacks a character."""
    codec = given or Codec(sorted(set("".join(texts.values()))))
    _check_alphabet(codec, texts, "Add them to the codec, or try --normalization.")
    return codec


def is_usual_network(recipe: Recipe) -> bool:
    """Whether it has the layers that a run gets without `--spec`, under any names."""

    def layers(spec: str) -> list[tuple[str, str, str]]:
        body = parse(spec).with_output(recipe.classes).body
        return [(block.kind, block.letters, block.arguments) for block in blocks(body)]

    return "spec" in recipe.network and layers(recipe.network["spec"]) == layers(_USUAL_PRESET)


def as_codec(codec: Any, encoding: str | None) -> Codec | None:
    if codec is None or isinstance(codec, Codec):
        return codec
    if isinstance(codec, dict | list | tuple):
        return Codec(codec)
    return Codec.load(codec, encoding=encoding)


def _in_form(base: Recognizer, form: str | None) -> Recognizer:
    """Return the same network, with its accented letters spelt in this Unicode form."""
    if form in (None, "none"):
        return base
    changed = copy.copy(base)
    changed._recipe = dataclasses.replace(base._recipe, codec=respelt(base.codec, form))
    return changed


def _check_alphabet(codec: Codec, texts: dict[Prepared, str], mend: str) -> None:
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


def _growth(recipe: Recipe, shard: bool) -> dict[str, np.ndarray]:
    """Find the output layer of any network, and any embedding: how each axis grows by a class."""
    larger = _shapes(dataclasses.replace(recipe, classes=recipe.classes + 1), shard)
    return {
        name: np.subtract(larger[name], shape)
        for name, shape in _shapes(recipe, shard).items()
        if shape != larger[name]
    }


def _inherited(
    name: str, fresh: np.ndarray, old: np.ndarray, growth: np.ndarray, new: Recipe, before: Recipe
) -> np.ndarray:
    """Return a variable for the `new` classes, with the `old` values of those that go on.

    An axis may have further places after the classes, such as for a token that starts a text.
    """
    places, origins = _origins(new, before)
    if fresh.shape == old.shape and places == origins == list(range(new.classes)):
        return old
    to: list[Sequence[int]] = []
    source: list[Sequence[int]] = []
    for step, size, old_size in zip(growth, fresh.shape, old.shape, strict=True):
        if step == 0 and size == old_size:
            to.append(range(size))
            source.append(range(size))
        elif step == 1 and size >= new.classes:
            to.append([*places, *range(new.classes, size)])
            source.append([*origins, *range(before.classes, old_size)])
        else:
            raise InputError(
                f"The network's {name} has shape {fresh.shape} for {new.classes} classes, so there "
                "is no telling which part is whose. To resize it, give it a place for each class."
            )
    inherited = fresh.copy()
    inherited[np.ix_(*to)] = old[np.ix_(*source)]
    return inherited


def _origins(new: Recipe, old: Recipe) -> tuple[list[int], list[int]]:
    """Return the classes that go on, as their new numbers and their old ones."""
    unmoved = all(new.codec.labels.get(x) == labels for x, labels in old.codec.labels.items())
    pairs = {label: label for label in range(min(old.classes, new.classes) if unmoved else 1)}
    for entry, labels in new.codec.labels.items():
        if len(old.codec.labels.get(entry, ())) == len(labels):
            pairs |= dict(zip(labels, old.codec.labels[entry], strict=True))
    return list(pairs), list(pairs.values())
