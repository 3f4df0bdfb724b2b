"""Damages the tiny models, and uses the result as a user would. Only a WorkbenchError may come of it.

For a long run: python -m tests.model.fuzzing FIRST_SEED LAST_SEED [NAME...]
"""

import faulthandler
import functools
import math
import re
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np

import workbench as wb
from workbench.model.header import parse_header
from workbench.model.metadata import Metadata
from workbench.program import build_program
from workbench.program.survey import implied_tensors

from ..support import DATA, TINY, random_tensor, rewrite

NAMES = [*sorted(path.stem for path in DATA.glob("*.gguf")), TINY]
NUMBERS = [0, 1, 2, 3, 5, 8, 31, 32, 33, 255, 513, 4096, 2**16, 2**24, 2**31 - 1, 2**32 - 1]
OTHERS = [None, True, False, 0.0, -1.0, 0.5, 1e-30, 3e38, float("nan"), "", "yarn", "<b>", [0], [1.5], [True], ["a"]]
TYPES = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "MXFP4"]


@functools.cache
def subject(name):
    """A model, and the keys worth changing: those that it has, and those that running it asks for in vain."""
    model, asked, typed = wb.load(name if name == TINY else DATA / f"{name}.gguf"), set(), Metadata._typed
    with mock.patch.object(Metadata, "_typed", lambda self, key, *rest: asked.add(key) or typed(self, key, *rest)):
        build_program(model)
        if model.has_tokenizer:
            model.tokenizer.encode("a")
    return model, sorted(asked | {key for key in model.metadata if not key.startswith("general.")})


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def changed_value(value, rng):
    if isinstance(value, np.ndarray) and rng.random() < 0.7:
        entries = value.tolist()
        kind = type(entries[0])
        entries[rng.integers(len(entries))] = kind(pick(rng, NUMBERS[:-1]))
        return pick(rng, [entries, entries, entries[1:] or None, [kind(0)] * len(entries)])
    if type(value) is int and rng.random() < 0.5:
        return min(pick(rng, [value + 1, abs(value - 1), value * 2, value // 2, value + 2]), NUMBERS[-1])
    return pick(rng, NUMBERS if rng.random() < 0.7 else OTHERS)


def changed_tensor(tensor, rng):
    """Nothing, or the same size in another type or shape, or another size."""
    shape = tensor.shape
    shape = pick(rng, [None, shape, shape, shape[::-1], (tensor.size,), (1, *shape), (shape[0] * 2, *shape[1:])])
    return shape and random_tensor(pick(rng, TYPES if shape[-1] % 32 == 0 else TYPES[:3]), shape, rng, tensor.name)


def resized(model, keys, rng):
    """Other small sizes in the metadata, and tensors to match, so that odd shapes get as far as the kernels."""
    sizes = [key for key in keys if type(model.metadata.get(key)) is int and key.startswith(model.architecture)]
    changes = {pick(rng, sizes): int(rng.integers(1, pick(rng, [5, 20, 70, 600]))) for _ in range(rng.integers(1, 4))}
    changes.pop(f"{model.architecture}.block_count", None)
    present = tuple(f"^{re.escape(name)}$" for name in model.tensors)
    try:
        shapes = implied_tensors(model.architecture, dict(model.metadata) | changes, model.config.vocab_size, present)
    except wb.WorkbenchError:
        return changes, {}
    tensors = dict.fromkeys(model.tensors)
    for name, shape in shapes.items():
        old = model.tensors.get(name)
        if old and old.shape == shape:
            tensors[name] = old
        elif math.prod(shape) < 2**20:
            values = np.resize(old.dequantize(), shape) if old else rng.normal(0, 0.1, shape)
            tensors[name] = wb.Tensor.from_array(values, "F32" if len(shape) == 1 else pick(rng, TYPES[:2]), name)
    return changes, tensors


def damage(name, rng, path):
    """Write a damaged copy of the model, and return what was done to it."""
    (model, keys), way = subject(name), rng.random()
    if way < 0.2:
        data = bytearray(model.path.read_bytes())
        places = rng.integers(4, parse_header(bytes(data), name).nbytes, rng.integers(1, 3))
        for at in places:
            data[at] = rng.choice([0, 1, 255, data[at] ^ 1, rng.integers(256)])
        path.write_bytes(data)
        return f"bytes {places}"
    if way < 0.35:
        tensor = pick(rng, [*model.tensors.values()])
        rewrite(model, path, tensors={tensor.name: (changed := changed_tensor(tensor, rng))})
        return f"{tensor.name}: {changed}"
    if way < 0.55:
        changes, tensors = resized(model, keys, rng)
        rewrite(model, path, changes, tensors)
        return f"resized to {changes}"
    chosen = [pick(rng, keys) for _ in range(pick(rng, [1, 1, 2, 3]))]
    changes = {key: changed_value(model.metadata.get(key), rng) for key in chosen}
    rewrite(model, path, {key: value for key, value in changes.items() if key != "general.architecture"})
    return f"{changes!r:.300}"


def use(path, rng):
    """Whether the model ran."""
    with suppress(wb.WorkbenchError):
        model = wb.load(path)
        repr(model), model._repr_html_(), model.fingerprint
        with suppress(wb.WorkbenchError):
            wb.footprint(model, pick(rng, ["gpu", "-ngl 1", "experts-cpu", "-ctk q8_0 -ctv q8_0"]), context=300)
        if rng.random() < 0.1:
            with suppress(wb.WorkbenchError):
                repr(wb.plan(model, "2GiB", context=300, machine="h200"))
        with wb.Decoder(model, context=40, batch=8, threads=1, mode=pick(rng, ["replay", "eager"])) as decoder:
            decoder.prefill([1, 2, 3] * 7)
            decoder.restore(decoder.snapshot())
            decoder.step(1)
            with suppress(wb.WorkbenchError):
                decoder.generate("a <s>b", 2)
        return True
    return False


def attempt(seed, folder, names=NAMES):
    name, rng, path = names[seed % len(names)], np.random.default_rng(seed), Path(folder, f"{seed}.gguf")
    done = damage(name, rng, path)
    try:
        with warnings.catch_warnings(action="ignore"):
            return use(path, rng)
    except Exception as error:
        error.add_note(f"seed {seed}, {name}, {done}")
        raise
    finally:
        path.unlink()


if __name__ == "__main__":
    faulthandler.enable()
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(int(sys.argv[1]), int(sys.argv[2])):
            print(number, end="\r", file=sys.stderr)  # the last one shown is the one that crashed or hung
            faulthandler.dump_traceback_later(30, exit=True)
            try:
                outcomes["ran" if attempt(number, scratch, sys.argv[3:] or NAMES) else "refused"] += 1
            except Exception:
                outcomes["other errors"] += 1
                traceback.print_exc(limit=-2, file=sys.stdout)
    print(dict(outcomes))
    sys.exit("other errors" in outcomes)
