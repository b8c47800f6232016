"""`slantile serve`: answers OpenAI's API with a model."""

import argparse
import hashlib
import importlib.util
import ipaddress
import json
import os
import signal
import socket
import sys
from pathlib import Path
from typing import Any

import slantile as st
from slantile import _folders
from slantile._ascend import DESCRIPTION
from slantile._checkpoint import MANIFEST
from slantile._files import sha256
from slantile._tensors import TensorFiles
from slantile.cli import common, model_common

_KEY = "SLANTILE_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_common.add_model(parser, "a model, quantised or not")
    parser.add_argument(
        "--host", default="127.0.0.1", help=f"default: 127.0.0.1; beyond loopback, set {_KEY}"
    )
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    parser.add_argument(
        "--no-api-key", action="store_true", help="listen beyond loopback without a key"
    )
    parser.add_argument("--name", help="the model's name in the API (default: MODEL)")
    common.add_dtype(parser, "--dtype", "the type of the activations and the cache")
    parser.add_argument(
        "--cache-mib",
        type=common.size,
        metavar="N",
        help="memory for all caches (default: a quarter of what the weights leave)",
    )
    parser.add_argument(
        "--queue",
        type=common.size,
        default=256,
        metavar="N",
        help="the most replies that are being written or wait (default: 256)",
    )
    common.add_json(parser)


def _memory() -> int:
    """The machine's memory, or less if a control group limits this process."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else ():
        own = Path(line.split(":", 2)[2].lstrip("/"))
        for group in (own, *own.parents):
            for name in (group / "memory.max", "memory" / group / "memory.limit_in_bytes"):
                path = "/sys/fs/cgroup" / name
                if path.exists() and (text := path.read_text().strip()).isdecimal():
                    limits.append(int(text))
    return min(limits)


def _tensors(model: Any) -> TensorFiles:
    """Loading has verified the checksums already."""
    return _folders.open_reader(model.folder, checked=slice(0)).tensors


def fingerprint(model: Any) -> str:
    """Names all that fixes a reply's bits: the release, the type, the family and the files."""
    folder = model.folder
    names = {*_folders.support_files(folder), MANIFEST, DESCRIPTION}
    files = {folder / name for name in names} | set(_tensors(model).files.values())
    digests = sorted(sha256(path) for path in files if path.exists())
    family = "amx" if st.info()["isa"] == "amx" and str(model.dtype) == "bfloat16" else "fma"
    digest = hashlib.sha256("".join(digests).encode()).hexdigest()
    return f"slantile-{st.__version__}-{model.dtype}-{family}-{digest[:16]}"


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    if not 0 <= port < 2**16:
        raise ValueError(f"--port is {port}; expected 0 to 65535")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise ValueError(f"--host is {host!r}, which is no address: {error}") from None
    return family, address


def run(args: argparse.Namespace) -> int:
    for package in ("starlette", "uvicorn"):
        if importlib.util.find_spec(package) is None:
            raise ValueError(f"this needs the package {package}: pip install 'slantile[serve]'")
    from slantile import llm
    from slantile.server.app import Server

    family, address = _resolve(args.host, args.port)
    key, is_loopback = os.environ.get(_KEY), ipaddress.ip_address(address[0]).is_loopback
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise ValueError(f"{_KEY} is empty, or has characters that a header cannot hold")
    if key is None and not is_loopback and not args.no_api_key:
        raise ValueError(
            f"other machines can reach {args.host}: set {_KEY} to a secret, or pass --no-api-key"
        )
    # Uvicorn shuts down at SIGTERM, and then passes the signal on to this handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with socket.create_server(address, family=family, backlog=1024) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        model = model_common.load(args.model, None, args.dtype)
        spare = _memory() * model_common.hosts - _tensors(model).nbytes()
        budget = args.cache_mib * 2**20 if args.cache_mib else max(spare // 4, 2**26)
        session = llm.Session(model, cache_bytes=budget)
        if session.limits.longest < 2:
            raise ValueError(
                f"--cache-mib is {args.cache_mib}, which holds no prompt of this model"
            )
        host = f"[{address[0]}]" if family == socket.AF_INET6 else address[0]
        about = {
            "url": f"http://{host}:{listener.getsockname()[1]}/v1",
            "name": args.name or args.model,
            "fingerprint": fingerprint(model),
            "longest": session.limits.longest,
        }
        server = Server(
            session,
            name=about["name"],
            fingerprint=about["fingerprint"],
            queue=args.queue,
            api_key=key,
            is_loopback=is_loopback,
        )
        line = "serving {name} at {url}, with up to {longest} tokens a sequence".format(**about)
        print(json.dumps(about) if args.json else line, flush=True)
        server.run([listener])
    return 0
