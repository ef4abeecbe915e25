"""The manual's code and notebooks run as they are written, with tiny models for real ones."""

import inspect
import json
import re
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import jax
import nbformat
import numpy as np
import optax
import pytest
from flax import nnx
from nbclient import NotebookClient
from PIL import Image

import moejax
from moejax.cli.arguments import build_parser
from moejax.errors import EXTRAS
from scripts import generate_api_docs
from tests.support.family_cases import AUDIO_TOKEN_ID, FAMILIES_DIRECTORY, make_audio, make_image
from tests.support.helpers import ROOT, run_python
from tests.support.media import encode_audio
from tests.support.writers import write_letter_tokenizer

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "checkpoints/README.md"])
TINY_MODEL = ROOT / "checkpoints/tiny-gpt-oss"


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def list_anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_documented_commands_parse():
    text = "".join(block for page in PAGES for block in find_code_blocks(page, "sh"))
    text = text.replace("scripts/generate.py", "moejax generate")
    commands = re.findall(r"\bmoejax ((?:generate|chat|serve|[a-z]{5,8}) [^'\n]*)", text)
    assert len(commands) > 25
    for command in commands:
        build_parser().parse_args(shlex.split(command, comments=True))


def test_links_resolve():
    for page in PAGES:
        links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
        for target, anchor in links:
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                assert anchor in list_anchors(path), (page.name, target, anchor)


def test_api_reference_lists_every_export():
    names = generate_api_docs.list_public_names()
    assert {name for name in names if "." not in name} == set(moejax.__all__)


def test_api_reference_is_current():
    actual = generate_api_docs.OUTPUT_FILE.read_text(encoding="utf-8")
    assert actual == generate_api_docs.render_page(), "run scripts/generate_api_docs.py"


def test_public_docstrings_describe_parameters_and_results():
    for name in generate_api_docs.list_public_names():
        value = generate_api_docs.resolve_name(name)
        docstring = inspect.getdoc(value)
        assert docstring, name
        if signature := generate_api_docs.get_signature(value):
            for parameter in signature.parameters:
                assert re.search(rf"^ {{4}}\**{parameter}: ", docstring, re.M), (name, parameter)
            if signature.return_annotation not in ("None", signature.empty):
                assert re.search(r"^(Returns|Yields)", docstring, re.M), name


def test_extras_in_error_messages_match_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    expected = {
        extra: [requirement.partition(">")[0] for requirement in requirements]
        for extra, requirements in project["optional-dependencies"].items()
    }
    assert {extra: shlex.split(packages) for extra, packages in EXTRAS.items()} == expected


@pytest.mark.parametrize("family", ["gpt-oss", "granite", "qwen3-moe"])
def test_example_recipe_fits_moe_family(family, run_cli, tmp_path):
    [recipe] = find_code_blocks(ROOT / "docs/quantization.md", "json")
    recipe_file = tmp_path / "recipe.json"
    recipe_file.write_text(recipe)
    source = FAMILIES_DIRECTORY / family
    plan = run_cli("quantize", source, "--recipe", recipe_file, "--dry-run", "--json")
    assert plan["summary"]["rule_summary"]["experts"]["tensor_count"] >= 4


def make_text_namespace():
    engine = moejax.Engine.load(TINY_MODEL, mesh="data=1")
    tokens = np.arange(32).reshape(2, 16)
    return {
        "engine": engine,
        "model": engine.model,
        "tokenizer": engine.tokenizer,
        "source": TINY_MODEL,
        "tokens": tokens,
        "mask": tokens > 3,
    }


def make_finetuning_namespace():
    with open("data.jsonl", "w") as file:
        file.writelines(json.dumps({"text": f"{n} is a number."}) + "\n" for n in range(40))
    namespace = make_text_namespace()
    moejax.add_lora(namespace["model"])
    return namespace


def make_probing_namespace():
    config = moejax.GptOssConfig.tiny(num_hidden_layers=13, num_local_experts=10)
    model = moejax.random_model(config, mesh="data=1")
    tokens = np.arange(16)[None]
    return {
        "model": model,
        "tokens": tokens,
        "prompt": [1, 2, 3],
        "tokenizer": None,
        "vector": np.ones(64),
        "other": moejax.trace(model, tokens + 1),
    }


def make_multimodal_namespace():
    Image.fromarray(make_image()).save("photo.jpg")
    for name, codec in {"one.wav": "pcm_s16le", "two.mp3": "mp3"}.items():
        Path(name).write_bytes(encode_audio([make_audio(0.2)], 16000, codec, name[-3:]))
    template = "{% for part in messages[0].content %}{{ part.text or '<i>' }}{% endfor %}"
    directory = shutil.copytree(FAMILIES_DIRECTORY / "inkling", Path("inkling"))
    write_letter_tokenizer(directory, ["<a>", "<i>"], AUDIO_TOKEN_ID, chat_template=template)
    engine = moejax.Engine.load(directory, mesh="data=1")
    return {"engine": engine, "first": "Hear<a>", "second": "<a>"}


NAMESPACE_FACTORIES = {
    "finetuning": make_finetuning_namespace,
    "probing": make_probing_namespace,
    "models": make_multimodal_namespace,
}
# Their code is run below, and by the tests of distributed jobs and of the server.
SEPARATELY_TESTED_PAGES = ("testing", "hosts", "serving")
PYTHON_PAGES = [
    page
    for page in PAGES
    if find_code_blocks(page, "python") and page.stem not in SEPARATELY_TESTED_PAGES
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:these experts were not")
@pytest.mark.parametrize("page", PYTHON_PAGES, ids=lambda page: page.stem)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"moejax": moejax, "jax": jax, "nnx": nnx, "optax": optax}
    namespace |= NAMESPACE_FACTORIES.get(page.stem, make_text_namespace)()
    for code in find_code_blocks(page, "python"):
        exec(re.sub(r'"ibm-granite/[^"]*"', repr(str(TINY_MODEL)), code), namespace)


def list_output_types(notebook):
    """Returns the MIME types of each cell's plots and results, which are committed with it."""
    return [
        [sorted(output.data) for output in cell.get("outputs", []) if "data" in output]
        for cell in notebook.cells
    ]


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_reproduces_output_types(path, monkeypatch):
    monkeypatch.setenv("JUPYTER_PATH", f"{sys.prefix}/share/jupyter")  # this environment's kernel
    notebook = nbformat.read(path, as_version=4)
    expected = list_output_types(notebook)
    NotebookClient(notebook, resources={"metadata": {"path": path.parent}}).execute()
    assert list_output_types(notebook) == expected


def test_tiny_model_continues_text_and_chats():
    assert sum(path.stat().st_size for path in TINY_MODEL.rglob("*") if path.is_file()) < 5e6
    engine = moejax.Engine.load(TINY_MODEL, mesh="data=1")
    assert engine.generate("If the file does not", max_tokens=1)[0].text == " exist"
    reply = engine.chat([{"role": "user", "content": "What is sorted?"}], max_tokens=8)
    assert re.match(r"[A-Z][a-z]+ [a-z]+ ", reply.text)


@pytest.mark.slow
def test_documented_test_passes_on_eight_devices(tmp_path):
    [code] = find_code_blocks(ROOT / "docs/testing.md", "python")
    (tmp_path / "test_mine.py").write_text(code)
    assert "1 passed" in run_python("-m", "pytest", tmp_path).stdout
