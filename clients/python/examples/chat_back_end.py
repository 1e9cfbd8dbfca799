"""A chat back end with several worker processes, any of which can take any conversation's turn.

    python chat_back_end.py MODEL --workers 4 --port 8000
    curl -N -d 'Hello' localhost:8000/chat-17

It has no database, lock or reconnect loop: a conversation's messages are saved with its state, and
`turn` does the rest. It has no access control either, and so listens on loopback only.
"""

import argparse
import json
import os
import signal
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import torch
import transformers

import recurd
from recurd.transformers import Engine


def answer(
    engine: Engine, tokenizer: Any, id: str, text: str, most: int, send: Callable[[str], None]
) -> None:
    messages: list[dict[str, str]] = []
    tokens: list[int] = []
    sent = 0

    def prompt(saved: dict[str, Any]) -> Any:
        messages.extend(
            [*json.loads(saved.get("messages", "[]")), {"role": "user", "content": text}]
        )
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def stream(token: int) -> None:
        nonlocal sent
        tokens.append(token)
        reply = tokenizer.decode(tokens, skip_special_tokens=True)
        reply = reply.rstrip("\N{REPLACEMENT CHARACTER}")  # the rest of a character is to come
        send(reply[sent:])
        sent = max(sent, len(reply))

    def attachments(reply: list[int]) -> dict[str, bytes]:
        content = tokenizer.decode(reply, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": content})
        return {"messages": json.dumps(messages).encode()}

    engine.turn(id, prompt, most, on_token=stream, attachments=attachments)


class Server(HTTPServer):
    engine: Engine
    tokenizer: Any
    max_new_tokens: int


class Handler(BaseHTTPRequestHandler):
    """The reply is chunked, and its last chunk is sent once the turn has been saved."""

    protocol_version = "HTTP/1.1"
    server: Server

    def do_POST(self) -> None:
        self.close_connection, self.has_begun = True, False
        server = self.server
        try:
            text = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            id = f"back-end{self.path}"
            answer(server.engine, server.tokenizer, id, text, server.max_new_tokens, self.send)
            self.wfile.write(b"0\r\n\r\n")
        except recurd.ConflictError as error:
            self.refuse(HTTPStatus.CONFLICT, error)
        except ValueError as error:
            self.refuse(HTTPStatus.BAD_REQUEST, error)
        except recurd.Error as error:
            self.refuse(HTTPStatus.SERVICE_UNAVAILABLE, error)
        except ConnectionError:
            self.log_message("the caller hung up, and its conversation is as it was")

    def send(self, text: str) -> None:
        if not self.has_begun:
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            self.has_begun = True
        if data := text.encode():
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def refuse(self, status: HTTPStatus, error: Exception) -> None:
        self.log_error("%s", error)
        if not self.has_begun:
            self.send_error(status, explain=str(error))


def work(server: Server, arguments: argparse.Namespace) -> None:
    """Each worker loads the model and connects by itself, after the fork."""
    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    client = recurd.connect(arguments.url)
    server.engine = recurd.transformers.use(torch.nn.Module.to(model, device), client)
    server.tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    server.max_new_tokens = arguments.max_new_tokens
    print(f"worker {os.getpid()} is ready", flush=True)
    server.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--url", help="of a daemon with a --state-dir (the usual one)")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--device", help="(a GPU if there is one)")
    parser.add_argument("--max-new-tokens", type=int, default=512)
    arguments = parser.parse_args()

    server = Server(("127.0.0.1", arguments.port), Handler)
    server.socket.setblocking(False)  # all workers wake for a connection, and one of them gets it
    print(f"listening on port {server.server_port}", flush=True)
    workers = []
    for _ in range(arguments.workers):
        if (pid := os.fork()) == 0:
            return work(server, arguments)
        workers.append(pid)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while workers:
            workers.remove(os.wait()[0])
    except KeyboardInterrupt:
        for pid in workers:
            os.kill(pid, signal.SIGTERM)


if __name__ == "__main__":
    main()
