"""Check or time the twin of one of jaxtrain's networks, in PyTorch's environment.

Usage: torch_twin.py FILE                                   check it on the CPU
       torch_twin.py FILE DEVICE MODE PRECISION SECONDS     time its training

`accelerator_jobs.save_for_twin` writes FILE, with jaxtrain's parameters, some batches and the
results that they give. A twin has no code for padding, so it does less than jaxtrain does.
"""

import contextlib
import functools
import itertools
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch_blend import Blend
from torch_conformer import Conformer
from torch_deepar import DeepAR
from torch_layers import Given
from torch_vgsl import VGSL
from turns import tell, wait_for_turn

TWINS = {"recognizer": VGSL, "conformer": Conformer, "deepar": DeepAR, "blend": Blend}
_WARM_UP_STEPS = 5

Batch = dict[str, torch.Tensor]


class Recognition(nn.Module):
    """A recogniser with PyTorch's own CTC loss. That reads lengths on the host, so it can't be
    part of a CUDA graph, and only `net` is ever graphed or compiled."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the mean loss, and each row's."""
        scores = self.net(self.images(batch)).float().log_softmax(-1)  # (frames, rows, classes)
        rows, length = batch["labels"].shape
        lengths = [len(scores)] * rows, [length] * rows
        losses = nn.functional.ctc_loss(scores, batch["labels"], *lengths, reduction="none")
        return losses.mean(), losses

    @staticmethod
    def images(batch: Batch) -> torch.Tensor:
        return (batch["images"] / 255).permute(0, 3, 1, 2)  # In memory, channels stay last.


def load(file: str, device: str) -> tuple[nn.Module, list[Batch], dict[str, Any]]:
    """Return the twin, its batches on the host, and the settings with jaxtrain's results."""
    with np.load(file) as saved:
        arrays = dict(saved)

    def under(group: str) -> dict[str, torch.Tensor]:
        names = [name for name in arrays if name.startswith(group)]
        return {name.removeprefix(group): torch.from_numpy(arrays[name]) for name in names}

    settings = json.loads(str(arrays["settings"]))
    settings |= {"losses": arrays["losses"], "grad_norm": float(arrays["grad_norm"])}
    given, columns = Given(under("parameters/"), settings), under("batches/")
    twin = TWINS[settings["network"]](given)
    given.check_all_are_in(twin)
    if "images" in columns:
        twin, columns["labels"] = Recognition(twin), columns["labels"].long()
    batches = [dict(zip(columns, x, strict=True)) for x in zip(*columns.values(), strict=True)]
    return twin.to(device, memory_format=torch.channels_last), batches, settings


def error_of(losses: torch.Tensor, expected: np.ndarray) -> float:
    return float(np.abs(losses.detach().cpu().numpy() - expected).max() / np.abs(expected).mean())


def check(file: str) -> None:
    """Without dropout, compare each row's loss, and the size of the gradient."""
    twin, batches, settings = load(file, "cpu")
    loss, losses = twin.eval()(batches[0])
    loss.backward()
    grads = torch.cat([x.grad.flatten() for x in twin.parameters() if x.requires_grad]).double()
    errors = {"losses": error_of(losses, settings["losses"])}
    errors["grad_norm"] = abs(grads.norm().item() / settings["grad_norm"] - 1)
    tell(errors=errors, version=torch.__version__, has_cuda=torch.backends.cuda.is_built())


def mixed_precision(device: str, precision: str) -> Callable:
    """Return a maker of contexts. A card without bfloat16 gets float16, with no loss scaling."""
    if precision == "float32":
        return contextlib.nullcontext
    is_native = device == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if is_native else torch.float16
    # CUDA graphs forbid the cache of cast weights. Each weight is used only once anyway.
    return functools.partial(torch.autocast, device, dtype, cache_enabled=False)


def as_one_graph(step: Callable, example: Batch) -> Callable:
    """Record a whole step, so that the host has only to copy a batch in and replay it."""
    inputs = {name: x.clone() for name, x in example.items()}
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_STEPS):
            step(inputs)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        loss = step(inputs)

    def replay(batch: Batch) -> torch.Tensor:
        for name, x in batch.items():
            inputs[name].copy_(x)
        graph.replay()
        return loss

    return replay


def train(file: str, device: str, mode: str, precision: str, seconds: str) -> None:
    """`graphed` adds CUDA graphs to `eager`, and `compiled` adds `torch.compile` to that."""
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")  # TF32, as JAX.
    twin, batches, settings = load(file, device)
    is_cuda, is_recognizer = device == "cuda", isinstance(twin, Recognition)
    is_graphed, casting = is_cuda and mode != "eager", mixed_precision(device, precision)
    parameters = [x for x in twin.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(
        parameters,
        lr=settings["rate"],
        weight_decay=settings["weight_decay"],
        fused=True,
        capturable=is_graphed and not is_recognizer,
    )

    def on_device(batch: Batch) -> Batch:
        return {name: x.to(device, non_blocking=True) for name, x in batch.items()}

    def step(batch: Batch) -> torch.Tensor:
        optimizer.zero_grad()
        with casting():
            loss, _ = twin(on_device(batch))
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, settings["clip_norm"])
        optimizer.step()
        return loss.detach()

    # As in jaxtrain, lines come from the host and windows are on the device.
    if not is_recognizer:
        batches = list(map(on_device, batches))
    elif is_cuda:
        batches = [{name: x.pin_memory() for name, x in batch.items()} for batch in batches]
    start, example = time.perf_counter(), on_device(batches[0])
    with torch.no_grad(), casting():
        tell(error=error_of(twin.eval()(example)[1], settings["losses"]))
    twin.train()

    if mode == "compiled":
        part = twin.net if is_recognizer else twin
        part.forward = torch.compile(part.forward, dynamic=False)
    if is_graphed and is_recognizer:
        with casting():
            twin.net = torch.cuda.make_graphed_callables(twin.net, (twin.images(example),))
    take_step = as_one_graph(step, example) if is_graphed and not is_recognizer else step

    def take_steps(seconds: float) -> float:
        """Return their rate. The host waits for the device only at the end."""
        start, count = time.perf_counter(), 0
        for batch in itertools.cycle(batches):
            loss, count = take_step(batch), count + 1
            if count >= _WARM_UP_STEPS and time.perf_counter() - start >= seconds:
                break
        if not loss.isfinite().item():
            raise FloatingPointError("The loss is not finite.")
        return count * len(settings["losses"]) / (time.perf_counter() - start)

    take_steps(0)
    tell(first_steps=time.perf_counter() - start)
    wait_for_turn()
    take_steps(float(seconds) / 8)
    rate = take_steps(float(seconds))
    tell(rate=rate, memory=torch.cuda.max_memory_allocated() if is_cuda else None)


if __name__ == "__main__":
    (train if len(sys.argv) > 2 else check)(*sys.argv[1:])
