"""What is said about the devices. A folder plays the machine's /dev and /sys."""

from types import SimpleNamespace

import jax
import pytest
from regression import fit, linear

from jaxtrain._parallel import Devices, _hardware, announce_devices

GPU = {"dev/nvidia0": ""}
NETWORK_CARD = {
    "sys/bus/pci/devices/0/vendor": "0x1ae0\n",
    "sys/bus/pci/devices/0/device": "0x0042",
}
TPU = NETWORK_CARD | {"sys/bus/pci/devices/0/device": "0x0063\n"}
PIN = f"=={jax.__version__}'"


@pytest.fixture
def machine(tmp_path, monkeypatch, caplog):
    """Returns what two trainings warn of, on a machine with these files and packages."""

    def warnings(files, packages=(), platforms=None):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(_hardware, "_installed", {"jaxlib": "0.10.2", **dict(packages)}.get)
        jax.config.update("jax_platforms", platforms)
        for _ in range(2):
            announce_devices(devices, progress=False)
        return caplog.messages

    devices, before = Devices(), jax.config.values["jax_platforms"]
    monkeypatch.setattr(_hardware, "_ROOT", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    _hardware._warn_of_unstarted_accelerator.cache_clear()
    yield warnings
    jax.config.update("jax_platforms", before)


@pytest.mark.cpu_only
def test_a_training_first_says_which_devices_it_uses_unless_progress_is_off(capsys):
    for devices, line in [(1, "Training on the CPU."), (2, "Training on 2 CPU devices.")]:
        fit(linear(), epochs=1, devices=devices, progress=True)
        assert capsys.readouterr().err.splitlines()[0] == line
    fit(linear(), epochs=1, devices=2, progress=False)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("present", "used", "processes", "expected"),
    [
        (1, 1, 1, "1 GPU (NVIDIA H100)"),
        (8, 2, 1, "2 of 8 GPUs (NVIDIA H100)"),
        (4, 4, 2, "8 GPUs (NVIDIA H100), in 2 processes"),
    ],
)
def test_accelerators_are_named_and_idle_ones_counted(
    monkeypatch, present, used, processes, expected
):
    cards = [SimpleNamespace(device_kind="NVIDIA H100")] * present
    devices = Devices()
    devices.local, devices.count, devices.platform = cards[:used], used * processes, "gpu"
    monkeypatch.setattr(jax, "local_devices", lambda backend: cards)
    assert _hardware._describe(devices) == expected


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("files", "packages", "expected"),
    [
        (GPU, {}, f"no CUDA plugin. Run pip install 'jax[cuda12]{PIN}"),
        (
            GPU,
            {"jax-cuda13-plugin": "0.7.2"},
            f"jaxlib is 0.10.2. Run pip install 'jax[cuda13]{PIN}",
        ),
        (GPU, {"jax-cuda12-plugin": "0.10.2"}, "nvidia-smi. JAX says: "),
        (TPU, {}, f"no libtpu. Run pip install 'jax[tpu]{PIN}"),
        (TPU, {"libtpu": "0.0.42"}, "Another process may hold it. JAX says: "),
    ],
)
def test_an_accelerator_that_did_not_start_is_warned_of_once_with_the_mend(
    machine, files, packages, expected
):
    (warning,) = machine(files, packages)
    assert expected in warning


def test_there_is_no_warning_without_a_card_or_when_the_cpu_was_asked_for(machine, monkeypatch):
    assert not machine(NETWORK_CARD | {"dev/nvidiactl": ""})
    _hardware._warn_of_unstarted_accelerator.cache_clear()
    assert not machine(GPU, platforms="cpu")
    _hardware._warn_of_unstarted_accelerator.cache_clear()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not machine(GPU)
