"""Measures accuracy against size, for slantile's checkpoints and llama.cpp's files of one model.

Every model is compared with the original in float32, by the code of `slantile eval` and on its
tokens. The figures are kept in WORK/results.json, so a later run measures only what is new.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import slantile as st
from slantile import _folders, llm
from slantile._checkpoint import read_manifest
from slantile._files import sha256
from slantile._text import read_text
from slantile.llm import evaluation
from slantile.llm.tokenizer import Tokenizer
from slantile.models import checkpoint

FORMATS = ("Q4_0", "IQ4_NL", "IQ4_XS", "Q4_K_S", "Q8_0")
COLOURS = {"slantile": "#0b6bcb", "llama.cpp": "#6b7480"}

Rows = dict[str, dict[str, float]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the original: a folder, or OWNER/NAME on the hub")
    parser.add_argument("checkpoints", type=Path, nargs="*", help="from `slantile quantize`")
    parser.add_argument("--text", type=Path, required=True, help="the text to measure on")
    parser.add_argument("--work", type=Path, required=True, help="a folder for files and results")
    parser.add_argument("--source", type=Path, help="llama.cpp's source, for its converter")
    parser.add_argument("--binaries", type=Path, help="with llama-imatrix and llama-quantize")
    parser.add_argument("--imatrix-text", type=Path, help="other text, for the importance matrix")
    parser.add_argument("--formats", nargs="*", default=FORMATS, help="llama.cpp's")
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--plot", type=Path, help="the picture to write")
    args = parser.parse_args()
    if args.formats and not (args.source and args.binaries and args.imatrix_text):
        parser.error("llama.cpp's formats need --source, --binaries and --imatrix-text")
    return args


def made(path: Path, *command: object) -> Path:
    """Runs `command` unless `path` exists. In the command, `...` stands for the output."""
    if not path.exists():
        draft = path.with_name(f"draft-{path.name}")
        words = [str(draft if word is ... else word) for word in command]
        subprocess.run(words, check=True, stdout=sys.stderr)
        draft.rename(path)
    return path


def gguf_file(args: argparse.Namespace, original: Path, format: str) -> Path:
    convert = (sys.executable, args.source / "convert_hf_to_gguf.py", original)
    whole = made(args.work / "f32.gguf", *convert, "--outtype", "f32", "--outfile", ...)
    threads = st.get_num_threads()
    collect = (args.binaries / "llama-imatrix", "-m", whole, "-f", args.imatrix_text, "--no-ppl")
    matrix = made(args.work / "imatrix.gguf", *collect, "-t", threads, "-o", ...)
    quantize = (args.binaries / "llama-quantize", "--imatrix", matrix, whole)
    return made(args.work / f"{format}.gguf", *quantize, ..., format, threads)


def gguf_predictor(path: Path, length: int) -> tuple[evaluation.Predictor, int]:
    """Returns the size of the file's tensors too."""
    import llama_cpp

    threads = {"n_threads": st.get_num_threads(), "n_threads_batch": st.get_num_threads()}
    model = llama_cpp.Llama(str(path), n_ctx=length, logits_all=True, verbose=False, **threads)

    def logits(ids: list[int]) -> Iterator[Any]:
        model.reset()
        model.eval(ids)
        for start in range(0, len(ids), evaluation.TOKENS_PER_STEP):
            yield model.scores[start : min(start + evaluation.TOKENS_PER_STEP, len(ids))]

    return logits, llama_cpp.llama_model_size(model.model)


def measure(args: argparse.Namespace, original: Path, tokens: list[list[int]], known: Rows) -> Rows:
    """The figures of the checkpoints, and of those of llama.cpp's formats that are not `known`."""
    predictors, sizes = {}, {}
    for format in args.formats:
        if (label := f"llama.cpp {format}") not in known:
            path = gguf_file(args, original, format)
            predictors[label], sizes[label] = gguf_predictor(path, args.length)
    for folder in args.checkpoints:
        label = f"slantile {read_manifest(folder)['about']['scheme']}"
        if label in predictors:
            raise ValueError(f"{folder} is a second checkpoint of the scheme in {label!r}")
        predictors[label] = evaluation.predictor(llm.load(folder).decoder)
        sizes[label] = _folders.open_reader(folder).tensors.nbytes()
    if not predictors:
        return {}
    predictors["original"] = evaluation.predictor(llm.load(original, "float32").decoder)
    rows = evaluation.compare(predictors, tokens, "original")
    return {label: rows[label] | {"tensor_bytes": size} for label, size in sizes.items()}


def draw(path: Path, title: str, rows: Rows) -> None:
    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    axes = figure.add_subplot(yscale="log", title=title, xlabel="size of the tensors, MiB")
    for engine, colour in COLOURS.items():
        points = {
            label.removeprefix(engine): (row["tensor_bytes"] / 2**20, row["kl_divergence"])
            for label, row in rows.items()
            if label.startswith(engine)
        }
        if points:
            axes.scatter(*zip(*points.values(), strict=True), color=colour, label=engine)
        for name, point in points.items():
            axes.annotate(name, point, (3, -3), textcoords="offset points", fontsize=8)
    axes.set(ylabel="mean KL divergence from float32 (lower is better)", xmargin=0.12)
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    args = parse_arguments()
    original = _folders.locate(args.model)
    tokenizer, content = Tokenizer(original), read_text(args.text)
    tokens = evaluation.sequences(content, args.text, tokenizer, args.samples, args.length)

    args.work.mkdir(parents=True, exist_ok=True)
    path = args.work / "results.json"
    job = {"model": args.model, "text": sha256(args.text), "shape": [len(tokens), len(tokens[0])]}
    results: dict[str, Any] = json.loads(path.read_text()) if path.exists() else job | {"rows": {}}
    if any(results[key] != value for key, value in job.items()):
        sys.exit(f"{path} is of another model or other tokens; name another --work")
    rows = results["rows"]
    rows |= measure(args, original, tokens, rows)
    checkpoint.write_json(path, results)

    print("| Format | MiB | KL | Same top token |\n| --- | ---: | ---: | ---: |")
    for label, row in rows.items():
        size, divergence = row["tensor_bytes"] / 2**20, row["kl_divergence"]
        print(f"| {label} | {size:.1f} | {divergence:.4f} | {row['same_top_token']:.1%} |")
    if args.plot:
        draw(args.plot, Path(args.model).name, rows)


if __name__ == "__main__":
    main()
