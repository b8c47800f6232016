"""Times llama.cpp with its own programs, `llama-bench` and `llama-batched-bench`."""

import dataclasses
import importlib
import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from slantile._architectures import Model

FOUR_BIT_FORMATS = ("Q4_0", "Q4_K_M", "IQ4_XS")
_NAMES = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output"} | {
    f"{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")
}


class Job(NamedTuple):
    """Each sequence gets a prompt. Then, if there are `new` tokens, only those are timed."""

    prompt: int
    new: int = 0
    sequences: int = 1


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise OSError(f"{command[0]} ended with status {done.returncode}: {reason}")
    return done.stdout


@dataclasses.dataclass(frozen=True)
class Variant:
    """One way to run llama.cpp. Which is the fastest depends on the job and on the processor."""

    binaries: Path
    file: Path
    repack: bool
    flash_attention: bool = True

    @property
    def name(self) -> str:
        return self.file.stem + " repack" * self.repack + " fa" * self.flash_attention

    def seconds(self, job: Job, threads: int) -> float:
        """The time of the job, after a warm-up."""
        common = ("-m", self.file, "-t", threads, "-fa", "on" if self.flash_attention else "off")
        if job.sequences > 1:
            output = _run(
                *(self.binaries / "llama-batched-bench", *common, "--output-format", "jsonl"),
                *("-npp", job.prompt, "-ntg", job.new, "-npl", job.sequences),
                *("-c", 256 * -(-(job.prompt + job.new) // 256) * job.sequences),
                "--repack" if self.repack else "--no-repack",
            )
            return float(json.loads(output[output.index("{") :])["t_tg"])
        # A short prompt warms it up, since its own warm-up would repeat a long one.
        sizes = (
            ("-p", 0, "-d", job.prompt) if job.new else ("-p", f"32,{job.prompt}", "--no-warmup")
        )
        output = _run(
            *(self.binaries / "llama-bench", *common, *sizes, "-n", job.new),
            *("--repack", int(self.repack), "-r", 3 if job.new else 1, "-o", "json"),
        )
        return float(np.median(json.loads(output)[-1]["samples_ns"])) / 1e9


def _write_random_gguf(model: Model, path: Path) -> None:
    gguf = importlib.import_module("gguf")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(model.vocabulary)
    writer.add_context_length(model.positions)
    writer.add_block_count(len(model.blocks))
    writer.add_embedding_length(model.hidden)
    writer.add_feed_forward_length(model.blocks[0].sites[-1].inputs)
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.key_heads)
    writer.add_layer_norm_rms_eps(model.eps)
    count = model.vocabulary * model.hidden
    pool = np.resize(np.random.default_rng(0).normal(0, 0.02, 1000003).astype(np.float16), count)
    writer.add_tensor("token_embd.weight", pool.reshape(-1, model.hidden))
    norms = ["output_norm"]
    for index, block in enumerate(model.blocks):
        norms += [f"blk.{index}.attn_norm", f"blk.{index}.ffn_norm"]
        for layer in (layer for site in block.sites for layer in site.layers):
            name = _NAMES[layer.name.rpartition(".")[2]]
            values = pool[index : index + layer.outputs * layer.inputs]
            writer.add_tensor(f"blk.{index}.{name}.weight", values.reshape(layer.shape))
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(model.hidden, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_files(model: Model, binaries: Path, folder: Path) -> Sequence[Path]:
    """Writes random weights in the shapes of a Llama with a tied table, in each 4-bit format."""
    _write_random_gguf(model, whole := folder / "f16.gguf")
    files = [folder / f"{format}.gguf" for format in FOUR_BIT_FORMATS]
    for file in files:
        _run(binaries / "llama-quantize", whole, file, file.stem)
    whole.unlink()
    return files
