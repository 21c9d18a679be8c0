import pytest

from tests.support.tokenizer_folders import byte_level_folder, unigram_folder, write_llama_style


@pytest.fixture(scope="session")
def llama_style(tmp_path_factory):
    return write_llama_style(tmp_path_factory.mktemp("llama-style"))


@pytest.fixture(scope="session", params=["byte-level", "llama-style", "unigram"])
def folder(request, llama_style):
    """Each kind of tokenizer in turn."""
    if request.param == "llama-style":
        return llama_style
    return byte_level_folder() if request.param == "byte-level" else unigram_folder()
