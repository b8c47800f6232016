"""`generate`, its scheduler and its guesses, beside one token at a time through `forward`."""

import json
import random
import shutil
import weakref

import numpy as np
import pytest
from tiny_models import TEXT, TOKENS, build, edit_json, logits, save

import slantile as st
from slantile import _core, llm, models
from slantile.llm import evaluation
from slantile.llm.guessing import Guesser
from slantile.llm.scheduler import Limits, Scheduler
from slantile.llm.sequence import Options, Sequence
from slantile.models.stepping import SteppedModel

WARM = {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "seed": 7}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = build(max_position_embeddings=1024, eos_token_id=None)
    return save(made, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def model(folder):
    return llm.load(folder)


def plainly(model, prompt, max_tokens, **sampling):
    cache, tokens, fed = model.new_cache(), list(prompt), prompt
    for _ in range(max_tokens):
        fed = [_core.sample(model.forward([(cache, fed)])[0][0], len(tokens), **sampling)]
        tokens += fed
        if fed[0] in model.tokenizer.stop_tokens:
            break
    return tokens[len(prompt) :]


class Watched:
    """A decoder that records its batches and its caches' memory."""

    class Cache:
        def __init__(self, owner, inner):
            self.owner, self.inner, self.truncate = owner, inner, inner.truncate
            owner.caches.add(self)

        def __len__(self):
            return len(self.inner)

        def copy(self):
            return type(self)(self.owner, self.inner.copy())

    def __init__(self, model):
        self.inner, self.batches, self.caches, self.peak = model.decoder, [], weakref.WeakSet(), 0

    def new_cache(self):
        return self.Cache(self, self.inner.new_cache())

    def forward(self, batch):
        self.batches.append([len(tokens) for _, tokens, _ in batch])
        result = self.inner.forward([(cache.inner, *rest) for cache, *rest in batch])
        self.peak = max(self.peak, sum(cache.inner.nbytes for cache in self.caches))
        return result

    @property
    def fed(self):
        return sum(map(sum, self.batches))


def watched(model, **options):
    session = llm.Session(model, **options)
    session.scheduler.decoder = Watched(model)
    return session, session.scheduler.decoder


@pytest.mark.parametrize("sampling", [{}, WARM])
def test_a_batch_gives_what_each_prompt_gives_one_token_at_a_time(model, sampling):
    prompts = [TEXT[:700], "Line", TEXT[:90], TEXT[:90], TEXT[:60] + "?", "é"]
    replies = model.generate(prompts, max_tokens=40, **sampling)
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = model.tokenizer.encode(prompt)
        assert reply.tokens == plainly(model, ids, 40, **sampling)
        assert prompt + reply.text == model.tokenizer.decode(ids + reply.tokens)
        assert reply.finish_reason == ("stop" if reply.tokens[-1] == 256 else "length")
        pieces = list(model.stream(prompt, max_tokens=40, **sampling))
        assert "".join(piece.text for piece in pieces) == reply.text
        assert [piece.finish_reason for piece in pieces[:-1]] == [None] * (len(pieces) - 1)


@pytest.mark.parametrize("seed", range(6))
def test_no_load_changes_a_reply_or_passes_the_budget(model, seed):
    draw, decoder, budget = random.Random(seed), Watched(model), (700, 2000, 10**6)[seed % 3]
    limits = Limits(context=1024, vocabulary=260, cache_tokens=budget, row_cost=0.01)
    stems = [[draw.randrange(256) for _ in range(300)] for _ in range(3)]

    def one():
        prompt = [*draw.choice(stems)[: draw.choice([0, 9, 50, 300])], draw.randrange(256)]
        options = Options(
            max_tokens=draw.choice([0, 1, 20, 100]),
            temperature=draw.choice([0, 0.3, 1]),
            seed=draw.randrange(3),
            logprobs=draw.choice([None, 2]),
            score_prompt=draw.random() < 0.2,
        )
        return prompt, options

    asked = [one() for _ in range(40)]
    sequences = [Sequence(model.tokenizer, *each, limits.longest) for each in asked]
    scheduler, left, cancelled = Scheduler(decoder, limits), list(sequences), set()
    while left or scheduler:
        while left and draw.random() < 0.4:
            scheduler.add(left.pop())
        if scheduler and draw.random() < 0.02:
            cancelled.add(gone := draw.choice([*scheduler.running, *scheduler.waiting]))
            scheduler.cancel(gone)
        scheduler.step()
    assert decoder.peak <= budget * 2 * 2 * 2 * 12 * 2

    for (prompt, options), sequence in zip(asked, sequences, strict=True):
        if sequence in cancelled:
            continue
        reply, sampling = (
            sequence.take(),
            {"temperature": options.temperature, "seed": options.seed},
        )
        assert reply.tokens == plainly(model, prompt, options.max_tokens, **sampling)
        tokens = prompt + reply.tokens
        rows = st.log_softmax(model.forward([(model.new_cache(), tokens)], all_logits=True)[0])
        exact = [float(row[token]) for row, token in zip(rows, tokens[1:], strict=False)]
        scored = [each.logprob for each in reply.prompt_logprobs]
        assert scored == exact[: (len(prompt) - 1) * options.score_prompt]
        assert len(reply.logprobs) == len(reply.tokens) * bool(options.logprobs)
        for position, each in enumerate(reply.logprobs, len(prompt) - 1):
            top = np.argsort(-rows[position], kind="stable")[:2]
            assert each.logprob == exact[position]
            assert each.top == [(token, rows[position][token]) for token in top]


def test_growing_sequences_take_turns_in_a_small_cache(model):
    session, decoder = watched(model, cache_bytes=600 * 192, guess=False)
    prompts = [[token] for token in range(4)]
    replies = session.generate(prompts, max_tokens=200)
    assert [reply.tokens for reply in replies] == [plainly(model, ids, 200) for ids in prompts]
    assert decoder.batches[0] == [1] * 4
    assert decoder.fed > sum(len(reply.tokens) for reply in replies), "some were computed again"
    assert decoder.peak <= 600 * 192


def test_a_shared_prefix_is_computed_once(model):
    session, decoder = watched(model, guess=False)
    prompts = [[*range(200), token] for token in range(8)]
    session.generate(prompts, max_tokens=1)
    assert decoder.fed == 200 + 8
    (reply,) = session.generate([prompts[3]], max_tokens=10)
    assert decoder.fed == 208 + 10
    session.generate([prompts[3] + reply.tokens + [5, 6]], max_tokens=1)
    assert decoder.batches[-1] == [3]


def test_a_long_prompt_stalls_neither_a_reply_nor_a_short_prompt(model):
    session, decoder = watched(model, guess=False)
    writing, long, short = (
        Sequence(model.tokenizer, prompt, Options(), 1024) for prompt in ([1], [2] * 900, [3] * 20)
    )
    for sequence in (writing, long, short):
        session.scheduler.add(sequence)
        session.scheduler.step()
    assert [len(each.take().tokens) for each in (writing, long, short)] == [3, 0, 1]
    assert max(map(sum, decoder.batches)) < 150


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.05, "seed": 1}])
def test_guesses_save_steps_and_change_nothing(model, sampling):
    """A small random model soon repeats itself."""
    (session, decoder), expected = watched(model), plainly(model, [1, 2, 3], 300, **sampling)
    assert session.generate([1, 2, 3], max_tokens=300, **sampling)[0].tokens == expected
    assert len(decoder.batches) < 0.8 * len(expected) < 0.8 * decoder.fed


def count_steps(prompt, reply, row_cost):
    """The steps and the rows that writing this reply takes."""
    guesser, done, steps, rows = Guesser(prompt), 0, 0, 0
    while done < len(reply):
        guesses = guesser.guess(len(reply) - done - 1, row_cost)
        steps, rows = steps + 1, rows + 1 + len(guesses)
        for guess in [*guesses, None]:
            guesser.push(token := reply[done])
            done += 1
            if token != guess:
                break
    return steps, rows


@pytest.mark.parametrize("row_cost", [0.1, 0.5])
def test_guessing_follows_a_copy_and_backs_off_from_chance(row_cost):
    draw = random.Random(0)
    text = draw.choices(range(1000), k=300)
    steps, rows = count_steps(text, text, row_cost)
    assert steps < 40 and rows < 305
    for letters in (4, 8, 30):
        prompt, reply = (draw.choices(range(letters), k=size) for size in (3000, 300))
        steps, rows = count_steps(prompt, reply, row_cost)
        assert steps + row_cost * (rows - steps) < 300 * 1.03


def test_stop_strings_end_a_reply_across_tokens(model):
    options = {"max_tokens": 200, "temperature": 1.5, "seed": 3}
    (whole,) = model.generate("Line", **options)
    for cut in range(3, 30):
        stop = whole.text[cut : cut + 3]
        options["stop"] = [whole.text[1:3] + "never", stop]
        pieces = list(model.stream("Line", **options))
        assert "".join(piece.text for piece in pieces) == whole.text[: whole.text.index(stop)]
        assert pieces[-1].finish_reason == "stop"
    options["stop"] = whole.text[-2:] + "never"
    assert model.generate("Line", **options)[0].text == whole.text


def test_a_folder_gives_the_stops_and_does_not_steer_sampling(model, folder, tmp_path):
    (expected,) = model.generate("Line", max_tokens=30, **WARM)
    settings = shutil.copytree(folder, tmp_path / "m") / "generation_config.json"
    edit_json(tmp_path / "m/config.json", lambda c: c.update(return_dict=False, use_cache=False))

    def reply(**fields):
        settings.write_text(json.dumps(fields))
        return llm.load(tmp_path / "m").generate("Line", max_tokens=30, **WARM)[0]

    assert reply(top_k=1, repetition_penalty=1.1, num_beams=4, max_new_tokens=2) == expected
    end = expected.tokens[9]
    stopped = reply(eos_token_id=[259, end])
    assert stopped.tokens == expected.tokens[: expected.tokens.index(end) + 1]
    assert (stopped.text, stopped.finish_reason) == (
        model.tokenizer.decode(stopped.tokens[:-1]),
        "stop",
    )
    assert reply(stop_strings=[expected.text[4:9]]).text == expected.text[:4]


def test_a_reply_ends_at_the_tokenizers_end_token_and_at_a_full_context(model):
    replies = model.generate([[token] for token in range(8)], max_tokens=900, temperature=3, seed=0)
    ended = [reply for reply in replies if 256 in reply.tokens]
    assert ended
    assert all(
        r.tokens.index(256) + 1 == len(r.tokens) and r.finish_reason == "stop" for r in ended
    )
    (reply,) = model.generate([[1] * 1021])
    assert (len(reply.tokens), reply.finish_reason) == (3, "length")


def test_an_unseeded_reply_names_its_seed(model):
    first, second = (model.generate("Line", max_tokens=20, temperature=1)[0] for _ in range(2))
    assert first.seed != second.seed
    assert model.generate("Line", max_tokens=20, temperature=1, seed=first.seed) == [first]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ("\ud800", {}, "not UTF-8"),
        ([260], {}, "token 260"),
        ([-1], {}, "token -1"),
        ("x" * 1024, {}, "1024 tokens"),
        ([{"role": "user", "content": "x"}], {}, "no chat template"),
        (["x"], {}, "list of one or more dicts"),
        (b"x", {}, "a prompt is bytes"),
        ("x", {"temperature": float("nan")}, "temperature is nan"),
        ("x", {"top_p": 0}, "top_p is 0"),
        ("x", {"top_k": 1.5}, "top_k is 1.5"),
        ("x", {"max_tokens": -1}, "max_tokens is -1"),
        ("x", {"seed": 2**64}, "seed is"),
        ("x", {"stop": [""]}, "stop is"),
    ],
)
def test_bad_arguments_are_named(model, prompt, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.generate(["fine", prompt], **options)


def test_a_session_survives_a_closed_stream_and_an_interruption(model, monkeypatch):
    session, decoder = watched(model)
    stream = session.stream(TEXT[:50])
    next(stream)
    stream.close()
    assert not session.scheduler and not decoder.caches

    def interrupted(batch):
        Watched.forward(decoder, batch)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(decoder, "forward", interrupted)
        session.generate(TEXT[:50])
    assert session.generate(TEXT[:50], seed=0) == model.generate(TEXT[:50], seed=0)


def test_pytorch_can_stand_in_for_the_decoder(tmp_path):
    """As it does for a GPU. The second prompt copies and cuts the first one's cache."""
    folder = save(build("mistral", sliding_window=8, eos_token_id=None), tmp_path)
    prompts, options = [TEXT[:60], TEXT[:50] + "?"], {"max_tokens": 12, "seed": 0}
    expected = llm.load(folder, "float32").generate(prompts, **options)
    assert SteppedModel(models.load(folder), folder).generate(prompts, **options) == expected


def test_perplexity_and_divergence_are_those_of_transformers(monkeypatch, tmp_path):
    """Granite scales its logits, and the steps here are shorter than a sequence."""
    monkeypatch.setattr(evaluation, "TOKENS_PER_STEP", 7)
    pair = {"exact": build("granite"), "other": build("granite", residual_multiplier=0.4)}
    p, q = (logits(model)[:, :-1].double().log_softmax(-1) for model in pair.values())
    predictors = {
        label: evaluation.predictor(llm.load(save(model, tmp_path / label), "float32").decoder)
        for label, model in pair.items()
    }
    figures = evaluation.compare(predictors, TOKENS.tolist(), "exact")
    perplexity = float(pair["exact"](TOKENS, labels=TOKENS).loss.exp())
    assert figures["exact"] == {"perplexity": pytest.approx(perplexity, rel=1e-5)}
    divergence = float((p.exp() * (p - q)).sum(-1).mean())
    assert figures["other"]["kl_divergence"] == pytest.approx(divergence, rel=1e-3)
    same = (p.argmax(-1) == q.argmax(-1)).double().mean()
    assert 0 < figures["other"]["same_top_token"] == same < 1


@pytest.mark.parametrize("top_k", [0, 5, 100])
@pytest.mark.parametrize("top_p", [1, 0.7, 1e-30])
def test_draws_from_a_long_vocabulary_follow_its_probabilities(top_k, top_p):
    """The logits have ties, and fill no whole number of the sampler's blocks."""
    row = (np.random.default_rng(0).standard_normal(1001) * 8).round().astype(np.float32) / 4
    row[64:200], row[-1] = -np.inf, row.max()
    order = np.argsort(-row, kind="stable")[: top_k or None]
    shares = np.exp(row[order].astype(np.float64) / 0.9)
    kept = np.searchsorted(shares.cumsum(), top_p * shares.sum()) + 1
    expected = np.zeros(len(row))
    expected[order[:kept]] = shares[:kept] / shares[:kept].sum()

    def draws(count):
        options = {"temperature": 0.9, "top_k": top_k, "top_p": top_p}
        return [_core.sample(row, position, **options) for position in range(count)]

    tokens = draws(20000)
    found, mean = np.bincount(tokens, minlength=len(row)), expected * len(tokens)
    assert not found[expected == 0].any()
    assert np.all(np.abs(found - mean) <= 4.5 * np.sqrt(mean) + 2)
    for isa in st.info()["isas"]:
        st.set_isa(isa)
        assert draws(200) == tokens[:200]
