"""spanstep's KV cache for llama-cpp-python. `python src/llama/build.py` installs this module."""

import ctypes
import os
from pathlib import Path

import llama_cpp

PLUGIN = Path(__file__).with_name("libggml-spanstep.so")


def load(path: str | os.PathLike[str] = PLUGIN) -> None:
    """Adds the plugin's device to llama.cpp, unless it is there. Raises OSError if it cannot.

    A model then uses it if it is opened with `n_gpu_layers=-1` and `flash_attn=True`.
    """
    # The plugin takes ggml's functions from the very copy that the package has opened.
    host = ctypes.CDLL(llama_cpp.llama_cpp._lib._name, ctypes.RTLD_GLOBAL)
    host.ggml_backend_load.restype = host.ggml_backend_reg_by_name.restype = ctypes.c_void_p
    whole_path = Path(path).resolve()
    try:
        plugin = ctypes.CDLL(str(whole_path))
        plugin.spanstep_refusal.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        advice = "Build the plugin in spanstep's folder, by `python src/llama/build.py`"
        raise OSError(f"spanstep: {error}. {advice}") from None
    if reason := plugin.spanstep_refusal():
        raise OSError(f"spanstep: {reason.decode(errors='replace')}")
    if not (
        host.ggml_backend_reg_by_name(b"SPANSTEP") or host.ggml_backend_load(bytes(whole_path))
    ):
        raise OSError(f"spanstep: llama.cpp did not take {whole_path}; its log says why")
