"""The entry points that inference engines load. They stand apart so that tokenyard is imported only if it is on."""

import os


def _is_on(switch: str) -> bool:
    value = os.environ.get(switch, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{switch} is {value!r}, but must be 1 or 0.")
    return value == "1"


def vllm() -> None:
    if _is_on("VLLM_USE_TOKENYARD"):
        from tokenyard.integrations.vllm import install

        install()
