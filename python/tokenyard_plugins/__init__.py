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


def sglang() -> None:
    try:
        if _is_on("SGLANG_USE_TOKENYARD"):
            from tokenyard.integrations.sglang import install

            install()
    except Exception as error:
        # SGLang would only log an exception, and then serve without tokenyard.
        raise SystemExit(f"{type(error).__name__}: {error}") from error
