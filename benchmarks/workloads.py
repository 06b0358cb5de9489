"""The inputs that every engine gets, and how a piece of work becomes a figure."""

import argparse
import inspect
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics

from pipelines.system.cores import usual_threads

Measure = Callable[[], float]
"""Does the work once, and gives its figure."""

THREADS = usual_threads()
PREFILL, DECODE, DEPTH, CLIENTS = 512, 128, 2048, 16
LONG_PROMPT, LONG_DEPTH = 6000, 8000
STEPS = 25
"""Where the figure is the time of one."""
LENGTHS = {"135M": (PREFILL, DECODE), "360M": (PREFILL, DECODE), "1.7B": (192, 32), "Granite": (256, 64)}
LENGTHS |= dict.fromkeys(("Experts", "Mamba2", "DeltaNet"), (PREFILL, 64))
"""For each size of SmolLM2, and for each other model, the tokens of a prefill and of a run of decoding."""
FLAN, FLAN_IN, FLAN_OUT = "google/flan-t5-small", 115, 64
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODERNBERT = "answerdotai/ModernBERT-base"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXT_COUNTS = {MINILM: 256, MODERNBERT: 40, RERANKER: 256}
QUERY = "Which methods does a class need to act as a sequence?"
PROSE = " ".join(" ".join(topics[name] for name in ("types", "specialnames")).split())
"""From the reference manual that ships with Python."""
QUESTIONS = (
    "My neighbour's dog barks all night. How can I raise it with them politely?",
    "How do vaccines teach the body to fight a disease?",
    "Suggest three dinners that I can cook with rice, eggs and frozen peas.",
    "Write a Python function that counts the words in a file and prints the ten commonest.",
    "Write a Bash script that backs up a folder to a dated archive, and explain it.",
    "Write a C function that reverses a linked list.",
    "Write the first page of a diary kept on a voyage to Antarctica.",
    "Write a paragraph on how the printing press changed Europe.",
)
"""Chat, code and prose."""
_OTHER_SCRIPTS = (
    "Утром над рекой стоял туман, и паром долго не отходил от берега. Рыбаки чинили сети и спорили о погоде.",
    "Το χωριό βρίσκεται στην πλαγιά του βουνού, και κάθε Σάββατο οι αγρότες πουλούν λάδι και μέλι στην πλατεία.",
    "駅を 出ると 雨が 降っていた。 彼女は 傘を 持って いなかったので、 近くの 本屋で しばらく 待つ ことに した。",
    "春天 到了， 山上的 雪 慢慢 融化， 孩子们 放学 以后 在 河边 放风筝， 老人 坐在 门口 喝茶。",
    "गाँव के बाहर एक पुराना पेड़ है, जिसकी छाया में बच्चे हर शाम खेलते हैं और किसान आराम करते हैं।",
    "وصل القطار إلى المدينة قبل الغروب، فذهب المسافرون إلى السوق القديم لشراء الخبز والتمر.",
    "주말마다 우리는 시장에 가서 채소와 과일을 사고, 저녁에는 함께 요리를 합니다.",
)


@dataclass(frozen=True)
class Checked:
    """The measure of an engine that can also say how far its results are from the reference's."""

    measure: Measure
    error: Callable[[], float]

    def __call__(self) -> float:
        return self.measure()


def token_ids(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(100, 30000), k=count)


def mixed_texts(count: int = 256) -> list[str]:
    """Of 6 to 120 words."""
    words, chance = [word for word in PROSE.split() if word.isalpha()], random.Random(0)
    starts = (chance.randrange(len(words) - 120) for _ in range(count))
    return [" ".join(words[start : start + chance.randint(6, 120)]) for start in starts]


def timed(work: Callable[[], object]) -> Measure:
    def measure() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return measure


def fastest(rates: Sequence[Measure]) -> Measure:
    """Tries each, and the best two again, so that one lucky or unlucky run does not decide."""
    first = {measure: measure() for measure in rates}
    finalists = sorted(rates, key=lambda measure: first[measure])[-2:]
    return max(finalists, key=lambda measure: first[measure] + measure())


def rate(amount: float, work: Callable[[], object]) -> Measure:
    return lambda: amount / timed(work)()


def long_texts() -> dict[str, str]:
    """Prose, code and other scripts, each of more than 4,000 tokens. The last is runs of words, shuffled."""
    words, chance = " ".join(_OTHER_SCRIPTS).split(), random.Random(0)
    starts = (chance.randrange(len(words)) for _ in range(600))
    other = " ".join(word for start in starts for word in words[start : start + 5])
    return {"prose": PROSE[:30000], "code": inspect.getsource(argparse)[3000:33000], "other scripts": other}
