"""The warning about an accelerator that JAX does not use."""

import jax
import pytest

import moejax
from moejax.parallel import devices

TPU_FILES = {"pci/0/vendor": "0x1ae0\n", "pci/0/device": "0x0063\n"}
GPU_FILES = {"dev/nvidia0": ""}


@pytest.fixture
def load_on_host(tmp_path, monkeypatch):
    """A function that loads a model on a host with the given device files and no JAX_PLATFORMS."""
    jax.devices()
    monkeypatch.setattr(devices, "_DEVICE_DIRECTORY", tmp_path / "dev")
    monkeypatch.setattr(devices, "_PCI_DIRECTORY", tmp_path / "pci")
    monkeypatch.setattr(devices, "_has_plugin", lambda _: False)

    def load_model(device_files):
        for name, content in device_files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        devices.warn_if_accelerator_unused.cache_clear()
        moejax.random_model(moejax.GptOssConfig.tiny(num_hidden_layers=1), mesh="data=1")

    jax.config.update("jax_platforms", None)
    yield load_model
    jax.config.update("jax_platforms", "cpu")


@pytest.mark.parametrize(("device_files", "extra"), [(TPU_FILES, "tpu"), (GPU_FILES, "cuda")])
def test_load_warns_about_unused_accelerator(load_on_host, monkeypatch, device_files, extra):
    with pytest.warns(UserWarning, match=rf'not being used.* pip install "jax\[{extra}\d*\]"'):
        load_on_host(device_files)
    monkeypatch.setattr(devices, "_has_plugin", lambda _: True)
    with pytest.warns(UserWarning, match="is installed but failed to initialize"):
        load_on_host(device_files)


@pytest.mark.filterwarnings("error")
def test_load_is_silent_without_accelerator_or_with_cpu_selected(load_on_host, monkeypatch):
    load_on_host({"pci/1/vendor": "0x1ae0\n", "pci/1/device": "0x0042\n", "dev/nvidiactl": ""})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    load_on_host(GPU_FILES)
    jax.config.update("jax_platforms", "cpu")
    load_on_host(TPU_FILES)
