"""Measures accuracy against size, for slantile's checkpoints and llama.cpp's files of one model.

Every model is compared with the original in float32, by the code of `slantile eval` and on its
tokens. The figures are kept in WORK/results.json, so a later run measures only what is new, and the
plot has a panel for each model so far.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

import slantile as st
from slantile import _folders, llm
from slantile._checkpoint import read_manifest
from slantile._files import replacing, sha256
from slantile._model_settings import Settings
from slantile._text import read_text
from slantile.llm import evaluation
from slantile.llm.tokenizer import Tokenizer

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
    parser.add_argument("--samples", type=int, default=8)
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
    work = args.work / Path(args.model).name
    work.mkdir(exist_ok=True)
    convert = (sys.executable, args.source / "convert_hf_to_gguf.py", original)
    whole = made(work / "whole.gguf", *convert, "--outtype", "auto", "--outfile", ...)
    threads = st.get_num_threads()
    collect = (args.binaries / "llama-imatrix", "-m", whole, "-f", args.imatrix_text, "--no-ppl")
    matrix = made(work / "imatrix.gguf", *collect, "-t", threads, "-o", ...)
    quantize = (args.binaries / "llama-quantize", "--imatrix", matrix, whole)
    return made(work / f"{format}.gguf", *quantize, ..., format, threads)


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
        about = read_manifest(folder)["about"]
        label = f"slantile {about['scheme']}"
        if about.get("bits", Settings.bits) != Settings.bits:
            label += f", {about['bits']:g} bits"
        if label in predictors:
            raise ValueError(f"{folder} is a second checkpoint of the scheme in {label!r}")
        predictors[label] = evaluation.predictor(llm.load(folder).decoder)
        sizes[label] = _folders.open_reader(folder).tensors.nbytes()
    if not predictors:
        return {}
    predictors["original"] = evaluation.predictor(llm.load(original, "float32").decoder)
    rows = evaluation.compare(predictors, tokens, "original")
    for label, size in sizes.items():
        ratio = rows[label]["perplexity"] / rows["original"]["perplexity"]
        rows[label] |= {"tensor_bytes": size, "perplexity_ratio": ratio}
    return {label: rows[label] for label in sizes}


def draw_model(axes: Axes, title: str, rows: Rows) -> None:
    sizes = [row["tensor_bytes"] / 2**20 for row in rows.values()]
    # A narrower range would make a small difference in size look large.
    limits = (0.8 * min(sizes), 1.2 * max(sizes))
    axes.set(yscale="log", title=title, xlabel="size of the tensors, MiB", xlim=limits)
    for engine, colour in COLOURS.items():
        points = {
            label.removeprefix(engine): (row["tensor_bytes"] / 2**20, row["kl_divergence"])
            for label, row in rows.items()
            if label.startswith(engine)
        }
        if points:
            axes.scatter(*zip(*points.values(), strict=True), color=colour, label=engine)
        for name, point in points.items():
            offset = (-14, -12) if name.strip() == "w4a4" else (3, -3)  # mxfp4 lies beside it
            axes.annotate(name, point, offset, textcoords="offset points", fontsize=8)


def draw(path: Path, results: dict[str, Any]) -> None:
    figure = Figure(figsize=(1 + 3.4 * len(results), 4), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (model, result) in zip(panels, results.items(), strict=True):
        draw_model(axes, Path(model).name, result["rows"])
    panels[0].set_ylabel("mean KL divergence from float32 (lower is better)")
    panels[0].legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    args = parse_arguments()
    original = _folders.locate(args.model)
    tokenizer, content = Tokenizer(original), read_text(args.text)
    tokens = evaluation.sequences(content, args.text, tokenizer, args.samples, args.length)

    args.work.mkdir(parents=True, exist_ok=True)
    path = args.work / "results.json"
    job = {"text": sha256(args.text), "shape": [len(tokens), len(tokens[0])]}
    results: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}
    result = results.setdefault(args.model, job | {"rows": {}})
    if any(result[key] != value for key, value in job.items()):
        sys.exit(f"{path} has this model's figures on other tokens; name another --work")
    result["rows"] |= measure(args, original, tokens, result["rows"])
    with replacing(path) as draft:
        draft.write_text(json.dumps(results, indent=1))

    print("| Format | MiB | KL | Same top token | Perplexity ratio |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for label, row in result["rows"].items():
        print(
            f"| {label} | {row['tensor_bytes'] / 2**20:.1f} | {row['kl_divergence']:.4f} "
            f"| {row['same_top_token']:.1%} | {row['perplexity_ratio']:.3f} |"
        )
    if args.plot:
        draw(args.plot, results)


if __name__ == "__main__":
    main()
