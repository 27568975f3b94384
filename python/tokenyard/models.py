"""The layer shapes of real models, for the demo, the tests and the benchmarks."""

from typing import NamedTuple

from tokenyard.activation import Activation


class Model(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int
    activation: Activation = Activation("swiglu")

    @property
    def gate_up_rows(self) -> int:
        return 2 * self.inner if self.activation.gated else self.inner


_GPT_OSS = Activation("gpt_oss", interleaved=True)

MODELS = {
    "deepseek-v3": Model(256, 8, 7168, 2048),
    "deepseek-v4-flash": Model(256, 6, 4096, 2048, Activation("swiglu", limit=10.0)),
    "deepseek-v4-pro": Model(384, 6, 7168, 3072),
    "kimi-k2": Model(384, 8, 7168, 2048),
    "kimi-k3": Model(896, 16, 3584, 3072, Activation("situ")),
    "qwen3-30b": Model(128, 8, 2048, 768),
    "qwen3-235b": Model(128, 8, 4096, 1536),
    "qwen3-next": Model(512, 10, 2048, 512),
    "glm-4.5": Model(160, 8, 5120, 1536),
    "gpt-oss-20b": Model(32, 4, 2880, 2880, _GPT_OSS),
    "gpt-oss-120b": Model(128, 4, 2880, 2880, _GPT_OSS),
    "mixtral-8x7b": Model(8, 2, 4096, 14336),
    "olmoe": Model(64, 8, 2048, 1024),
    "llama-4-scout": Model(16, 1, 5120, 8192),
    "llama-4-maverick": Model(128, 1, 5120, 8192),
    "nemotron-3-nano": Model(128, 6, 2688, 1856, Activation("relu2")),
    "nemotron-3-super": Model(512, 22, 1024, 2688, Activation("relu2")),
    "gemma-4": Model(128, 8, 2816, 704, Activation("geglu_tanh")),
}
