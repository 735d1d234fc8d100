"""llama-server with its default flags, by the manual's line, beside the stock server."""

import http.client
import json
import os
import re
import shlex
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

from llama_models import smollm2
from test_smollm2 import MANUAL, TEXT


class Server:
    def __init__(self, address, log):
        self.address, self.log = address, log

    def post(self, route, **body):
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(str(self.address))
            connection.request("POST", route, json.dumps(body))
            answer = connection.getresponse()
            if answer.status != http.client.OK:
                raise ConnectionError(answer.read())
            return json.load(answer)


@contextmanager
def serving(plugin, *flags):
    """The manual's line, or with no plugin the same without its script."""
    (line,) = re.findall(r"^    build/llama/(with-spanstep llama-server .*)$", MANUAL, re.MULTILINE)
    script, _, *arguments = shlex.split(line.replace("model.gguf", shlex.quote(str(smollm2()))))
    program = [plugin.with_name(script)] if plugin else []
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder) / "llama.sock", Path(folder) / "log")
        command = [
            *program,
            os.environ["LLAMA_SERVER"],
            *arguments,
            "--host",
            server.address,
            *flags,
        ]
        with (
            server.log.open("w") as log,
            subprocess.Popen(command, stdout=log, stderr=log) as process,
        ):
            try:
                while True:
                    assert process.poll() is None, server.log.read_text()
                    try:
                        server.tokens = server.post("/tokenize", content=TEXT)["tokens"]
                        break
                    except OSError:
                        time.sleep(0.1)
                server.pid = process.pid
                yield server
            finally:
                process.kill()


def complete(server, prompt, count, **options):
    """For each new token, the log-probabilities of the likeliest, from the first on."""
    answer = server.post(
        "/completion", prompt=prompt, n_predict=count, temperature=0, n_probs=40, **options
    )
    return [
        {choice["id"]: choice["logprob"] for choice in step["top_logprobs"]}
        for step in answer["completion_probabilities"]
    ]


def talk(server, client):
    """Two conversations in turn, so that the server saves and restores its slots."""
    answers = []
    for turn in range(6):
        start = 1000 * (2 * client + turn % 2)
        answers.append(complete(server, server.tokens[start : start + 260 + 30 * turn], 12))
    return answers


def divergences(stock, ours):
    """KL over the likeliest tokens and the rest as one, for as long as both chose alike."""
    for want, got in zip(stock, ours, strict=False):
        common = want.keys() & got.keys()
        p, q = (np.exp([side[token] for token in common]) for side in (want, got))
        p, q = (np.append(side, max(1 - side.sum(), 1e-9)) for side in (p, q))
        yield p @ np.log(p / q)
        if next(iter(want)) != next(iter(got)):
            return


def test_three_clients_get_the_stock_servers_answers(plugin):
    results = []
    for loaded in (None, plugin):
        with serving(loaded) as server, ThreadPoolExecutor(3) as clients:
            talks = clients.map(talk, [server] * 3, range(3))
            results.append([answer for answers in talks for answer in answers])
            assert ("spanstep: the KV cache is in use" in server.log.read_text()) == bool(loaded)
    steps = [kl for pair in zip(*results, strict=True) for kl in divergences(*pair)]
    print(f"KL {np.mean(steps):.2e} over {len(steps)} tokens")
    assert len(steps) > 150
    assert np.mean(steps) <= 5e-4


# The shift comes at token 42. At token 65 the stock server's best two are within 4 bits' error.
@pytest.mark.parametrize(("bits", "count"), [("", 64), ("8", 120)])
def test_it_shifts_its_context_and_checks_drafts(plugin, bits, count, monkeypatch):
    monkeypatch.setenv("SPANSTEP_KV_BITS", bits)
    flags = ["-c", "512", "-np", "1", "--context-shift", "--spec-type", "ngram-simple"]
    answers = []
    for loaded in (None, plugin):
        with serving(loaded, *flags) as server:
            prompt = (server.tokens[100:140] * 12)[:470]
            answers.append(
                server.post("/completion", prompt=prompt, n_predict=count, temperature=0)
            )
    stock, ours = answers
    assert ours["truncated"]
    assert ours["timings"]["draft_n"] > 0
    assert ours["content"] == stock["content"]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [(["-fa", "off"], "-fa on"), (["-ngl", "0"], "-ngl all"), (["-nkvo"], "KV offload")],
)
def test_flags_that_leave_the_cache_to_llama_cpp_are_named(plugin, flags, advice):
    with serving(plugin, *flags) as server:
        assert complete(server, server.tokens[:10], 2)
        assert advice in server.log.read_text()
        assert "in use" not in server.log.read_text()


@pytest.mark.parametrize("bits", ["9", "q4_0"])
def test_wrong_bits_are_named_when_the_plugin_loads(plugin, bits, monkeypatch):
    monkeypatch.setenv("SPANSTEP_KV_BITS", bits)
    with pytest.raises(AssertionError, match=f'SPANSTEP_KV_BITS is "{bits}"'), serving(plugin):
        pass
