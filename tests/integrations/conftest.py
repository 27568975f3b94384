import pytest


@pytest.fixture(scope="module", params=["gpt_oss", "mixtral"])
def checkpoint(request, tmp_path_factory):
    """A kind of model, and its quantised checkpoint, whose first layer's experts are left unquantised."""
    # Here, because not every test in this folder needs transformers.
    from support.quantized_models import save_quantized

    folder = tmp_path_factory.mktemp(request.param)
    save_quantized(request.param, folder, unquantized=("model.layers.0",) * (request.param != "gpt_oss"))
    return request.param, folder
