"""Opening a page in headless Chromium, from a server on the loopback address."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")


class _CrossOriginIsolatedHandler(SimpleHTTPRequestHandler):
    def end_headers(self):
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()

    def log_message(self, *_):
        pass


def get_page_text(directory, html):
    """Return the content of #text. Fail on a page error or a request to another host."""
    from playwright.sync_api import sync_playwright

    (directory / "page.html").write_text(f'<!doctype html><meta charset="utf-8">{html}')
    handler = partial(_CrossOriginIsolatedHandler, directory=directory)
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    origin = f"http://127.0.0.1:{server.server_port}/"
    errors = []

    def block_request(route):
        errors.append(f"unexpected request to {route.request.url}")
        route.abort()

    try:
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
            page.route(lambda url: not url.startswith((origin, f"blob:{origin}")), block_request)
            page.on("pageerror", lambda error: errors.append(str(error)))
            page.goto(f"{origin}page.html", wait_until="commit")
            for _ in range(600):
                if errors or (text := page.text_content("#text")):
                    break
                page.wait_for_timeout(100)
            assert not errors, errors
            return text
    finally:
        server.shutdown()
