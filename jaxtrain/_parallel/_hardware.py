"""Saying which devices train, and noticing an accelerator that JAX has not started."""

import functools
import os
from importlib import metadata
from pathlib import Path

import jax

from jaxtrain._base import LOG, note
from jaxtrain._parallel._devices import Devices

_ROOT = Path("/")
_NVIDIA_FILES = ("dev/nvidia[0-9]*", "usr/lib/wsl/lib/libcuda.so*")
_GOOGLE = "0x1ae0"  # Its network cards and disks have this PCI vendor too.
_TPU_CHIPS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def announce_devices(devices: Devices, progress: bool) -> None:
    """Say what is about to train. Even without `progress`, warn of an idle accelerator."""
    note(f"Training on {_describe(devices)}.", progress)
    _warn_of_unstarted_accelerator()


def _describe(devices: Devices) -> str:
    processes = devices.count // len(devices)
    if devices.platform == "cpu":
        text = "the CPU" if devices.count == 1 else f"{devices.count} CPU devices"
    else:
        present = processes * len(jax.local_devices(backend=devices.platform))
        count = str(present) if devices.count == present else f"{devices.count} of {present}"
        plural = "s" if present > 1 else ""
        text = f"{count} {devices.platform.upper()}{plural} ({devices.local[0].device_kind})"
    if devices.users_mesh is not None:
        text += ", as a mesh of " + " by ".join(f"{n} {x}" for x, n in devices.mesh.shape.items())
    elif devices.is_sharded:
        text += ", sharded"
    return text if processes == 1 else f"{text}, in {processes} processes"


@functools.cache
def _warn_of_unstarted_accelerator() -> None:
    """JAX's own warning blames jaxlib whatever the cause, and in a notebook is cells away."""
    if jax.default_backend() != "cpu" or jax.config.values["jax_platforms"]:
        return
    if _has_nvidia_gpu():
        name, mend = "an NVIDIA GPU", _mend_for_gpu()
    elif _has_tpu():
        name, mend = "a TPU", _mend_for_tpu()
    else:
        return
    LOG.warning(
        "This machine has %s that JAX could not start, so the CPU is used. %s If you want the "
        "CPU, set JAX_PLATFORMS=cpu.",
        name,
        mend,
    )


def _has_nvidia_gpu() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    return not is_hidden and any(any(_ROOT.glob(pattern)) for pattern in _NVIDIA_FILES)


def _has_tpu() -> bool:
    try:
        for card in _ROOT.glob("sys/bus/pci/devices/*"):
            vendor, chip = ((card / name).read_text().strip() for name in ("vendor", "device"))
            if vendor == _GOOGLE and chip in _TPU_CHIPS:
                return True
    except OSError:  # A sandbox may hide them.
        pass
    return False


def _mend_for_gpu() -> str:
    jaxlib = _installed("jaxlib")
    for cuda in ("cuda13", "cuda12"):
        plugin = _installed(f"jax-{cuda}-plugin")
        if plugin == jaxlib:
            return f"Check the driver with nvidia-smi. JAX says: {_why_not('cuda')}"
        if plugin is not None:
            return f"jax-{cuda}-plugin is {plugin}, but jaxlib is {jaxlib}. {_install(cuda)}"
    return f"JAX has no CUDA plugin. {_install('cuda12')}"


def _mend_for_tpu() -> str:
    if _installed("libtpu") is None:
        return f"JAX has no libtpu. {_install('tpu')}"
    return f"Another process may hold it. JAX says: {_why_not('tpu')}"


def _install(extra: str) -> str:
    return f"Run pip install 'jax[{extra}]=={jax.__version__}', and restart Python."


def _why_not(backend: str) -> str:
    try:
        jax.devices(backend)
    except RuntimeError as error:
        return f"{error!s:.300}".rstrip(". \n") + "."
    return "it is not the default back end."


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
