"""The page on which people try the model."""

import base64
import hashlib
import re
from importlib.resources import files


def load_page() -> tuple[str, dict[str, str]]:
    """The page, and headers that let a browser run its own script and style and nothing else."""
    html = files("topk_train.server").joinpath("page.html").read_text("utf-8")
    policy = [
        "default-src 'none'",
        "connect-src 'self'",
        "img-src data:",
        "form-action 'none'",
        "frame-ancestors 'none'",
    ]
    for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    return html, {"Content-Security-Policy": "; ".join(policy)}
