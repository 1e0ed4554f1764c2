"""The fakes of fake_servers.py with keys, adapters and sleep. Tensors reach them for real, also over gloo.

`serve` runs one as the program that `launch` starts.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from fake_servers import ORIGIN, FakeSGLang, FakeVLLM

from tailrace.engines.servers.inside.tailrace_vllm import Extension, join


def read(folder):
    from safetensors.torch import load_file

    return {
        name: one.clone()
        for path in Path(folder).glob("*.safetensors")
        for name, one in load_file(path).items()
    }


class Holding:
    """`tensors` are the last that it loaded. `log` has the calls that change it, in order."""

    def hold(self, origin, lora_rank, gpu):
        self.origin, self.lora_rank, self.device_type = str(origin), lora_rank, "cuda" if gpu else "cpu"
        self.tensors, self.adapters, self.log, self.asleep, self.sleeps = {}, {}, [], 0, False

    def take(self, tensors):
        assert self.paused and not self.asleep
        self.tensors.update(tensors)

    def control(self, path, body):
        self.log += [path] * (body is not None and "abort" not in path)
        try:
            match path.removeprefix("/v1"):
                case "/load_lora_adapter" if (
                    body["lora_name"] in self.adapters or self.fault == "bad_adapter"
                ):
                    return 400, {"error": {"message": "the adapter cannot be used"}}
                case "/load_lora_adapter":
                    assert json.loads(Path(body["lora_path"], "adapter_config.json").read_text())["r"]
                    self.adapters[body["lora_name"]] = read(body["lora_path"])
                    return 200, {}
                case "/unload_lora_adapter":
                    return (404 if self.adapters.pop(body["lora_name"], None) is None else 200), {}
            return self.route(path, body) or super().control(path, body)
        except RuntimeError as error:  # gloo's
            return 500, {"error": {"message": str(error)}}


class Worker(Extension):
    rank, device = 0, type("Device", (), {"type": "other"})

    def __init__(self, server):
        self.server = server

    def reload_weights(self, weights_iterator=None, weights_path=None):
        for name, tensor in weights_iterator or read(weights_path).items():
            self.server.take({name: tensor})


class UpdatableVLLM(Holding, FakeVLLM):
    def __init__(self, origin=ORIGIN, *, lora_rank=8, gpu=False, extended=True, **options):
        super().__init__(**options)
        self.hold(origin, lora_rank, gpu)
        self.extended, self.worker = extended, Worker(self)

    @property
    def asked_adapter(self):
        return self.adapters.get(self.latest["model"])

    def route(self, path, body):
        match path:
            case "/v1/models":
                return 200, {"data": [{"id": "fake", "root": self.origin, "max_model_len": self.context}]}
            case "/server_info":
                config = FakeVLLM.control(self, path, body)[1]["vllm_config"]
                config["parallel_config"]["worker_extension_cls"] = "tailrace_vllm.Extension" * self.extended
                config["device_config"] = {"device_type": self.device_type}
                config["model_config"] = {"enable_sleep_mode": self.sleeps}
                config["lora_config"] = {"max_lora_rank": self.lora_rank} if self.lora_rank else None
                return 200, {"vllm_config": config}
            case "/metrics" if self.asleep == 2:
                return 200, b'vllm:engine_sleep_state{engine="0",sleep_state="discard_all"} 1.0\n'
            case "/collective_rpc":
                return 200, {"results": [getattr(self.worker, body["method"])(**body["kwargs"])]}
            case "/is_sleeping":
                return 200, {"is_sleeping": bool(self.asleep or self.paused)}
            case "/sleep" | "/wake_up":
                self.asleep = self.paused = path == "/sleep"
                return 200, b""


class UpdatableSGLang(Holding, FakeSGLang):
    def __init__(self, origin=ORIGIN, *, lora_rank=8, gpu=False, admin_key=None, **options):
        super().__init__(**options)
        self.hold(origin, lora_rank, gpu)
        self.admin_key, self.version, self.session, self.groups = admin_key, "default", False, {}

    @property
    def asked_adapter(self):
        return self.adapters.get(self.latest.get("lora_path"))

    def key_for(self, path):
        return self.key if path in ("/generate", "/health", "/model_info", "/server_info") else self.admin_key

    def route(self, path, body):
        match path:
            case "/model_info":
                return 200, {"model_path": self.origin, "weight_version": self.version}
            case "/server_info":
                return 200, FakeSGLang.control(self, path, body)[1] | {
                    "version": "1.0.1",
                    "device": self.device_type,
                    "enable_lora": bool(self.lora_rank),
                    "max_lora_rank": self.lora_rank,
                    "enable_memory_saver": self.sleeps,
                    "enable_weights_cpu_backup": self.sleeps,
                }
            case "/update_weights_from_disk":
                self.take(read(body["model_path"]))
                self.version = body["weight_version"]
            case "/update_weight_version":
                self.version = body["new_version"]
            case "/begin_weight_update" | "/end_weight_update":
                if self.session == (wanted := "begin" in path):
                    return 400, {"message": "a session is open" if wanted else "no session is open"}
                self.session = wanted
            case "/init_weights_update_group":
                from torch.distributed import TCPStore

                name, store = body["group_name"], TCPStore(body["master_address"], body["master_port"])
                self.groups[name] = join(store, name, 1, body["world_size"], body["backend"], "127.0.0.1")
            case "/destroy_weights_update_group":
                self.groups.pop(body["group_name"], None)
            case "/update_weights_from_distributed":
                self.receive_bucket(body)
            case "/release_memory_occupation" | "/resume_memory_occupation":
                self.asleep = "release" in path
            case _:
                return None
        return 200, {"success": True}

    def receive_bucket(self, body):
        import torch

        assert self.session
        kinds = zip(body["shapes"], body["dtypes"], strict=True)
        tensors = [torch.empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in kinds]
        data = torch.empty(sum(one.nbytes for one in tensors), dtype=torch.uint8)
        self.groups[body["group_name"]].broadcast(data, 0).wait()
        pieces = zip(body["names"], tensors, data.split([one.nbytes for one in tensors]), strict=True)
        self.take({name: piece.view(one.dtype).view(one.shape) for name, one, piece in pieces})
        self.version = body["weight_version"]


def serve(kind):
    """It notes how it was started in the folder after `--notes`, and misbehaves as `--fault` says."""
    flags = dict(zip(sys.argv[1:], sys.argv[2:], strict=False))
    # Like a real server's workers, but one that no signal to the group reaches, and that ignores SIGTERM.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    signal.signal(signal.SIGTERM, signal.SIG_IGN if flags.get("--fault") == "deaf" else signal.SIG_DFL)
    note = {"pids": [os.getpid(), child.pid], "argv": sys.argv[1:], "environment": dict(os.environ)}
    draft = Path(flags["--notes"], f"{time.time_ns()}.draft")
    draft.write_text(json.dumps(note))
    draft.rename(draft.with_suffix(".json"))
    key = flags.get("--api-key") or os.environ["VLLM_API_KEY"]
    print(f"\x1b[1mloading\x1b[0m with the key {key}\rValueError: the first cause")
    if flags.get("--fault") == "dies":
        print("WARNING a low limit can cause `OSError: too many open files`")
        print("filler\n" * 100 + "\x1b]0;title\x07", end="")
        sys.exit("RuntimeError: the engine did not start")
    if flags.get("--fault") == "slow" and len(list(draft.parent.glob("*.json"))) > 1:  # at a restart
        time.sleep(4)
    if flags.get("--fault") != "never":
        if kind == "vllm":
            server = UpdatableVLLM(flags["--model"], key=key)
        else:
            server = UpdatableSGLang(flags["--model-path"], key=key, admin_key=flags["--admin-api-key"])
        server.port = int(flags["--port"])
        server.__enter__()
    time.sleep(600)
