"""ComfyUI's own server, and the whole Flux workflow for it."""

from __future__ import annotations

import contextlib
import hashlib
import http.client
import io
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

import comfyui_models
from device import MIB
from smi import watching_device_memory

T = TypeVar("T")
Workflow = dict[str, dict[str, Any]]

HOST = "127.0.0.1"
MODELS = ("flux", "t5xxl", "clip_l", "flux_vae")
# Only these nodes reach the network. The manager, and a front end from GitHub, are off unless asked for.
OFFLINE = ("--disable-api-nodes", "--disable-all-custom-nodes", "--disable-auto-launch")
SECONDS_BEFORE_HUNG = 300
PAGING = "DynamicVRAM support detected and enabled"
TEXTS = {"first": "a lighthouse in a storm", "second": "a bowl of pears on a blue table"}


def flux_workflow(text: str, seed: int, steps: int = 12, pixels: int = 1024) -> Workflow:
    """ComfyUI skips a node whose inputs it has seen, so only a new text makes all three models run."""
    flux, t5xxl, clip_l, vae = (Path(comfyui_models.describe(name)[0]).name for name in MODELS)
    # With a guidance scale of 1, the negative prompt is not used.
    links = {"model": ["flux", 0], "positive": ["text", 0], "negative": ["text", 0], "latent_image": ["latent", 0]}
    settings = {"seed": seed, "steps": steps, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
    nodes = {
        "encoders": ("DualCLIPLoader", {"clip_name1": clip_l, "clip_name2": t5xxl, "type": "flux"}),
        "text": ("CLIPTextEncode", {"clip": ["encoders", 0], "text": text}),
        "flux": ("UNETLoader", {"unet_name": flux, "weight_dtype": "default"}),
        "latent": ("EmptySD3LatentImage", {"width": pixels, "height": pixels, "batch_size": 1}),
        "sampler": ("KSampler", links | settings),
        "vae": ("VAELoader", {"vae_name": vae}),
        "image": ("VAEDecode", {"samples": ["sampler", 0], "vae": ["vae", 0]}),
        "save": ("SaveImage", {"images": ["image", 0], "filename_prefix": "flux"}),
    }
    return {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in nodes.items()}


def write_models(folder: str | Path, names: Sequence[str] = MODELS) -> None:
    """Another process writes them, so that this one holds no GPU memory."""
    if missing := [name for name in names if not Path(folder, comfyui_models.describe(name)[0]).exists()]:
        subprocess.run([sys.executable, comfyui_models.__file__, str(folder), *missing], check=True)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


class Server:
    """The `main.py` of the checkout that COMFYUI_CHECKOUT names, and a client for it.

    It reads its models from `folder`, and keeps all else in a new folder there. Requests wait for it to start.
    """

    def __init__(
        self,
        folder: str | Path,
        flags: Sequence[str] = (),
        launcher: Sequence[str | Path] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        models = Path(folder).resolve()
        models.mkdir(parents=True, exist_ok=True)
        self.home, self.port = Path(tempfile.mkdtemp(prefix="server-", dir=models)), free_port()
        self.listening = False
        main = Path(os.environ["COMFYUI_CHECKOUT"], "main.py").resolve()
        places = [f"--base-directory={self.home}", f"--models-directory={models}"]
        places += [f"--database-url=sqlite:///{self.home}/comfyui.db", f"--listen={HOST}", f"--port={self.port}"]
        variables = {**(os.environ if environment is None else environment), "HF_HUB_OFFLINE": "1"}
        # Ours come last, so that they override the caller's.
        command = [*launcher, sys.executable, "-u", main, *flags, *OFFLINE, *places]
        with open(self.home / "log", "wb") as log:
            self.process = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def log(self) -> str:
        return (self.home / "log").read_text(errors="replace")

    def failure(self, what: str) -> RuntimeError:
        return RuntimeError(f"{what}. ComfyUI's log ends:\n{self.log()[-4000:]}")

    def wait_for(self, what: str, find: Callable[[], T | None], seconds: float = SECONDS_BEFORE_HUNG) -> T:
        deadline = time.monotonic() + seconds
        while not (found := find()):
            if self.process.poll() is not None:
                raise self.failure(f"ComfyUI ended with status {self.process.returncode} before {what}")
            if time.monotonic() > deadline:
                raise self.failure(f"{seconds} s passed before {what}")
            # Each request takes the interpreter's lock from the thread that samples.
            time.sleep(0.1)
        return found

    def wait_for_start(self) -> None:
        """It goes by the log, because another program may have taken the port."""
        address = f"http://{HOST}:{self.port}"
        self.listening = self.listening or self.wait_for("it listened", lambda: address in self.log())

    def request(self, path: str, body: object = None) -> bytes:
        self.wait_for_start()
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, SECONDS_BEFORE_HUNG)) as connection:
            try:
                connection.request(method, path, data, {"Content-Type": "application/json"})
                response = connection.getresponse()
                answer = response.read()
            except (OSError, http.client.HTTPException) as error:
                raise self.failure(f"{path} failed: {error}") from error
        if response.status != 200:
            raise self.failure(f"{path} answered {response.status}: {answer.decode()}")
        return answer

    def queue(self, workflow: Workflow) -> str:
        return str(json.loads(self.request("/prompt", {"prompt": workflow}))["prompt_id"])

    def history(self, prompt: str) -> Any:
        """Waits for the prompt to end."""
        return self.wait_for("a prompt ended", lambda: json.loads(self.request(f"/history/{prompt}")).get(prompt))

    def events(self, prompt: str) -> dict[str, Any]:
        return dict(self.history(prompt)["status"]["messages"])

    def seconds(self, prompt: str) -> float:
        stamps = [event["timestamp"] for event in self.events(prompt).values()]
        return float(max(stamps) - min(stamps)) / 1e3

    def digest(self, prompt: str) -> str:
        """That of the saved image's pixels. The file holds the workflow too."""
        from PIL import Image

        if "execution_success" not in self.events(prompt):
            raise self.failure("a prompt failed")
        (file,) = self.history(prompt)["outputs"]["save"]["images"]
        pixels = Image.open(io.BytesIO(self.request(f"/view?{urlencode(file)}"))).tobytes()
        if not any(pixels):
            raise self.failure("the image is black, as it is when a value is not finite")
        return hashlib.sha256(pixels).hexdigest()[:12]

    def interrupt_sampling(self, prompt: str, steps: int) -> None:
        """Waits for the progress bar to pass the second step. No earlier prompt may have had this many steps."""
        bar = re.compile(rf" ([2-9]|\d\d+)/{steps} \[")
        self.wait_for("sampling began", lambda: bar.search(self.log()) or self.request(f"/history/{prompt}") != b"{}")
        self.request("/interrupt", {"prompt_id": prompt})

    def unload_models(self) -> None:
        """ComfyUI answers first, and unloads afterwards."""
        self.request("/free", {"unload_models": True})


def run_twice(server: Server) -> dict[str, float | str]:
    """The milliseconds and the digest of each prompt, and the most MiB by which the device's use grew."""
    figures: dict[str, float | str] = {}
    with watching_device_memory() as used:
        for run, text in TEXTS.items():
            prompt = server.queue(flux_workflow(text, 0))
            figures |= {run: server.seconds(prompt) * 1e3, f"{run} digest": server.digest(prompt)}
    # ComfyUI falls back to its older loader if paging does not start, and only its log tells.
    if PAGING not in server.log():
        raise server.failure("paging did not start")
    return figures | {"memory": (max(used) - used[0]) / MIB}
