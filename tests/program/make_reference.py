"""Writes tests/data/qwen4exp-sparse.*: a model with an n-gram table and a small budget, and llama.cpp's logits.

    python -m tests.program.make_reference LLAMA_CPP_SOURCE FOLDER_OF_LIBLLAMA

A token that would bring a router or an indexer near a tie is drawn again, so that rounding changes no choice.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import workbench as wb
from workbench.opset import Indexer, Route
from workbench.program import build_program
from workbench.sources import shapes
from workbench.sources.synthetic import write_random_model

from ..support import DATA, nmse, rewrite

SETTINGS = shapes.delta_net(2, 4, 16, 16) | shapes.hyper_connections(3, 32)
SETTINGS |= shapes.sparse_attention(4, 32, 12, 4) | shapes.ngram_table(0, 3, 4, 16, 50)
SETTINGS |= {"full_attention_interval": 2, "expert_shared_feed_forward_length": 32}
SHAPE = shapes.Shape("qwen4exp", 4, 64, 32, 2, 1, 32, 264, 512, 1e3, False, 4, 2, SETTINGS)
TOKENS, MARGIN = 48, 0.05  # the margin is in standard deviations of the scores
BOUNDARIES = (9, 28, 29, 41)  # the positions that hold the token which cuts n-grams

LOGITS = r"""
#include <stdio.h>
#include <stdlib.h>
#include "llama.h"

int main(int count, char **words) {
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(words[1], llama_model_default_params());
    struct llama_context_params settings = llama_context_default_params();
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    settings.n_threads = settings.n_threads_batch = 1;
    struct llama_context *context = llama_init_from_model(model, settings);
    for (int n = 2; n < count; n++) {
        llama_token token = atoi(words[n]);
        if (llama_decode(context, llama_batch_get_one(&token, 1))) return 1;
        fwrite(llama_get_logits_ith(context, -1), 4, llama_vocab_n_tokens(llama_model_get_vocab(model)), stdout);
    }
}
"""


def last_margin(program, tokens):
    """The least margin by which the last token's choices win."""
    arrays, caches, margins = {program.tokens: np.reshape(tokens, (-1, 1))}, {}, []
    for op in program.ops:
        inputs = [arrays[value.base] for value in op.inputs]
        arrays.update(zip(op.outputs, op.reference(inputs, 0, caches), strict=True))
        if isinstance(op, Route | Indexer):
            is_route = isinstance(op, Route)
            scores = np.sort((inputs[1] if is_route else op.scores(inputs, 0, {}))[-1])[::-1]
            if len(scores) > (count := op.routing.used if is_route else op.outputs[0].width):
                margins.append((scores[count - 1] - scores[count]) / (scores.std() + 1e-9))
    return min(margins)


def draw_tokens(program):
    rng, tokens, failures = np.random.default_rng(0), [], 0
    while len(tokens) < TOKENS:
        token = SETTINGS["ple.eos_token_id"] if len(tokens) in BOUNDARIES else int(rng.integers(3, 256))
        if last_margin(program, [*tokens, token]) >= MARGIN:
            tokens.append(token)
        elif (failures := failures + 1) % 5 == 0:
            del tokens[-rng.integers(1, 4) :]
    return np.array(tokens, np.int32)


def write_model(path, folder):
    """Its attention weighs more than a random model's, so that one wrong choice of a pool shows in the logits."""
    write_random_model(plain := Path(folder, "plain.gguf"), "qwen4exp-sparse", SHAPE, "F16")
    model = wb.load(plain)
    outputs = {name: tensor for name, tensor in model.tensors.items() if "attn_output" in name}
    louder = {name: wb.Tensor.from_array(16 * tensor.dequantize(), "F16") for name, tensor in outputs.items()}
    return wb.load(rewrite(model, path, {}, louder))


def main(source, libraries):
    path = DATA / "qwen4exp-sparse.gguf"
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(path, folder)
        tokens = draw_tokens(program := build_program(model))
        widened = {name: wb.Tensor.from_array(tensor.dequantize()) for name, tensor in model.tensors.items()}
        wide, runner = rewrite(model, Path(folder, "wide.gguf"), {}, widened), Path(folder, "logits")
        paths = f"-I{source}/include", f"-I{source}/ggml/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}"
        subprocess.run(["cc", "-w", "-x", "c", "-", *paths, "-lllama", "-o", runner], input=LOGITS.encode(), check=True)
        written = subprocess.run([runner, wide, *map(str, tokens)], capture_output=True, check=True).stdout
    logits = np.frombuffer(written, np.float32).reshape(TOKENS, -1)
    np.savez(path.with_suffix(".npz"), tokens=tokens, logits=logits)
    print(f"the NumPy pass is within an NMSE of {nmse(program.reference(tokens), logits):.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
