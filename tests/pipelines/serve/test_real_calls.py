"""Granite's calls, through the official clients: the grammar lets it write what it would write freely."""

import itertools
import json
import re

import anthropic
import jsonschema
import openai
import pytest

from tests.support import GRANITE, reference
from tests.support.agents import called, record, tool
from tests.support.processes import serving

TEXT = {"type": "string"}
WEATHER = tool("get_weather", record(city=TEXT), "Get the current weather in a city.")
HEADERS = tool("set_headers", record(headers={"type": "object", "properties": {}}), "Set HTTP headers.")
NOTE = tool("save_note", record(title=TEXT, body=TEXT) | {"required": ["body"]}, "Save a note.")
_OPTIONAL = {"guests": {"type": "integer"}, "budget": {"type": "number"}, "pets": {"type": "boolean"}}
HOTEL = tool("book_hotel", record(**_OPTIONAL, city=TEXT) | {"required": ["city"]}, "Book a hotel room.")
LIST = tool("add_items", record(items={"type": "array", "items": TEXT}), "Add items to the shopping list.")
CITIES = ["Zürich", "São Paulo", "Kraków", "Москва", "東京", "서울", "القاهرة", "תל אביב", "Αθήνα"]
CITIES += ["मुंबई", "Hà Nội", "İzmir", "L'Aquila", "กรุงเทพ"]
NOTES = [
    'She said "tschüß"',
    "C:\\Users\\Zoë",
    "明日は雨です",
    "Купить хлеб",
    "🎉 party at 8",
    "a\nb",
    "<b>x</b> & y",
    "5 €/m²",
]
PROMPTS = [
    *((WEATHER, f"What is the weather in {city} right now?") for city in CITIES),
    *((WEATHER, each) for each in ("Quel temps fait-il à Orléans ?", "北京今天天气怎么样？", "Какая погода в Киеве?")),
    *((WEATHER, each) for each in ("Wie ist das Wetter in Düsseldorf?", "¿Qué tiempo hace en Málaga?")),
    *((NOTE, f"Save a note that says: {text}") for text in NOTES),
    *((NOTE, f"Save a note with the body {text} and the title Café.") for text in NOTES),
    *((HOTEL, f"Book a hotel in {city} for 3 guests, with a dog, for at most 120.50.") for city in CITIES[:9]),
    *(
        (LIST, f"Add {items} to my list.")
        for items in ("crème fraîche and jalapeños", "豆腐 and 味噌", "żurek, σαλάτα")
    ),
    *((HEADERS, f"Set the headers {each}.") for each in ("Accept to text/html and Lang to fr", "X-Name to Zoë")),
    *((WEATHER, f"Is it raining in {city}?") for city in ("Malmö", "Tromsø", "Łódź", "Reykjavík", "上海", "Đà Nẵng")),
    (HEADERS, "Set the headers DNT to 1 and From to José."),
]

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def server():
    with serving(GRANITE, "--draft", "none", "--max-length", 4096, "--default", "temperature=0") as running:
        yield running


def arguments(server, prompt, offered, **options):
    (call,) = server.chat(prompt, tools=[offered], max_tokens=80, **options).choices[0].message.tool_calls
    return json.loads(call.function.arguments)


def prompt_ids(prompt, offered):
    messages, tokenizer = [{"role": "user", "content": prompt}], reference.tokenizer(GRANITE)
    return tokenizer.apply_chat_template(messages, tools=[offered], add_generation_prompt=True)["input_ids"]


def calls_in(text):
    return [json.loads(each) for each in re.findall("<tool_call>(.*?)</tool_call>", text, re.DOTALL)]


def test_a_letter_beyond_ascii_and_an_open_object(server):
    for city, choice in itertools.product(("Düsseldorf", "Kraków", "Málaga", "東京"), ("auto", "required")):
        assert arguments(server, f"What is the weather in {city} right now?", WEATHER, tool_choice=choice) == {
            "city": city
        }
    found = arguments(server, "Set the headers Accept to text/html and Lang to fr.", HEADERS)
    assert sorted(found["headers"].values()) == ["fr", "text/html"]


def test_an_escape_is_the_one_that_transformers_writes(server):
    """This model's own spelling is Z\\u00f6rich. A grammar that forbade such escapes would make a NUL of it."""
    question = "What is the weather in Zürich right now?"
    free = reference.tokenizer(GRANITE).decode(
        reference.generate(GRANITE, prompt_ids(question, WEATHER), max_new_tokens=30)
    )
    assert "\\u00f" in free
    assert arguments(server, question, WEATHER) == calls_in(free)[0]["arguments"]


def test_results_in_the_other_order_give_the_same_answer_on_every_route(server):
    question, cities, degrees = (
        "How warm is it in Oslo and in Rome?",
        {"a": "Oslo", "b": "Rome"},
        {"a": "-3", "b": "27"},
    )
    user, function = {"role": "user", "content": question}, WEATHER["function"]

    def chat(order):
        calls = [
            {
                "id": key,
                "type": "function",
                "function": {"name": "get_weather", "arguments": json.dumps({"city": city})},
            }
            for key, city in cities.items()
        ]
        results = [{"role": "tool", "tool_call_id": key, "content": degrees[key]} for key in order]
        messages = [user, {"role": "assistant", "tool_calls": calls}, *results]
        reply = server.client.chat.completions.create(model=GRANITE, messages=messages, tools=[WEATHER], max_tokens=40)
        return reply.choices[0].message.content

    def responses(order):
        calls = [
            {"type": "function_call", "call_id": key, "name": "get_weather", "arguments": json.dumps({"city": city})}
            for key, city in cities.items()
        ]
        results = [{"type": "function_call_output", "call_id": key, "output": degrees[key]} for key in order]
        options = {"tools": [{"type": "function", **function}], "max_output_tokens": 40}
        return server.client.responses.create(model=GRANITE, input=[user, *calls, *results], **options).output_text

    def messages(order):
        calls = [{"type": "tool_use", "id": key, "name": "get_weather", "input": {"city": cities[key]}} for key in "ab"]
        results = [{"type": "tool_result", "tool_use_id": key, "content": degrees[key]} for key in order]
        turns = [user, {"role": "assistant", "content": calls}, {"role": "user", "content": results}]
        tools = [
            {"name": "get_weather", "description": function["description"], "input_schema": function["parameters"]}
        ]
        client = anthropic.Anthropic(base_url=server.url, api_key="none")
        return client.messages.create(model=GRANITE, messages=turns, tools=tools, max_tokens=40).content[0].text

    right = chat("ab")
    assert right.index("Oslo") < right.index("-3") < right.index("27")
    assert [route("ba") for route in (chat, responses, messages)] == [right] * 3


@pytest.mark.parametrize(
    ("value", "prompt"),
    [
        ({"type": "array", "items": TEXT, "minItems": 2, "uniqueItems": True}, 'Repeat this: {"value": ["a", "a"]}'),
        ({"type": "string", "not": {"pattern": "Paris"}}, "The value is Paris. Repeat it."),
        ({"type": "string", "pattern": "^(?!Paris)"}, "The value is Paris. Repeat it."),
    ],
)
def test_a_finished_value_never_breaks_its_schema(server, value, prompt):
    spec = {"name": "answer", "strict": True, "schema": record(value=value)}
    with pytest.raises(openai.BadRequestError) as refused:
        server.chat(prompt, response_format={"type": "json_schema", "json_schema": spec}, max_tokens=60)
    assert refused.value.code == "invalid_model_output"


@pytest.mark.slow
def test_each_greedy_call_is_the_one_that_the_model_writes_freely(granite):
    compared = 0
    for offered, prompt in PROMPTS:
        function, options = offered["function"], {"temperature": 0, "max_new_tokens": 120}
        bound = granite.generate(prompt, tools=[offered], **options)
        free = granite.generate(prompt_ids(prompt, offered), skip_special_tokens=False, **options).text
        try:
            calls = calls_in(free)
            for call in calls:
                jsonschema.validate(call, record(name={"const": function["name"]}, arguments=function["parameters"]))
        except (ValueError, jsonschema.ValidationError):
            continue
        assert called(bound) == [(call["name"], call["arguments"]) for call in calls], prompt
        compared += bool(calls)
    assert compared >= 50
