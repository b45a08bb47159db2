"""The real server on a free loopback port, in a thread."""

import threading
from contextlib import contextmanager

import httpx
import uvicorn

from topk_train.server.app import create_app
from topk_train.server.listener import listen
from topk_train.server.schema import Limits


@contextmanager
def serving(predictor, api_key=None, **limits):
    """Yields a client. The socket listens at once, so early requests just wait."""
    server = uvicorn.Server(uvicorn.Config(create_app(predictor, Limits(**limits), api_key), log_config=None))
    with listen("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(60)
