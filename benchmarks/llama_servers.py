"""Starts llama-servers on this machine, and times requests of token ids in them."""

import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, NamedTuple

import pynvml

from workbench.backends.cuda.nvml import gpu_handles
from workbench.llamacpp.programs import failure_cause, program_environment

FIRST_WORD = 260  # a random model's earlier tokens are controls and bytes, which need not make valid text
_HOST = "127.0.0.1"
_LOAD_SECONDS, _ANSWER_SECONDS, _POLL_SECONDS = 150, 120, 0.05
_RELEASE_SECONDS = 3
# Nearly even odds among many tokens, so that a random model does not loop over the same experts.
_SAMPLING = {
    "samplers": ["top_k", "temperature"],
    "top_k": 1000,
    "temperature": 100,
    "ignore_eos": True,
    "logit_bias": [[token, False] for token in range(FIRST_WORD)],
}
_used_ports: set[int] = set()


class ServerError(Exception):
    """A server did not start, ended, or answered wrongly."""


class Reply(NamedTuple):
    tokens: list[int]
    prompt_tokens: int  # those that were not in the KV cache
    prompt_s: float
    s_per_token: float


def gpu_memory() -> Any:
    """Return the first GPU's bytes that are `used` and `free`. In a container, NVML cannot tell whose they are."""
    if not (handles := gpu_handles()):
        raise SystemExit("NVML finds no GPU")
    return pynvml.nvmlDeviceGetMemoryInfo(handles[0])


def vram_freed_by_killing(process: subprocess.Popen[Any]) -> int | None:
    """That is its peak, since llama.cpp's memory only grows. Return None if it had already ended."""
    was_running, before = process.poll() is None, gpu_memory().used
    process.kill()
    process.wait()
    last, deadline = before, time.monotonic() + _RELEASE_SECONDS
    while was_running and time.monotonic() < deadline:
        time.sleep(2 * _POLL_SECONDS)
        if (used := gpu_memory().used) == last < before:
            return before - used
        last = used
    return None


def _unused_port() -> int:
    """A server that is still starting has not bound its port yet."""
    while True:
        with socket.create_server((_HOST, 0)) as listener:
            port: int = listener.getsockname()[1]
        if port not in _used_ports:
            _used_ports.add(port)
            return port


class LlamaServer:
    """It starts loading at once. Saved slots are files in `slots_folder`."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str], slots_folder: Path) -> None:
        self._port, self._deadline = _unused_port(), time.monotonic() + _LOAD_SECONDS
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115 (closed by stop)
        serving = ["--host", _HOST, "--port", str(self._port), "--slot-save-path", str(slots_folder)]
        self._process = subprocess.Popen(
            [*command, *serving, "--cache-ram", "0"],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env=program_environment(variables),
        )

    def wait(self, is_far_enough: Callable[[], bool] = lambda: False) -> None:
        """Return once it is ready for requests, or far enough."""
        while not is_far_enough():
            try:
                self._call("GET", "/health")
                return
            except ServerError:
                if self._process.poll() is not None or time.monotonic() > self._deadline:
                    raise
            time.sleep(_POLL_SECONDS)

    def complete(self, prompt: list[int], count: int, reuses_cache: bool = True) -> Reply:
        """Generate `count` tokens. The first of them comes with the prompt, and is not in `s_per_token`."""
        request = {"prompt": prompt, "n_predict": count, "cache_prompt": reuses_cache, "seed": len(prompt)}
        answer = self._call("POST", "/completion", request | _SAMPLING | {"return_tokens": True})
        tokens, timings = answer.get("tokens", []), answer.get("timings")
        if len(tokens) != count or not timings:
            raise ServerError(f"it generated {len(tokens)} tokens of {count}")
        return Reply(tokens, timings["prompt_n"], timings["prompt_ms"] / 1e3, timings["predicted_per_token_ms"] / 1e3)

    def save_slot(self, name: str) -> None:
        self._call("POST", "/slots/0?action=save", {"filename": name})

    def restore_slot(self, name: str) -> None:
        self._call("POST", "/slots/0?action=restore", {"filename": name})

    def _call(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        connection = HTTPConnection(_HOST, self._port, timeout=_ANSWER_SECONDS)
        try:
            connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
            if response.status != 200:
                raise ServerError(f"{path} answered {response.status}: {text[:200]}")
            return json.loads(text)
        except (OSError, HTTPException, ValueError) as error:
            self._log.seek(0)
            cause = failure_cause(self._log.read().splitlines())
            raise ServerError(f"{error}; status {self._process.poll()}; {cause}") from error
        finally:
            connection.close()

    def stop(self) -> int | None:
        """Return the VRAM that it held, if it still ran."""
        if self._log.closed:
            return None
        self._log.close()
        return vram_freed_by_killing(self._process)
