"""What a real vLLM or SGLang needs in order to start on a CPU, for tests and benchmarks."""

from pathlib import Path


def settings(kind, python):
    """The flags and the environment variables for the server that `python` has."""
    if kind == "vllm":
        flags = "--dtype float32 --max-model-len 512 --max-num-seqs 64 --enforce-eager"
        return flags.split(), {"VLLM_CPU_KVCACHE_SPACE": "1"}  # or it would ask for 92% of all memory
    flags = "--dtype float32 --device cpu --attention-backend torch_native --lora-backend torch_native "
    flags += "--disable-overlap-schedule --max-total-tokens 8192 --max-running-requests 64"
    models = Path(python).parent.parent.glob("lib/*/site-packages/sglang/srt/models/*.py")
    variables = {"SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    # SGLang starts sooner if it imports no architecture but Llama.
    variables["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join({one.stem for one in models} - {"llama"})
    return flags.split(), variables
