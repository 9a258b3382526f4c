"""Opens a page in Chromium, and prints as JSON the value of each line of JavaScript in its input.

The line `screenshot PATH WIDTH SCHEME` saves a picture instead. `problems` holds what the browser
logged, and `requests` every address that the page asked for.
"""

import base64
import json
import os
import subprocess
import sys
import tempfile

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --no-proxy-server --disable-sync
    --disable-background-networking --disable-component-update --remote-debugging-pipe""".split()
FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
FLAGS += ["--no-sandbox"] * (os.geteuid() == 0)


class Browser:
    def __init__(self, profile):
        start = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        command = [*start, *FLAGS, f"--user-data-dir={profile}"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.unread, self.session = b"", {}
        self.seen = {"problems": [], "requests": []}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ["Log", "Network", "Runtime"]:
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while "id" not in (message := self.read()):
            if message["method"] == "Network.requestWillBeSent":
                self.seen["requests"].append(message["params"]["request"]["url"])
            elif message["method"] in ["Log.entryAdded", "Runtime.exceptionThrown"]:
                self.seen["problems"].append(message["params"])
        return message.get("result", message)

    def read(self):
        while b"\0" not in self.unread:
            piece = self.process.stdout.read1()
            assert piece, "Chromium has ended"
            self.unread += piece
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        return reply.get("result", {}).get("value")

    def screenshot(self, path, width, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", features=features)
        screen = {"width": int(width), "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", height=100, **screen)
        height = self.evaluate("document.documentElement.scrollHeight")
        self.call("Emulation.setDeviceMetricsOverride", height=height, **screen)
        with open(path, "wb") as file:
            file.write(base64.b64decode(self.call("Page.captureScreenshot")["data"]))


with tempfile.TemporaryDirectory() as profile:
    browser = Browser(profile)
    browser.call("Page.navigate", url=sys.argv[1])
    for line in map(str.strip, sys.stdin):
        if line.startswith("screenshot "):
            browser.screenshot(*line.split()[1:])
        print(json.dumps(browser.seen.get(line, browser.evaluate(line))), flush=True)
    browser.session = {}
    browser.call("Browser.close")
    browser.process.wait()
