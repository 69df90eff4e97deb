"""A request to a llama-server on this machine."""

import json
import time
import urllib.error
import urllib.request

direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def complete(address: str, ask: dict) -> dict:
    while True:
        try:
            with direct.open(f"http://{address}/completion", json.dumps(ask).encode()) as answer:
                return json.load(answer)
        except urllib.error.HTTPError as error:
            if error.code != 503:  # the model is still loading
                raise
            time.sleep(0.1)
