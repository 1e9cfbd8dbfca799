"""`vllm serve` on the loopback interface, with the options of the other engines in the tests."""

import json
import multiprocessing
import os
import signal
import socket
import sys
import time

import engines
import openai
from operating import fetch
from vllm_settings import OPTIONS

MODEL = "tiny"


def _serve(words):
    os.setsid()  # a kill then reaches the engine's process too
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", "serve", *words]
    main()


def _flags(options):
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            yield flag
        else:
            yield from (flag, json.dumps(value) if isinstance(value, dict) else str(value))


class Server:
    def __init__(self, folder, **options):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        own = {"host": "127.0.0.1", "port": self.port, "served_model_name": MODEL}
        options = OPTIONS | own | {"enable_prompt_tokens_details": True} | options
        self._process = multiprocessing.get_context("forkserver").Process(
            target=_serve, args=([str(folder), *_flags(options)],)
        )
        self._process.start()
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1", api_key="unused", max_retries=0
        )

    def metrics(self):
        """By the sample's name, with any labels of recurd's after it."""
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(fetch(self.port, "/metrics")[1])
        return {
            " ".join([x.name, *filter(None, map(x.labels.get, ("operation", "outcome")))]): x.value
            for family in families
            for x in family.samples
        }

    def __enter__(self):
        while self._process.is_alive():
            try:
                if fetch(self.port, "/health")[0] == 200:
                    return self
            except OSError:
                time.sleep(0.2)
        raise engines.EngineError("vllm serve did not start")

    def __exit__(self, *exception):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()
