"""The real server on a free loopback port, in a thread."""

import threading
from contextlib import contextmanager

import httpx

from topk_train.server.http_server import HttpServer, Settings
from topk_train.server.listener import listen
from topk_train.server.schema import Limits


@contextmanager
def running(server):
    """Yields a client. The socket listens at once, so early requests just wait."""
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


def serving(predictor, api_key=None, access_log_file=None, **limits):
    return running(HttpServer(predictor, Settings(Limits(**limits), api_key, access_log_file=access_log_file)))
