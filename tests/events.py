"""Reading what a run has written for TensorBoard."""

import collections
import io
import struct

import numpy as np
from PIL import Image
from tensorboardX.proto import event_pb2


def read_events(folder):
    """Parse TFRecord files: a length, its checksum, an event, its checksum."""
    for file in sorted(folder.glob("events*")):
        content = io.BytesIO(file.read_bytes())
        while header := content.read(12):
            yield event_pb2.Event.FromString(content.read(*struct.unpack("<Q", header[:8])))
            content.read(4)


def logged(workdir):
    """Return `{tag: {step: value}}`, with numbers, text, images' pixels and histograms."""
    found = collections.defaultdict(dict)
    for event in read_events(workdir / "tensorboard"):
        for value in event.summary.value:
            kind = value.WhichOneof("value")
            content = kind and getattr(value, kind)
            if kind == "image":
                content = np.asarray(Image.open(io.BytesIO(content.encoded_image_string)))
            if kind == "tensor":
                content = b"".join(content.string_val).decode()
            found[value.tag][event.step] = content
    return dict(found)
