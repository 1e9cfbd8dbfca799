"""Chats with a hybrid or recurrent model. Conversations are named, and outlive this program."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
from pathlib import Path

import recurd


def parse_arguments() -> argparse.Namespace:
    state_home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    parser = argparse.ArgumentParser(prog="python -m recurd.chat", description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    add("--name", default="default", help="the conversation to resume or begin (default)")
    add("--system", help="a system prompt for new conversations")
    add("--url", help="a daemon to use; otherwise the usual one if it runs, or else a private one")
    add(
        "--state-dir",
        type=Path,
        help=f"start a private daemon on this folder ({state_home}/recurd/chat)",
    )
    add("--device-memory", default="2G", help="for the private daemon (2G)")
    add("--device", help="for the model: cpu or cuda:N (a GPU if there is one)")
    add(
        "--dtype",
        choices=("float32", "float16", "bfloat16"),
        help="(bfloat16 on a GPU, else float32)",
    )
    add("--max-new-tokens", type=int, default=2048, help="in one reply (2048)")
    add("--temperature", type=float, help="0 is greedy (the model's own settings)")
    parser.set_defaults(default_state_dir=state_home / "recurd/chat")
    arguments = parser.parse_args()
    if arguments.max_new_tokens < 1 or not (arguments.temperature or 0) >= 0:
        parser.error("--max-new-tokens must be at least 1, and --temperature at least 0")
    if arguments.url and arguments.state_dir:
        parser.error("give --url or --state-dir, but not both")
    return arguments


def reach_daemon(arguments: argparse.Namespace, device: str) -> recurd.Client:
    if not arguments.state_dir:
        try:
            return recurd.connect(arguments.url, timeout=None if arguments.url else 30)
        except recurd.UnavailableError:
            if arguments.url or os.environ.get("RECURD_URL"):
                raise
    folder = (arguments.state_dir or arguments.default_state_dir).expanduser()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return recurd.serve(state_dir=folder, device=device, device_memory=arguments.device_memory)


def chat(arguments: argparse.Namespace) -> None:
    # These take seconds to import, which --help need not wait for.
    import torch
    import transformers

    from recurd.chat._terminal import Terminal, note

    device = arguments.device or ("cuda:0" if torch.cuda.is_available() else "cpu")
    dtype = getattr(torch, arguments.dtype or ("float32" if device == "cpu" else "bfloat16"))
    folder = Path(arguments.model).expanduser()
    source = str(folder.resolve()) if folder.is_dir() else arguments.model
    with reach_daemon(arguments, device) as client:
        client.timeout = None  # saving a long conversation may take a while
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
        with recurd.transformers.use(torch.nn.Module.to(model, device), client) as engine:
            daemon = "a private daemon" if client.daemon else f"the daemon at {client.url}"
            note(f"{engine.model.name} on {device}, with {daemon}, {engine.path}; /help for help")
            Terminal(engine, tokenizer, arguments).run()


def main() -> int:
    arguments = parse_arguments()
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - it gives input() editing and a history
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))  # so that a private daemon is stopped
    try:
        chat(arguments)
    except ModuleNotFoundError as error:
        sys.exit(f"recurd.chat needs {error.name}: pip install 'recurd[transformers]'")
    except (recurd.Error, OSError, ValueError) as error:
        sys.exit(f"recurd.chat: {error}")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
