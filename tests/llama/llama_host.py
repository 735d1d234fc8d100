"""llama.cpp's C interface through llama-cpp-python, with the plugin or without it."""

import ctypes
import functools
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

import spanstep_llama

LOG: list[str] = []
RECORD = llama_cpp.llama_log_callback(lambda _, text, __: LOG.append(text.decode(errors="replace")))


def load_plugin(path: Path = spanstep_llama.PLUGIN) -> None:
    llama_cpp.llama_log_set(RECORD, None)
    spanstep_llama.load(path)
    llama_cpp.llama_backend_init()


def checked(result: Any, what: str) -> Any:
    if not result:
        raise RuntimeError(f"llama.cpp could not {what}:\n{''.join(LOG[-6:])}")
    return result


@functools.cache
def open_model(path: Path, on_plugin: bool) -> Any:
    options = llama_cpp.llama_model_default_params()
    no_devices = (ctypes.c_void_p * 1)()
    if not on_plugin:
        options.devices = ctypes.addressof(no_devices)
    return checked(llama_cpp.llama_model_load_from_file(bytes(path), options), f"open {path}")


class Context:
    """`options` are fields of llama_context_params."""

    def __init__(self, path: Path, on_plugin: bool, **options: object) -> None:
        model = open_model(path, on_plugin)
        parameters = llama_cpp.llama_context_default_params()
        for name, value in {"n_threads": 2, "n_threads_batch": 2, **options}.items():
            getattr(parameters, name)
            setattr(parameters, name, value)
        self.handle = checked(llama_cpp.llama_init_from_model(model, parameters), "make a context")
        self.memory = llama_cpp.llama_get_memory(self.handle)
        self.vocabulary = llama_cpp.llama_model_get_vocab(model)
        self.vocabulary_size = llama_cpp.llama_vocab_n_tokens(self.vocabulary)

    def close(self) -> None:
        llama_cpp.llama_free(self.handle)

    def tokenize(self, text: str) -> list[int]:
        data = text.encode()
        room = (llama_cpp.llama_token * (len(data) + 2))()
        count = llama_cpp.llama_tokenize(
            self.vocabulary, data, len(data), room, len(room), True, False
        )
        return list(room[:count])

    def length(self, sequence: int = 0) -> int:
        return int(llama_cpp.llama_memory_seq_pos_max(self.memory, sequence)) + 1

    def decode(
        self, tokens: Sequence[int], sequences: Sequence[int] | int = 0, all_logits: bool = True
    ) -> np.ndarray:
        """Appends each token to its sequence. Gives the logits of all, or of the last alone."""
        owners = [sequences] * len(tokens) if isinstance(sequences, int) else sequences
        ends = {owner: self.length(owner) for owner in set(owners)}
        batch = llama_cpp.llama_batch_init(len(tokens), 0, 1)
        batch.n_tokens = len(tokens)
        wanted = range(0 if all_logits else len(tokens) - 1, len(tokens))
        for i, (token, owner) in enumerate(zip(tokens, owners, strict=True)):
            batch.token[i], batch.pos[i], batch.logits[i] = token, ends[owner], i in wanted
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, owner
            ends[owner] += 1
        status = llama_cpp.llama_decode(self.handle, batch)
        llama_cpp.llama_batch_free(batch)
        checked(status == 0, "decode")
        rows = (llama_cpp.llama_get_logits_ith(self.handle, i) for i in wanted)
        return np.array([np.ctypeslib.as_array(row, (self.vocabulary_size,)) for row in rows])

    def remove(self, first: int, end: int = -1, sequence: int = 0) -> None:
        checked(llama_cpp.llama_memory_seq_rm(self.memory, sequence, first, end), "remove tokens")

    def copy(self, source: int, target: int) -> None:
        self.remove(0, sequence=target)
        llama_cpp.llama_memory_seq_cp(self.memory, source, target, -1, -1)

    def shift(self, first: int, end: int, sequence: int = 0) -> None:
        """Removes these positions and moves the later ones down, as llama-server does."""
        self.remove(first, end, sequence)
        llama_cpp.llama_memory_seq_add(self.memory, sequence, end, -1, first - end)

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(self.memory, True)

    def save(self, sequence: int = 0, flags: int = 0) -> bytearray:
        state = bytearray(llama_cpp.llama_state_seq_get_size_ext(self.handle, sequence, flags))
        room = (ctypes.c_uint8 * len(state)).from_buffer(state)
        size = llama_cpp.llama_state_seq_get_data_ext(self.handle, room, len(room), sequence, flags)
        checked(size, "save")
        return state

    def restore(self, state: bytearray, sequence: int = 0, flags: int = 0) -> None:
        room = (ctypes.c_uint8 * len(state)).from_buffer(state)
        size = llama_cpp.llama_state_seq_set_data_ext(self.handle, room, len(room), sequence, flags)
        checked(size, "restore")


def resident_mib() -> float:
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


def divergence(reference: np.ndarray, logits: np.ndarray) -> float:
    """The mean KL divergence of rows of logits from the reference's."""

    def log_softmax(row: np.ndarray) -> np.ndarray:
        shifted = row.astype(np.float64) - row.max()
        return np.asarray(shifted - np.log(np.exp(shifted).sum()))

    pairs = zip(map(log_softmax, reference), map(log_softmax, logits), strict=True)
    return float(np.mean([np.exp(p) @ (p - q) for p, q in pairs]))
