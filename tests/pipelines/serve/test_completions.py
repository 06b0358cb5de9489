"""Scores, text and streams, through the official client."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest

from tests.support import SMOL, T5, reference
from tests.support.checkpoints import random_ids
from tests.support.processes import serving, serving_here


def streamed(server, prompt, **options):
    return "".join(chunk.choices[0].text for chunk in server.complete(prompt, stream=True, **options))


@pytest.mark.parametrize(("new", "entries"), [(1, 3), (0, 2)])
def test_echo(server, smol, new, entries):
    choice = server.complete("Hello world", echo=True, logprobs=1, max_tokens=new).choices[0]
    scores = choice.logprobs
    assert [value is None for value in scores.token_logprobs] == [True] + [False] * (entries - 1)
    assert scores.top_logprobs[0] is None
    assert "".join(scores.tokens) == choice.text
    reference.assert_close(scores.token_logprobs[1:], reference.logprobs(SMOL, smol.tokenize(choice.text)))
    if new:
        assert scores.token_logprobs[-1] == max(scores.top_logprobs[-1].values())


def test_prompts_as_ids(server):
    choices = server.complete([[5, 6, 7], [8, 9]], echo=True, logprobs=0, max_tokens=0).choices
    assert [(each.index, len(each.logprobs.tokens)) for each in choices] == [(0, 3), (1, 2)]
    for token in (49152, -1):
        with pytest.raises(openai.BadRequestError, match=str(token)):
            server.complete([5, token])


def test_scores_are_those_before_any_filter(server, smol):
    body = {"prompt": "Hello world", "temperature": 0.01, "top_p": 0.3, "logprobs": 5, "max_tokens": 1}
    top = server.http("/v1/completions", body)[1]["choices"][0]["logprobs"]["top_logprobs"][0]
    best = reference.torch.tensor(reference.logits(SMOL, smol.tokenize("Hello world"))[-1]).log_softmax(-1).topk(5)
    assert list(top) == [smol.detokenize([token]) for token in best.indices.tolist()]
    reference.assert_close(list(top.values()), best.values)


def test_parts_of_a_character_get_distinct_keys(gpt2_server):
    assert len(gpt2_server.complete([47249], logprobs=5, max_tokens=1).choices[0].logprobs.top_logprobs[0]) == 5


def test_chat_bytes_join_to_the_content(server):
    choice = server.chat("Repeat: 😀😀", logprobs=True, top_logprobs=2, max_completion_tokens=24).choices[0]
    assert (
        b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode(errors="replace")
        == choice.message.content
    )
    assert {len(each.top_logprobs) for each in choice.logprobs.content} == {2}


@pytest.mark.parametrize("new", range(1, 7))
def test_a_stream_of_emoji_joins_to_the_text(server, new):
    assert streamed(server, "😀😀😀😀", max_tokens=new) == server.complete("😀😀😀😀", max_tokens=new).choices[0].text


@pytest.mark.parametrize(("stop", "text"), [(", 6", " 4, 5"), (", 6x", " 4, 5, 6")])
def test_stops(server, stop, text):
    options = {"stop": [stop, *(f"never {i}" for i in range(16))], "max_tokens": 8}
    assert streamed(server, "1, 2, 3,", **options) == server.complete("1, 2, 3,", **options).choices[0].text == text


def test_a_leading_space_stays(server):
    assert streamed(server, "The capital of France is", max_tokens=1) == " Paris"


@pytest.mark.parametrize("wanted", [True, False])
def test_usage_comes_last_and_only_when_asked_for(server, wanted):
    chunks = list(server.chat("Hi", stream=True, max_tokens=3, stream_options={"include_usage": wanted}))
    assert [each.usage.completion_tokens for each in chunks if not each.choices] == [3] * wanted
    assert (chunks[0].choices[0].delta.role, chunks[-1 - wanted].choices[0].finish_reason) == ("assistant", "length")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"logprobs": True, "top_logprobs": 2},
        {"logprobs": True, "n": 5, "temperature": 1.5, "seed": 1, "stop": ["e"]},
        {"logprobs": True, "max_tokens": 0},
        {"logprobs": True, "logit_bias": {"10813": 100}},  # Half an emoji
        {"logprobs": True, "extra_body": {"num_beams": 2}},
        {"n": 2, "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["é"]}}}},
    ],
)
def test_the_clients_helper_assembles_the_unstreamed_reply(server, options):
    options = {
        "model": SMOL,
        "messages": [{"role": "user", "content": "Hi"}],
        "temperature": 0,
        "max_tokens": 12,
    } | options
    whole = server.client.chat.completions.create(**options)
    with server.client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        assembled = stream.until_done().current_completion_snapshot

    def essence(reply):
        return reply.usage.total_tokens, [
            (
                each.index,
                each.message.role,
                each.message.content,
                each.finish_reason,
                each.logprobs and each.logprobs.content,
            )
            for each in reply.choices
        ]

    assert essence(assembled) == essence(whole)


def test_an_event_is_one_line_for_any_reader(server):
    text = "a\u2028b\u2029c\x85"
    lines = server.http("/v1/completions", {"prompt": text, "echo": True, "max_tokens": 0, "stream": True})[
        1
    ].splitlines()
    assert json.loads(lines[0].removeprefix("data: "))["choices"][0]["text"] == text


def test_content_parts(server, smol):
    reply = server.chat([{"type": "text", "text": "Hi"}], max_tokens=8).choices[0].message.content
    assert reply == smol.generate("Hi", max_new_tokens=8).text
    with pytest.raises(openai.BadRequestError, match="only text parts"):
        server.chat([{"type": "image_url", "image_url": {"url": "data:,"}}])


def test_a_parsed_reply_can_be_sent_back(server):
    class Verdict(pydantic.BaseModel):
        sure: bool

    turns = [{"role": "user", "content": "Are you sure?"}]
    for _ in range(2):
        reply = (
            server.client.chat.completions.parse(model=SMOL, messages=turns, response_format=Verdict).choices[0].message
        )
        assert isinstance(reply.parsed, Verdict)
        turns += [reply, turns[0]]


def test_routes_that_do_not_fit_the_model(gpt2_server):
    with pytest.raises(openai.BadRequestError, match="/v1/completions"):
        gpt2_server.chat("Hi")
    with pytest.raises(openai.BadRequestError, match="neither embeds"):
        gpt2_server.client.embeddings.create(model=gpt2_server.name, input="Hi")
    with pytest.raises(openai.BadRequestError, match="fill-in-the-middle"):
        gpt2_server.complete("a", suffix="b")


def test_the_tokenizer_routes(server):
    ids = server.http("/tokenize", {"prompt": "<|im_start|>Hi é", "add_special_tokens": False})[1]["tokens"]
    assert ids == reference.tokenizer(SMOL).encode("<|im_start|>Hi é")
    assert server.http("/detokenize", {"tokens": ids})[1] == {"prompt": "<|im_start|>Hi é"}
    assert server.http("/tokenizer_info")[1]["eos_token"] == "<|im_end|>"
    assert [each.id for each in server.client.models.list()] == [server.client.models.retrieve(SMOL).id] == [SMOL]


def test_a_seed_repeats_alone_or_among_others_streamed_or_cached(server):
    options = {"temperature": 1.0, "top_p": 0.9, "max_tokens": 20}
    prompt = "Once upon a time, in a village by the sea that nobody had asked about before,"
    cold = server.complete(prompt, seed=7, **options)
    with ThreadPoolExecutor(16) as pool:
        texts = list(
            pool.map(lambda seed: streamed(server, prompt[: 90 - 5 * abs(seed - 7)], seed=seed, **options), range(16))
        )
    warm = server.complete(prompt, seed=7, n=3, **options)
    assert cold.choices[0].text == texts[7] == warm.choices[0].text
    assert len({choice.text for choice in warm.choices}) == 3
    assert warm.usage.prompt_tokens_details.cached_tokens == warm.usage.prompt_tokens - 1


def test_choices_share_their_context_with_the_same_bits(server):
    prompts = [random_ids(400, 1) + random_ids(4, seed) for seed in range(10, 14)]
    cached = server.complete(prompts, echo=True, logprobs=1, max_tokens=1)
    with serving(SMOL, "--no-prefix-cache") as other:
        plain = other.complete(prompts, echo=True, logprobs=1, max_tokens=1)
    assert cached.choices == plain.choices
    assert cached.usage.prompt_tokens_details.cached_tokens >= 1200
    assert plain.usage.prompt_tokens_details.cached_tokens == 0


def test_logit_bias_and_response_formats(server):
    assert server.complete("Hi", logit_bias={"7042": 100}, max_tokens=2).choices[0].text == " Paris Paris"
    schema = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"], "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"name": "one", "schema": schema}}
    assert json.loads(server.chat("Hi", response_format=wanted).choices[0].message.content) == {"a": 1}
    reply = server.chat('Repeat: {"ok": true}', response_format={"type": "json_object"}, max_tokens=200)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_the_openapi_page_describes_the_answers(server):
    spec = server.http("/openapi.json")[1]
    bodies = {
        "/v1/completions": {"prompt": "Hi", "logprobs": 1, "echo": True, "max_tokens": 2},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "max_tokens": 2},
        "/tokenize": {"prompt": "Hi"},
        "/v1/embeddings": {},
        **dict.fromkeys(("/v1/models", "/tokenizer_info", "/health")),
    }
    for path, body in bodies.items():
        status, answer, _ = server.http(path, body)
        described = spec["paths"][path]["get" if body is None else "post"]["responses"][
            "200" if status == 200 else "4XX"
        ]
        jsonschema.validate(answer, {**described["content"]["application/json"]["schema"], **spec})


def test_an_encoder_decoder():
    source = "translate English to German: Good morning."
    with serving_here(T5) as t5:
        assert streamed(t5, source) == t5.complete(source, {"num_beams": 3}).choices[0].text == "Guten Morgen."
        scores = t5.http("/v1/completions", {"prompt": source, "target": "Hallo"})[1]["choices"][0]["logprobs"]
        with pytest.raises(openai.BadRequestError, match="echo"):
            t5.complete(source, echo=True)
    expected = reference.target_logprobs(T5, *map(reference.tokenizer(T5).encode, (source, "Hallo")))
    reference.assert_close(scores["token_logprobs"][1:], expected)
