"""Builds a `tokenizers.Tokenizer` from a model's folder, by transformers' rules."""

from pathlib import Path
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from slantile._files import first_bytes, read_json_object
from slantile._text import check_memory

_LOADING_BYTES = 16  # for each byte of the file
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_END = "<|endoftext|>"
# The special tokens that each of transformers' classes has, unless the folder names others.
_DEFAULT_TOKENS = {
    "Llama": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "GPT2": {"unk_token": _END, "bos_token": _END, "eos_token": _END},
    "Qwen2": {"unk_token": _END, "eos_token": _END, "pad_token": _END},
}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_optional(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.exists() else {}


def read_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with what older folders keep in files of their own."""
    settings = read_optional(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= read_optional(folder / "special_tokens_map.json")
    if isinstance(settings.get("extra_special_tokens"), dict):
        settings |= settings.pop("extra_special_tokens")
    return settings


def _content(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _added(token: Any, **flags: bool) -> AddedToken:
    given = {flag: token[flag] for flag in _FLAGS if isinstance(token, dict) and flag in token}
    return AddedToken(_content(token), **given | flags)


def _from_sentencepiece(path: Path) -> Tokenizer:
    try:
        from sentencepiece import sentencepiece_model_pb2
    except ImportError:
        raise ValueError(
            f"{path} is the only tokenizer, and reading it needs two packages: "
            "pip install sentencepiece protobuf"
        ) from None
    proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE:
        raise ValueError("it is no BPE model; save it as tokenizer.json with transformers")
    ids = {entry.piece: index for index, entry in enumerate(proto.pieces)}
    # SentencePiece stores no merges. Any two pieces that spell a third merge, in that one's order.
    merges = []
    for piece in ids:
        halves = ((piece[:cut], piece[cut:]) for cut in range(1, len(piece)))
        merges += [(left, right) for left, right in halves if left in ids and right in ids]
    result = Tokenizer(models.BPE(ids, merges, fuse_unk=True, byte_fallback=True))
    result.add_tokens(
        [
            AddedToken(entry.piece, normalized=False, special=entry.type == entry.CONTROL)
            for entry in proto.pieces
            if entry.type in (entry.CONTROL, entry.USER_DEFINED)
        ]
    )
    return result


def _read(folder: Path, model_type: object, settings: dict[str, Any]) -> tuple[Tokenizer, str]:
    """The vocabulary, and the class whose way of splitting text replaces the file's, if any."""
    named = str(settings.get("tokenizer_class")).removesuffix("Fast").removesuffix("Tokenizer")
    if model_type == "qwen2" or (named == "None" and model_type in ("qwen3", "qwen3_moe")):
        named = "Qwen2"
    if (path := folder / "tokenizer.json").exists():
        first_bytes(path)
        result = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        as_written = (
            model_type in ("granite", "granitemoe", "mistral", "mixtral")
            or named not in _DEFAULT_TOKENS
            or (named == "Llama" and isinstance(result.decoder, decoders.ByteLevel))
        )
        return result, "" if as_written else named
    if (path := folder / "tokenizer.model").exists():
        first_bytes(path)
        return _from_sentencepiece(path), "Llama"
    lines = (folder / "merges.txt").read_text(encoding="utf-8-sig").split("\n")
    pairs = (line.split(" ") for line in lines if line and not line.startswith("#version"))
    merges = [(left, right) for left, right in pairs]
    vocabulary = read_json_object(folder / "vocab.json")
    return Tokenizer(models.BPE(vocabulary, merges)), "Qwen2" if named == "Qwen2" else "GPT2"


def _set_splitting(tokenizer: Tokenizer, family: str, settings: dict[str, Any]) -> None:
    space = settings.get("add_prefix_space")
    tokenizer.normalizer = normalizers.NFC() if family == "Qwen2" else None
    tokenizer.decoder = decoders.ByteLevel()
    if family == "GPT2":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(space))
    elif family == "Qwen2":
        words = pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(space), use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    else:
        where = "never" if space is False else "always" if settings.get("legacy") else "first"
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=where, split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        strip = [] if space is False else [decoders.Strip(" ", left=1)]
        tokenizer.decoder = decoders.Sequence(steps + strip)


def _add_tokens(
    tokenizer: Tokenizer, folder: Path, named: dict[str, Any], settings: dict[str, Any]
) -> None:
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    special = {_content(token): token for token in (*named.values(), *extra)}
    listed = {
        int(index): _added(token)
        for index, token in settings.get("added_tokens_decoder", {}).items()
    }
    if "added_tokens_decoder" not in settings:
        for text, index in read_optional(folder / "added_tokens.json").items():
            listed[index] = _added(text, special=text in special, normalized=text not in special)
        listed |= tokenizer.get_added_tokens_decoder()
    for token in listed.values():
        if token.content in map(_content, named.values()):
            token.special = True
    tokenizer.add_tokens([listed[index] for index in sorted(listed)])
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens(
        [_added(token, special=True) for text, token in special.items() if text not in known]
    )


def _set_ends(tokenizer: Tokenizer, named: dict[str, str], settings: dict[str, Any]) -> None:
    """Only tokenizer.json says itself which tokens go around a text."""
    ends = {
        end: tokenizer.token_to_id(named[f"{end}_token"])
        for end in ("bos", "eos")
        if settings.get(f"add_{end}_token") and f"{end}_token" in named
    }
    order = [part for part in ("bos", "$A", "eos") if part in ends or part == "$A"]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=order, special_tokens=list(ends.items())
    )


def build(
    folder: Path, model_type: object, settings: dict[str, Any]
) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and the text of each special token that has a name, such as `eos_token`."""
    files = ("tokenizer.json", "tokenizer.model", "vocab.json")
    path = next((folder / name for name in files if (folder / name).exists()), None)
    if path is None:
        raise ValueError(f"{folder} has no tokenizer; expected tokenizer.json")
    check_memory(_LOADING_BYTES * path.stat().st_size)
    try:
        tokenizer, family = _read(folder, model_type, settings)
        if family:
            _set_splitting(tokenizer, family, settings)
        named = {
            name: token
            for name, token in (_DEFAULT_TOKENS.get(family, {}) | settings).items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        _add_tokens(tokenizer, folder, named, settings)
        texts = {name: _content(token) for name, token in named.items()}
        if path.name != "tokenizer.json":
            _set_ends(tokenizer, texts, settings)
    except (OSError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The tokenizers library raises plain Exceptions, or panics.
        raise ValueError(f"the tokenizer {path} cannot be read: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer, texts
