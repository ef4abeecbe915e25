"""Speculative decoding changes no token, and runs only while it reduces latency."""

import gzip
import json
import math

import jax
import numpy as np
import pytest

import moejax
from moejax.cli.main import main
from moejax.generation.model_runner import ModelRunner
from moejax.generation.speculative import NgramProposer
from moejax.loading.dflash import VOCABULARY_TABLES, WEIGHT_MAP, build_abstract_draft_model
from moejax.models.dflash import DFlashConfig
from moejax.utils.pytree import get_param_shapes
from tests.support.cases import DATA_DIRECTORY
from tests.support.draft_cases import (
    ANCHOR_TOKEN_ID,
    DRAFT_CONFIGS,
    PROMPT,
    write_draft,
    write_target,
)
from tests.support.generation import compute_draft_logits, make_oracle_proposer, record_batches
from tests.support.helpers import edit_json, edit_safetensors

PROMPTS = [PROMPT, [*PROMPT[:20], 3], [4, 5] * 9]
LONG_RUN = {"max_tokens": 40, "ignore_eos": True}
ORACLE_ERROR_INTERVALS = {"oracle": None, "noisy-oracle": 7}
ORACLE_STEP_LIMITS = {"oracle": 5, "noisy-oracle": 10}


@pytest.fixture(scope="module")
def target_directory(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def target_model(target_directory):
    return moejax.load(target_directory, mesh="data=1", dtype="float32")


@pytest.fixture
def draft_model_outputs(monkeypatch):
    """A list of the tokens that each run of a draft model returned."""
    outputs = []
    run_draft_model = ModelRunner.run_draft_model

    def run_and_record_step(runner, batch):
        outputs.append(run_draft_model(runner, batch))
        return outputs[-1]

    monkeypatch.setattr(ModelRunner, "run_draft_model", run_and_record_step)
    return outputs


@pytest.mark.slow
@pytest.mark.usefixtures("force_speculation")
@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("both-ways", "data=1"),
        ("z-lab", "data=1"),
        ("reduced", "data=2,tensor=4"),
        pytest.param("reduced", "data=1", marks=pytest.mark.exhaustive),
    ],
)
def test_draft_model_matches_speculators_library(
    target_directory, tmp_path, draft_model_outputs, name, mesh
):
    golden = np.load(DATA_DIRECTORY / "drafts.npz")
    options = {"mesh": mesh, "dtype": "float32", "chunk_size": 16}
    engine = moejax.Engine.load(target_directory, draft=write_draft(name, tmp_path), **options)
    engine.generate([PROMPT], max_tokens=1)
    logits = compute_draft_logits(engine, PROMPT, ANCHOR_TOKEN_ID)
    np.testing.assert_allclose(logits, golden[f"{name}/logits"], atol=1e-4)

    to_target_ids = engine.draft.network.to_target_ids
    assert to_target_ids(logits.argmax(-1)).tolist() == golden[f"{name}/tokens"].tolist()

    [completion] = engine.generate([PROMPT], max_tokens=3)
    assert completion.reused == len(PROMPT)
    logits = compute_draft_logits(engine, PROMPT, completion.tokens[0])
    assert draft_model_outputs[0] == [to_target_ids(logits.argmax(-1)).tolist()]


def test_abstract_draft_model_matches_published_manifest():
    manifest_path = DATA_DIRECTORY / "manifests/north-mini-code-dflash.manifest.json.gz"
    manifest = json.loads(gzip.decompress(manifest_path.read_bytes()))
    expected_shapes = {tensor["name"]: tensor["shape"] for tensor in manifest["tensors"]}
    layer_config = {
        "vocab_size": 262144,
        "hidden_size": 2048,
        "intermediate_size": 768,
        "head_dim": 128,
        "num_hidden_layers": 5,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    }
    overrides = {"transformer_layer_config": layer_config, "draft_vocab_size": 32000}
    config = DFlashConfig.from_dict(DRAFT_CONFIGS["reduced"] | overrides)
    target = moejax.abstract_model(moejax.GptOssConfig.tiny(), mesh="data=1")
    draft_model = build_abstract_draft_model(config, target, expected_shapes)

    stored_shapes = {}
    for path, shape in get_param_shapes(draft_model).items():
        spec = WEIGHT_MAP.get_stored_spec(path, shape)
        name = path if path in VOCABULARY_TABLES else spec.name
        stored_shapes[name] = list(reversed(shape) if spec.transposed else shape)
    assert stored_shapes == expected_shapes
    assert len(stored_shapes) == 62


def test_gpt_oss_20b_draft_model_has_published_parameter_count():
    overrides = {
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 7680,
        "head_dim": 64,
        "num_hidden_layers": 8,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "dflash_config": {"target_layer_ids": [1, 6, 11, 16, 21], "mask_token_id": 200000},
    }
    config = DFlashConfig.from_dict(DRAFT_CONFIGS["z-lab"] | overrides)
    target = moejax.abstract_model(moejax.GptOssConfig())
    draft_model = build_abstract_draft_model(config, target, ())
    assert sum(map(math.prod, get_param_shapes(draft_model).values())) == 784_767_104


@pytest.mark.slow
@pytest.mark.usefixtures("force_speculation")
@pytest.mark.parametrize(
    "name",
    [
        "lookup",
        "oracle",
        "noisy-oracle",
        "z-lab",
        pytest.param("reduced", marks=pytest.mark.exhaustive),
    ],
)
def test_draft_changes_no_token_or_logprob(target_model, tmp_path, monkeypatch, name):
    batches = record_batches(monkeypatch)
    for sampling in ({}, {"temperature": 0.7, "top_k": 20, "seed": 1}):
        settings = {"logprobs": 0} | LONG_RUN | sampling
        references = moejax.Engine(target_model).generate(PROMPTS, **settings)
        draft = name
        if name in DRAFT_CONFIGS:
            draft = write_draft(name, tmp_path)
        elif name in ORACLE_ERROR_INTERVALS:
            draft = make_oracle_proposer(PROMPTS, references, ORACLE_ERROR_INTERVALS[name])
        engine = moejax.Engine(target_model, draft=draft)
        batches.clear()
        completions = engine.generate(PROMPTS, **settings)
        for completion, reference in zip(completions, references, strict=True):
            assert completion.tokens == reference.tokens
            np.testing.assert_allclose(
                [entry.logprob for entry in completion.logprobs],
                [entry.logprob for entry in reference.logprobs],
                atol=1e-4,
            )

        statistics = engine.statistics
        assert statistics.drafted > 20
        assert (statistics.accepted == statistics.drafted) == (name == "oracle")
        # Each accepted draft token saves exactly one row of one step.
        num_sampling_rows = sum(row.samples_token for batch in batches for row in batch.rows)
        assert num_sampling_rows == len(PROMPTS) * LONG_RUN["max_tokens"] - statistics.accepted
        assert statistics.decode.steps == sum(not batch.rows[-1].is_prefill for batch in batches)
        if name in ORACLE_STEP_LIMITS:
            assert statistics.decode.steps < ORACLE_STEP_LIMITS[name]

        next_prompt = PROMPTS[0] + references[0].tokens + [1, 2]
        [next_turn] = engine.generate([next_prompt], max_tokens=1, logprobs=0)
        assert next_turn.reused == len(next_prompt) - 3
        expected_logprob = jax.nn.log_softmax(target_model([next_prompt])[0, -1]).max()
        np.testing.assert_allclose(next_turn.logprobs[0].logprob, expected_logprob, atol=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("force_speculation")
def test_sampling_with_draft_preserves_distribution(target_model):
    """The draft is always the most likely token, which a biased acceptance rule would favor."""
    num_samples = 1500
    prompt = PROMPT[:9]

    def compute_top_two(continuation):
        logits = np.asarray(target_model([[*prompt, *continuation]])[0, -1])
        token_ids = np.argsort(-logits)[:2]
        weights = np.exp(logits[token_ids])
        return dict(zip(token_ids.tolist(), weights / weights.sum(), strict=True))

    probabilities = {(): 1.0}
    drafts = {}
    for _ in range(3):
        next_probabilities = {}
        for continuation, probability in probabilities.items():
            top_two = compute_top_two(continuation)
            drafts[continuation] = list(top_two)[:1]
            for token, token_probability in top_two.items():
                next_probabilities[*continuation, token] = probability * token_probability
        probabilities = next_probabilities

    engine = moejax.Engine(target_model, draft=lambda tokens: drafts[tuple(tokens[len(prompt) :])])
    completions = engine.generate(
        [prompt], n=num_samples, max_tokens=3, temperature=1.0, top_k=2, seed=0
    )
    samples = [tuple(completion.tokens) for completion in completions]
    assert num_samples / 3 < engine.statistics.accepted < engine.statistics.drafted
    for continuation, probability in probabilities.items():
        standard_error = math.sqrt(probability * (1 - probability) / num_samples)
        assert abs(samples.count(continuation) / num_samples - probability) < 4 * standard_error


def test_stop_token_inside_draft_ends_sequence(target_model):
    [reference] = moejax.Engine(target_model).generate([PROMPT], **LONG_RUN)
    token_ids = reference.tokens
    stop_index = next(index for index in range(4, 12) if token_ids[index] not in token_ids[:index])
    engine = moejax.Engine(target_model, draft=make_oracle_proposer([PROMPT], [reference]))
    [completion] = engine.generate([PROMPT], stop_tokens=[token_ids[stop_index]], **LONG_RUN)
    assert completion.tokens == token_ids[: stop_index + 1]
    assert completion.finish_reason == "stop"
    assert engine.statistics.accepted > 0


@pytest.mark.slow
@pytest.mark.usefixtures("force_speculation")
@pytest.mark.parametrize("name", ["lookup", "z-lab"])
def test_drafts_survive_preemption_and_fill_the_cache(target_model, tmp_path, name):
    prompts = [(PROMPT * 4)[start : start + 100] for start in range(3)]
    draft = name if name == "lookup" else write_draft(name, tmp_path)
    engine = moejax.Engine(target_model, draft=draft, batch_size=3, chunk_size=64, cache_tokens=320)
    completions = engine.generate(prompts, max_tokens=220, ignore_eos=True)
    assert engine.statistics.preempted
    assert engine.statistics.drafted > 100
    sequences = [prompt + done.tokens for prompt, done in zip(prompts, completions, strict=True)]
    expected = target_model(sequences)[:, 99:-1].argmax(-1).tolist()
    assert [completion.tokens for completion in completions] == expected


@pytest.mark.slow
def test_speculation_pauses_while_drafts_are_rejected_and_then_resumes():
    config = moejax.GptOssConfig.tiny(num_local_experts=32, num_hidden_layers=1)
    model = moejax.random_model(config, mesh="data=1", dtype="float32")
    settings = {"max_tokens": 400, "temperature": 2.0, "seed": 0}
    [reference] = moejax.Engine(model).generate([PROMPT], **settings)
    propose_correct_tokens = make_oracle_proposer([PROMPT], [reference])

    def propose_tokens(token_ids):
        draft = propose_correct_tokens(token_ids)
        return [token ^ 1 for token in draft] if len(token_ids) < 240 else draft

    engine = moejax.Engine(model, draft=propose_tokens)
    drafted_counts = []
    for piece, expected in zip(engine.stream([PROMPT], **settings), reference.tokens, strict=True):
        assert piece.token == expected
        drafted_counts.append(engine.statistics.drafted)
    assert 0 < drafted_counts[20] < 40
    assert drafted_counts[190] == drafted_counts[20]
    assert engine.statistics.accepted > 100


@pytest.mark.exhaustive
def test_always_rejected_draft_model_is_rarely_run(target_model, tmp_path, draft_model_outputs):
    engine = moejax.Engine(target_model, draft=write_draft("reduced", tmp_path))
    engine.generate([PROMPT], max_tokens=300, temperature=2.0, seed=0, ignore_eos=True)
    assert 2 <= len(draft_model_outputs) <= 15


def test_ngram_proposer_continues_longest_match():
    def propose_tokens(*token_ids):
        proposal = NgramProposer().propose_tokens(token_ids)
        return list(proposal.token_ids[:4]), proposal.match_length

    assert propose_tokens(1, 2, 3, 7, 8, 9, 3, 5, 2, 3) == ([7, 8, 9, 3], 2)
    assert propose_tokens(4, 5, 4) == ([5, 4, 5, 4], 1)
    # The source is being copied with 20 replaced by 9, and 21 also occurs after it.
    source = list(range(10, 40))
    assert propose_tokens(*source, 21, 7, *source[:10], 9, 21) == ([22, 23, 24, 25], 5)
    assert propose_tokens(1) == ([], 0)
    assert propose_tokens(1, 2) == ([], 0)


@pytest.mark.parametrize(
    ("config_overrides", "tensor_overrides", "expected_message"),
    [
        ({"speculators_model_type": "eagle3"}, {}, "does not describe a DFlash draft"),
        ({"mask_token_id": None}, {}, "missing the required keys:? mask_token_id"),
        ({"aux_hidden_state_layer_ids": [1, 2, 5]}, {}, "reads past the model's 4 layers"),
        ({"aux_hidden_state_layer_ids": [1, 2]}, {}, r"fc.weight has shape \[64, 192\]"),
        ({}, {"d2t": np.full(40, 70)}, "do not describe one reduced vocabulary"),
    ],
)
def test_invalid_draft_model_is_rejected(
    target_model, tmp_path, config_overrides, tensor_overrides, expected_message
):
    write_draft("reduced", tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(config_overrides))
    edit_safetensors(tmp_path, lambda tensors: tensors.update(tensor_overrides))
    with pytest.raises(moejax.MoejaxError, match=expected_message):
        moejax.Engine(target_model, draft=tmp_path)


def test_generate_command_accepts_draft(
    target_directory, tokenizer_checkpoint_directory, tmp_path, capsys
):
    draft_options = ["--draft", str(write_draft("z-lab", tmp_path / "draft"))]
    prompts_path = tmp_path / "prompts.jsonl"
    prompts_path.write_text(json.dumps({"prompt": PROMPT}))
    command = ["generate", str(target_directory), "--mesh", "data=1", "--dtype", "float32"]
    command += ["--input", str(prompts_path), "--max-tokens", "9"]
    assert main(command) == 0
    expected_stdout = capsys.readouterr().out
    assert main([*command, *draft_options]) == 0
    stdout, stderr = capsys.readouterr()
    assert stdout == expected_stdout
    assert "draft tokens were accepted" in stderr

    assert main(["generate", str(tokenizer_checkpoint_directory), "Hi", *draft_options]) == 1
    assert "another model's draft: its vocab_size is 96" in capsys.readouterr().err
